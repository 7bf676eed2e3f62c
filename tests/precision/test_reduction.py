import json
import shutil
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

from deploy_rcnn import Detector, contract, workflows
from deploy_rcnn.detector import open_backend
from deploy_rcnn.runtime.onnx_file import read_onnx
from deploy_rcnn.runtime.onnx_graph import expose, layers, tensor_types
from tests.support.models import changed_onnx, rescale_between, widen_one_channel
from tests.support.pictures import assert_same, assert_same_outputs, network_input, picture
from tests.support.plugin_graph import PluginGraph


def producers(model):
    return {name: node for node in model.graph.node for name in node.output}


@pytest.mark.parametrize(("precision", "points"), [("fp16", 0.2), ("int8", 1)])
def test_it_keeps_the_ap_on_images_that_the_gate_never_saw(plenty, trained, reduced, precision, points):
    onnx.checker.check_model(reduced[precision], full_check=True)
    assert workflows.evaluate(reduced[precision], plenty.data).metrics.ap > plenty.ap - points / 100
    assert not np.array_equal(Detector(trained.onnx)(picture()).boxes, Detector(reduced[precision])(picture()).boxes)
    assert reduced[precision].stat().st_size < 0.7 * trained.onnx.stat().st_size


def test_fp16_is_for_the_layers_and_not_for_boxes_or_scores(reduced):
    model = onnx.load(reduced["fp16"])
    types = tensor_types(model)
    assert {types[x] for nodes in layers(model).values() for node in nodes for x in node.input} == {
        onnx.TensorProto.FLOAT16
    }
    for node in (
        node for node in model.graph.node if node.op_type in ("SelectProposals", "BatchedNms", "Softmax", "Exp")
    ):
        assert onnx.TensorProto.FLOAT16 not in {types[name] for name in node.input}
    session = onnxruntime.InferenceSession(reduced["fp16"], providers=["CPUExecutionProvider"])
    assert session.run(None, dict(zip(contract.INPUTS, network_input((128, 160), 1), strict=True)))[0] > 0


def test_on_a_cpu_fp16_tensors_are_really_rounded(trained, reduced):
    stages = workflows.read_stages(reduced["fp16"], trained.images[0], device="cpu")
    for name in ("pyramid_0", "objectness", "crops", "class_logits"):
        assert np.array_equal(stages[name], stages[name].astype("f2"))
    assert not np.array_equal(stages["proposals"], stages["proposals"].astype("f2"))


@pytest.mark.parametrize("with_data", [False, True])
def test_a_planted_overflow_fails_and_names_its_layer(trained, tmp_path, command, with_data):
    source = changed_onnx(trained.onnx, tmp_path / "m.onnx", rescale_between)
    assert_same(Detector(trained.onnx)(picture()), Detector(source)(picture()))
    (tmp_path / "half.onnx").write_text("earlier work")
    options = ["--force", "--precision", "fp16", *["--data", trained.data] * with_data]
    result = command("export", source, "-o", tmp_path / "half.onnx", *options)
    assert (result.status, "overflows in box_head.trunk.0" in result.err) == (1, True)
    assert (tmp_path / "half.onnx").read_text() == "earlier work"


def test_onnx_runtime_computes_int8_in_integers_in_every_part(reduced, tmp_path):
    model, description = read_onnx(reduced["int8"])
    made_by = producers(model)
    quantised = [name for name, (node, *_) in layers(model).items() if node.input[1] in made_by]
    assert {name.split(".")[0] for name in quantised} == {"backbone", "pyramid", "rpn", "box_head"}
    assert set(layers(model)) - set(quantised) == {"rpn.objectness", "rpn.deltas", *description.float_layers}

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "run.onnx"), 3
    onnxruntime.InferenceSession(reduced["int8"], options, ["CPUExecutionProvider"])
    kinds = Counter(node.op_type for node in onnx.load(tmp_path / "run.onnx").graph.node)
    assert kinds["QLinearConv"] + kinds["QGemm"] == sum(len(layers(model)[name]) for name in quantised)
    weights = [x for x in model.graph.initializer if x.name.endswith(".weight_q")]
    assert all(
        np.abs(onnx.numpy_helper.to_array(x)).reshape(x.dims[0], -1).max(1).tolist() == [64] * x.dims[0]
        for x in weights
    )


@pytest.mark.slow
def test_a_layer_that_costs_too_much_is_found_and_left_in_float(plenty, trained, tmp_path):
    source = changed_onnx(trained.onnx, tmp_path / "m.onnx", widen_one_channel)
    path = workflows.export(source, tmp_path / "int8.onnx", precision="int8", data=plenty.data, max_ap_drop=3)
    left = read_onnx(path)[1].float_layers
    assert {"box_head.trunk.0", "box_head.trunk.2"} <= set(left)
    assert len(left) < 8
    assert workflows.evaluate(path, plenty.data).metrics.ap > plenty.ap - 0.03


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.slow
def test_past_the_allowed_drop_nothing_is_saved_and_layers_are_blamed(
    trained, tmp_path, command, monkeypatch, labelled
):
    monkeypatch.setattr("deploy_rcnn.precision.reduction.LEAST_INT8_WORK", 1)  # no layer may be spared
    source = changed_onnx(trained.onnx, tmp_path / "m.onnx", widen_one_channel)
    shutil.copytree(
        trained.data / "val", tmp_path / "data", ignore=None if labelled else shutil.ignore_patterns("*.json")
    )
    for words in (["export", "-o", tmp_path / "o.onnx"], ["build", "-o", tmp_path / "o.onnx", "--lower-only"]):
        result = command(*words, source, "--precision", "int8", "--data", tmp_path / "data")
        assert (result.status, "Most to blame: box_head.trunk" in result.err) == (1, True)
        assert ("FP32's own detections" in result.err, (tmp_path / "o.onnx").exists()) == (not labelled, False)


