"""Layers other than Conv and Gemm: a ConvNeXt's linear ones, which export as MatMul, and transposed convolutions."""

import logging
import re
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper

from deploy_rcnn import workflows
from deploy_rcnn.engine.plan import compile_graph
from deploy_rcnn.model.backbone import with_backbone
from deploy_rcnn.model.checkpoint import load_checkpoint, save_checkpoint
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.precision.calibration import calibrate
from deploy_rcnn.precision.half import to_fp16
from deploy_rcnn.precision.int8 import quantisable, to_int8, without_int8
from deploy_rcnn.runtime.onnx_graph import expose, layers, tensor_types
from deploy_rcnn.runtime.onnx_runtime import open_session
from deploy_rcnn.validate.layers import rms_error
from tests.support.models import change_weight, changed_onnx

GRAPH = """
<ir_version: 10, opset_import: ["" : 18]>
g (float[1, 16, 8, 8] x) => (float[1, 16, 16, 16] y) {
    maps = Relu(x)
    up = ConvTranspose<strides = [2, 2]>(maps, up_weight, up_offset)
    last = Transpose<perm = [0, 2, 3, 1]>(up)
    product = MatMul(last, wide_weight)
    wide = Add(product, wide_bias)
    narrow = MatMul(wide, narrow_weight)
    objectness = MatMul(narrow, narrow)
    y = Identity(objectness)
}
"""
SHAPES = {"up_weight": (16, 32, 2, 2), "up_offset": (32,), "wide_weight": (32, 64), "wide_bias": (64,)}
NAMES = ["up_weight", "wide_weight", "narrow_weight"]


@pytest.fixture(scope="module")
def small():
    rng = np.random.default_rng(0)
    model = onnx.parser.parse_model(GRAPH)
    for name, shape in (SHAPES | {"narrow_weight": (64, 16)}).items():
        values = rng.normal(0, 0.1, shape).astype("f4")
        if len(shape) > 1:  # output channels of very different sizes, which only scales along that axis can hold
            values = (values.swapaxes(1, -1) * np.geomspace(0.02, 1, shape[1], dtype="f4")).swapaxes(1, -1)
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    model = onnx.shape_inference.infer_shapes(model)
    feeds = {"x": rng.uniform(0, 1, (1, 16, 8, 8)).astype("f4")}
    return SimpleNamespace(model=model, feeds=feeds, calibration=calibrate(model, [feeds]))


def output(model, feeds, name="y"):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    expose(model, [name])
    return open_session(model).run([name], feeds)[0]


def test_the_share_of_the_work_counts_every_product(small):
    pixels = 16 * 16
    multiply_adds = np.array([64 * 16 * 32 * 4, pixels * 32 * 64, pixels * 64 * 16, pixels * 16 * 16])
    moved = np.array([64 * 16 + pixels * 32, pixels * (32 + 64), pixels * (64 + 16), pixels * (16 + 16)])
    work = multiply_adds + 32 * moved
    assert quantisable(small.model) == NAMES
    assert small.calibration.costs == pytest.approx(dict(zip(NAMES, work / work.sum(), strict=False)))


def in_form(small, form):
    model = to_int8(small.model, small.calibration, NAMES)
    if form == "onnxruntime":
        return model
    floats, calibration = (small.model, small.calibration) if form == "tensorrt" else without_int8(model)
    return to_int8(to_fp16(floats), calibration, NAMES, for_tensorrt=True)


@pytest.mark.parametrize("form", ["onnxruntime", "tensorrt", "tensorrt from the file"])
def test_each_is_quantised_along_its_output_channels(small, form):
    model = in_form(small, form)
    onnx.checker.check_model(model, full_check=True)
    made_by = {node.output[0]: node.op_type for node in model.graph.node}
    assert list(layers(model)) == NAMES
    assert {made_by[name] for (node,) in layers(model).values() for name in node.input[:2]} == {"DequantizeLinear"}
    assert (
        rms_error(*(output(x, small.feeds) for x in (small.model, model))) < 0.1
    )  # the last product doubles the error
    stored = {x.name: numpy_helper.to_array(x) for x in small.model.graph.initializer}
    for name in NAMES:
        exact, rounded = stored[name], output(model, small.feeds, name)
        others = (0, *range(2, exact.ndim))
        assert (np.abs(exact - rounded).max(others) <= 0.6 / 64 * np.abs(exact).max(others)).all()  # half a step


