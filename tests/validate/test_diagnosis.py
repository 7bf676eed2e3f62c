"""Planted faults, each to be put down to its stage, layer and cause; and honest exports, which must raise no alarm."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

from deploy_rcnn import workflows
from deploy_rcnn.graph.nodes import add_functions
from deploy_rcnn.runtime.onnx_file import describe, description_of
from deploy_rcnn.runtime.onnx_graph import layers
from deploy_rcnn.testing import assert_parity
from tests.support.models import change_weight, changed_checkpoint, changed_onnx
from tests.support.pictures import picture


def weight(name, change):
    return lambda model: change_weight(model, name, change)


def attribute(op_type, name, value, index=0):
    def change(model):
        node = [node for node in model.graph.node if node.op_type == op_type][index]
        next(x for x in node.attribute if x.name == name).CopyFrom(onnx.helper.make_attribute(name, value))
        add_functions(model)

    return change


def before_the_first_layer(*op_types_and_constants):
    def change(model):
        first = next(iter(layers(model).values()))[0]
        op_type, *constants = op_types_and_constants
        names = [f"planted_{number}" for number in range(len(constants))]
        model.graph.initializer.extend(map(onnx.numpy_helper.from_array, constants, names))
        node = onnx.helper.make_node(
            op_type, [first.input[0], *names], ["planted"], **{"axis": 1} if op_type == "Gather" else {}
        )
        first.input[0] = "planted"
        model.graph.node.insert(list(model.graph.node).index(first), node)

    return change


def redescribe(**settings):
    def change(model):
        stored = description_of(model)
        resize = replace(stored.config.resize, **settings.get("resize", {}))
        describe(
            model,
            replace(
                stored, config=replace(stored.config, resize=resize), classes=settings.get("classes", stored.classes)
            ),
        )

    return change


def shift_the_anchors(model):
    node = next(node for node in model.graph.node if node.op_type == "SelectProposals")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(0.5), "half"))
    shifted = onnx.helper.make_node("Add", [node.input[2], "half"], ["shifted"])
    node.input[2] = "shifted"
    model.graph.node.insert(list(model.graph.node).index(node), shifted)


def overflow(model):
    for name in ("0.weight", "0.bias_fp16") * 2:
        change_weight(model, f"box_head.trunk.{name}", lambda x: x * np.float16(2**8))


def coarse_steps(model):
    """As if calibration had met one huge outlier."""
    change_weight(model, f"{layers(model)['backbone.conv1.3'][0].input[0]}_scale", lambda scale: scale * 300)


def another_mean(model):
    (mean,) = (
        x for x in model.graph.initializer if x.dims == [3] and abs(onnx.numpy_helper.to_array(x)[0] - 123.675) < 0.01
    )
    change_weight(model, mean.name, lambda x: x * 0 + 127.5)


ALIGN, STEM = "MultiLevelRoiAlign", "backbone.conv1.0"
FAULTS = {
    "smaller images": ("fp32", redescribe(resize={"short_side": 96}), "input", None, "resizing"),
    "another filter": ("fp32", redescribe(resize={"method": "opencv"}), "input", None, "resizing"),
    "BGR pixels": ("fp32", before_the_first_layer("Gather", np.array([2, 1, 0])), "pyramid", None, "channel order"),
    "BGR weights": ("fp32", weight(f"{STEM}.weight", lambda x: x[:, ::-1].copy()), "pyramid", None, "channel order"),
    "another mean": ("fp32", another_mean, "pyramid", None, "normalisation"),
    "pixels over 255": ("fp32", before_the_first_layer("Mul", np.float32(0.9)), "pyramid", None, "normalisation"),
    "pixels moved": (
        "fp32",
        before_the_first_layer("Pad", np.array([0, 0, 1, 1, 0, 0, -1, -1])),
        "pyramid",
        None,
        "resizing",
    ),
    "a backbone layer": (
        "fp32",
        weight("layer2.0.conv2.weight", lambda x: x * 1.02),
        "pyramid",
        "backbone.layer2.0.conv2",
        "layer",
    ),
    "a pyramid layer": (
        "fp32",
        weight("outputs.1.weight", lambda x: x * 1.02),
        "pyramid",
        "pyramid.outputs.1",
        "layer",
    ),
    "smooth upsampling": ("fp32", attribute("Resize", "mode", "linear"), "pyramid", "pyramid.outputs.0", "layer"),
    "an RPN layer": (
        "fp32",
        weight("rpn.deltas.weight", lambda x: x * 1.02),
        "objectness and deltas",
        "rpn.deltas",
        "layer",
    ),
    "anchors moved": ("fp32", shift_the_anchors, "proposals", None, "box decoding"),
    "the RPN's NMS": ("fp32", attribute("BatchedNms", "iou_threshold", 0.3), "proposals", None, "selection"),
    "not aligned": ("fp32", attribute(ALIGN, "aligned", 0), "crops", None, "half-pixel shift"),
    "levels by another rule": ("fp32", attribute(ALIGN, "min_areas", [0.0, 400.0]), "crops", None, "wrong level"),
    "one sample a bin": ("fp32", attribute(ALIGN, "sampling_ratio", 1), "crops", None, "sampling"),
    "a head layer": ("fp32", weight("trunk.2.bias", lambda x: x + 0.1), "head outputs", "box_head.trunk.2", "layer"),
    "classes swapped": (
        "fp32",
        weight("logits.weight", lambda x: x[[1, 0, 2, 3]]),
        "head outputs",
        "box_head.logits",
        "class order",
    ),
    "names swapped": ("fp32", redescribe(classes=("square", "circle", "triangle")), "detections", None, "class order"),
    "the last NMS": ("fp32", attribute("BatchedNms", "iou_threshold", 0.95, 1), "detections", None, "selection"),
    "an overflow": ("fp16", overflow, "head outputs", "box_head.trunk.0", "FP16 overflow"),
    "not aligned, in FP16": ("fp16", attribute(ALIGN, "aligned", 0), "crops", None, "half-pixel shift"),
    "bad steps": ("int8", coarse_steps, "pyramid", "backbone.conv1.3", "badly quantised layer"),
    "one sample a bin, in INT8": ("int8", attribute(ALIGN, "sampling_ratio", 1), "crops", None, "sampling"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_put_down_to_its_stage_layer_and_cause(trained, reduced, tmp_path, fault):
    precision, plant, *expected = FAULTS[fault]
    faulty = changed_onnx(reduced[precision], tmp_path / "faulty.onnx", plant)
    (result,) = workflows.parity(trained.checkpoint, faulty, data=trained.images[:8], device="cpu").comparisons
    assert [result.verdict, result.stage, result.layer, result.cause] == ["fail", *expected]
    if precision == "fp32" and result.stages:  # each stage starts from the reference, so no other is blurred
        assert [x.stage for x in result.stages if not x.agrees] == [result.stage] * (result.stage != "detections")


@pytest.mark.parametrize("candidate", ["checkpoint", "engine"])
def test_checkpoints_and_engines_are_diagnosed_too(trained, stand_in, tmp_path, command, candidate):
    def damage(model):
        model.backbone.layer2[0].bn1.bias += 0.2

    if candidate == "checkpoint":
        path = changed_checkpoint(trained.checkpoint, tmp_path / "m.safetensors", damage)
    else:
        source = changed_onnx(trained.onnx, tmp_path / "m.onnx", weight("layer2.0.conv1.weight", lambda x: x * 1.1))
        path = workflows.build(source, tmp_path / "m.engine").path
    result = command("parity", trained.onnx, path, "--data", trained.images[0])
    assert (result.status, "from the layer backbone.layer2.0.conv1," in result.out) == (1, True)


def test_the_assertion_names_the_fault_and_takes_nothing_found_for_no_proof(trained, tmp_path):
    assert_parity(trained.checkpoint, trained.onnx, data=trained.images[:2])
    faulty = changed_onnx(trained.onnx, tmp_path / "m.onnx", FAULTS["not aligned"][1])
    with pytest.raises(AssertionError, match=r"(?s)m\.onnx.*crops.*half-pixel shift"):
        assert_parity(trained.checkpoint, trained.onnx, faulty, data=trained.images[:2])
    with pytest.raises(AssertionError, match="inconclusive"):
        assert_parity(trained.checkpoint, trained.onnx, data=[picture().point(lambda _: 50)])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_honest_exports_raise_no_alarm(trained, tmp_path, seed):
    """Each seed has weights, settings and images of its own. Each sampling comes at a free and a fixed size."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)

    def jitter(model):
        for parameter in model.parameters():
            parameter *= 1 + 0.05 * torch.randn_like(parameter)

    settings = {
        "proposals": int(rng.integers(20, 100)),
        "nms_iou": float(rng.uniform(0.3, 0.7)),
        "sampling_ratio": seed % 3,
    }
    checkpoint = changed_checkpoint(trained.checkpoint, tmp_path / "m.safetensors", jitter, **settings)
    plain = workflows.export(
        checkpoint, tmp_path / "fp32.onnx", size=(128, 32 * int(rng.integers(4, 8))) if seed % 2 else None
    )
    options = {"data": trained.data / "val", "max_ap_drop": 5}
    lower = [workflows.export(plain, tmp_path / f"{x}.onnx", precision=x, **options) for x in ("fp16", "int8")]
    for first in range(100 * seed, 100 * seed + 48, 12):  # on a few images, a close call weighs more
        images = [picture((240, int(rng.integers(200, 400))), first + number) for number in range(12)]
        assert_parity(checkpoint, plain, *lower, data=images, device="cpu")