def test_a_gate_on_images_with_nothing_in_them_is_refused(trained, tmp_path, command):
    picture().point(lambda _: 50).save(tmp_path / "blank.png")
    result = command("export", trained.onnx, "-o", tmp_path / "o.onnx", "--precision", "int8", "--data", tmp_path)
    assert (result.status, "finds nothing" in result.err) == (2, True)


def test_tensorrt_gets_the_symmetric_form_and_its_accuracy_is_checked_again(plenty, reduced, tmp_path, command):
    result = command(
        "build", reduced["int8"], "-o", tmp_path / "m.onnx", "--lower-only", "--data", plenty.data, "--max-ap-drop", 2
    )
    assert (result.status, "changes AP by" in result.err) == (0, True)
    model = onnx.load(tmp_path / "m.onnx")
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}
    made_by, pairs = producers(model), [x for x in model.graph.node if x.op_type == "DequantizeLinear"]
    assert all(stored[x.input[2]].dtype == np.int8 and not stored[x.input[2]].any() for x in pairs)
    readers = {node.op_type for node in model.graph.node if any(made_by.get(x) in pairs for x in node.input)}
    assert readers == {"Conv", "Gemm", "Add"}
    sums = [
        [made_by[x].op_type for x in node.input]
        for node in model.graph.node
        if node.op_type == "Add" and any(made_by.get(x) in pairs for x in node.input)
    ]
    assert all(sorted(kinds) == ["Conv", "DequantizeLinear"] for kinds in sums)
    assert (
        {stored[x.input[1]].dtype.name for x in pairs} == {stored["model.rpn.deltas.weight"].dtype.name} == {"float16"}
    )
    assert largest_weight_steps(model) == {64}  # those of the file
    onnx.checker.check_model(model, full_check=True)


def largest_weight_steps(model):
    stored = {x.name: onnx.numpy_helper.to_array(x).astype("f4") for x in model.graph.initializer}
    weights = [x.input for x in model.graph.node if x.op_type == "QuantizeLinear" and x.input[0] in stored]
    return {int(np.rint(np.abs(stored[weight].T / stored[scale]).max())) for weight, scale, _ in weights}


@pytest.mark.parametrize("overflows", [False, True])
def test_from_fp32_tensorrt_gets_all_127_steps_and_fp16_where_that_holds_the_values(trained, tmp_path, overflows):
    source = changed_onnx(trained.onnx, tmp_path / "m.onnx", rescale_between) if overflows else trained.onnx
    options = {"precision": "int8", "data": trained.data / "val", "max_ap_drop": 5, "lower_only": True}
    model = onnx.load(workflows.build(source, tmp_path / "int8.onnx", **options).path)
    assert largest_weight_steps(model) == {127}
    assert (onnx.TensorProto.FLOAT16 in {x.data_type for x in model.graph.initializer}) != overflows


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_real_engine_builds(trained, reduced, toolchain, tmp_path, precision):
    source = trained.onnx if precision == "fp16" else reduced["int8"]
    built = workflows.build(source, tmp_path / "m.engine", precision=precision, size=(128, 192))
    assert json.loads((tmp_path / "m.engine.json").read_text())["model"]["precision"] == precision
    assert built.check.verdict == "pass" if toolchain.gpu else built.path.read_bytes()[1:4] == b"trt"


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_both_lowerings_give_the_numbers_of_the_standard_ops(trained, reduced, compiling_tensorrt, tmp_path, precision):
    """Given the plugin graph's own dense tensors, the standard ops must agree with it as closely as in FP32."""
    feeds = dict(zip(contract.INPUTS, network_input((128, 160), 2), strict=True))
    for lowering, batch in (("plugin-free", 1), ("plugins", 2)):
        workflows.build(
            reduced[precision], tmp_path / f"{lowering}.onnx", batch=batch, lowering=lowering, lower_only=True
        )
    plugins = onnx.load(tmp_path / "plugins.onnx")
    crops = next(node for node in plugins.graph.node if node.op_type == "RcnnRoiAlign")
    assert tensor_types(plugins)[crops.input[0]] == onnx.TensorProto.FLOAT16
    expose(plugins, contract.stage_names(2))
    stages = PluginGraph(compiling_tensorrt, plugins).run(feeds)
    for image in range(2):
        own = {name: x[image : image + 1] for name, x in (feeds | stages).items()}
        inputs = {x: own[x] for x in contract.INPUTS}
        inputs |= {
            contract.given(x): own[x].astype("f4" if own[x].dtype == "f2" else own[x].dtype)
            for x in contract.stage_names(2)
        }
        expected = open_backend(reduced[precision], "cpu").probe(inputs)
        np.testing.assert_allclose(own["proposals"], expected["proposals"], atol=0.01)
        np.testing.assert_allclose(own["crops"], expected["crops"], atol=1e-4, rtol=1e-3)  # one step of FP16
        assert_same_outputs(expected, own)
    assert (
        workflows.parity(reduced[precision], tmp_path / "plugin-free.onnx", data=trained.images[:8]).verdict == "pass"
    )


def test_an_engine_is_scored_itself_before_it_is_saved(trained, reduced, stand_in, tmp_path, command):
    words = ["build", trained.onnx, "-o", tmp_path / "m.engine", "--precision", "fp16", "--data", trained.data / "val"]
    assert "The plugins engine changes AP" in command(*words, "--lowering", "plugins").err
    assert abs(json.loads((tmp_path / "m.engine.json").read_text())["model"]["ap_drop"]) <= 1
    assert workflows.parity(trained.onnx, tmp_path / "m.engine", data=trained.images[:4], stages=True).verdict == "pass"