@pytest.mark.parametrize(
    ("layer", "tensor", "axes"), [("up_weight", "up", (0, 2, 3)), ("wide_weight", "wide", (0, 1, 2))]
)
def test_the_bias_makes_up_for_the_rounded_weights(small, layer, tensor, axes):
    def shift(calibration):
        quantised = to_int8(small.model, calibration, [layer])
        expected, actual = (output(x, small.feeds, tensor).mean(axes) for x in (small.model, quantised))
        return np.abs(expected - actual).mean()

    assert shift(small.calibration) < 0.3 * shift(replace(small.calibration, means={}))


def test_tensorrt_builds_them(small, toolchain):
    assert compile_graph(in_form(small, "tensorrt"), "plugin-free", toolchain)[1:4] == b"trt"


@pytest.fixture(scope="session")
def convnext(trained, once):
    """Untrained, so its INT8 file is made with no limit on the drop."""

    def make(folder):
        torch.manual_seed(0)
        description = load_checkpoint(trained.checkpoint).description
        config = with_backbone(description.config, "test_convnext").adjusted(size=(64, 64))
        model = FasterRCNN(replace(description, config=config, usual_size=None)).eval().requires_grad_(False)
        for name, parameter in model.backbone.named_parameters():
            if name.endswith(("gamma", "bias")):  # as initialised, the blocks would add next to nothing
                parameter.normal_(0, 0.5)
        save_checkpoint(model, checkpoint := folder / "m.safetensors")
        linear = [name for name, x in model.named_modules() if isinstance(x, torch.nn.Linear) and ".mlp." in name]
        return SimpleNamespace(
            checkpoint=checkpoint, onnx=workflows.export(checkpoint, folder / "m.onnx"), linear=linear
        )

    return once("shallow_convnext", make)


@pytest.mark.slow
def test_a_convnexts_linear_layers_run_in_integers_and_build(convnext, trained, toolchain, tmp_path, caplog):
    caplog.set_level(logging.INFO, "deploy_rcnn")
    path = workflows.export(
        convnext.onnx, tmp_path / "m.onnx", precision="int8", data=trained.images[:4], max_ap_drop=100
    )
    assert int(re.search(r"INT8 does (\d+)%", caplog.text)[1]) > 95
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "run.onnx"), 3
    onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    kinds = Counter(node.op_type for node in onnx.load(tmp_path / "run.onnx").graph.node)
    assert kinds["MatMulIntegerToFloat"] == len(convnext.linear) > 0
    expected, actual = (workflows.read_stages(x, trained.images[0], device="cpu") for x in (convnext.onnx, path))
    assert rms_error(expected["pyramid_0"], actual["pyramid_0"]) < 0.1

    lowered = onnx.load(workflows.build(path, tmp_path / "lowered.onnx", lower_only=True).path)
    made_by = {node.output[0]: node.op_type for node in lowered.graph.node}
    found = layers(lowered)
    assert {made_by[x] for name in convnext.linear for x in found[name][0].input} == {"DequantizeLinear"}
    assert workflows.build(path, tmp_path / "m.engine", lowering="plugin-free").path.read_bytes()[1:4] == b"trt"


@pytest.mark.slow
def test_a_convnexts_linear_layers_keep_their_names_in_fp16_and_in_parity(convnext, trained, tmp_path):
    half = onnx.load(workflows.export(convnext.onnx, tmp_path / "half.onnx", precision="fp16"))
    types, found = tensor_types(half), layers(half)
    assert {types[x] for name in convnext.linear for x in found[name][0].input} == {onnx.TensorProto.FLOAT16}

    layer = convnext.linear[3]
    faulty = changed_onnx(
        convnext.onnx, tmp_path / "m.onnx", lambda x: change_weight(x, f"{layer}.weight", np.negative)
    )
    (result,) = workflows.parity(convnext.checkpoint, faulty, data=trained.images[:1], device="cpu").comparisons
    assert (result.verdict, result.layer) == ("fail", layer)
