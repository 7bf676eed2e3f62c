"""On a blank picture the scores tie, and rounding picks among them."""

import os
import shutil

import numpy as np
import onnx
import pytest
from PIL import Image

from deploy_rcnn import contract, workflows
from tests.support.models import change_weight, changed_onnx
from tests.validate.test_diagnosis import FAULTS, attribute

BLACK = Image.new("RGB", (448, 256))


def eager(model):
    """Like a model early in training, it finds things everywhere, and prefers no anchor and no proposal."""
    change_weight(model, "rpn.objectness.weight", np.zeros_like)
    change_weight(model, "rpn.objectness.bias", np.ones_like)
    change_weight(model, "logits.weight", np.zeros_like)
    change_weight(model, "logits.bias", lambda _: np.float32([2, 0, -3, 0]))
    change_weight(model, "box_head.deltas.bias", lambda _: np.float32([0, 0, 4, 4] * 3))  # so that the boxes overlap


def rounded_otherwise(tensor, by_class):
    """On a black picture, adds under 1e-6 to a tensor, by amounts that vary as another runtime's rounding would."""

    def change(model):
        graph, make = model.graph, onnx.helper.make_node
        place, node = next((place, x) for place, x in enumerate(graph.node) if tensor in x.output)
        node.output[0] = "exact"
        source = next(x for x in graph.node if x.op_type == contract.SELECT_PROPOSALS).input[2]  # the anchors
        source = contract.PROPOSALS if by_class else source
        constants = {
            "last": np.array([-1]),
            "tiny": np.float32(1e-6),
            "nothing": np.float32(0),
            "fast": np.float32(997),
        }
        graph.initializer.extend(map(onnx.numpy_helper.from_array, constants.values(), constants))
        graph.initializer.append(onnx.numpy_helper.from_array(np.array([1.0, 0, 0, 0], "f4"), "first_class"))
        nodes = [
            make("ReduceSum", [source, "last"], ["seed"], keepdims=int(by_class)),
            make("Mul", ["seed", "fast"], ["phase"]),
            make("Sin", ["phase"], ["wave"]),
            make("ReduceMax", [contract.IMAGES], ["brightest"], keepdims=0),
            make("Cast", ["brightest"], ["is_lit"], to=onnx.TensorProto.BOOL),
            make("Where", ["is_lit", "nothing", "tiny"], ["size"]),
            make("Mul", ["wave", "size"], ["noise"]),
            make("Mul", ["noise", "first_class"], ["shift"]) if by_class else make("Identity", ["noise"], ["shift"]),
            make("Add", ["exact", "shift"], [tensor]),
        ]
        place = max(place, *(place for place, x in enumerate(graph.node) if source in x.output))
        for added in reversed(nodes):
            graph.node.insert(place + 1, added)

    return change


TIES = {
    "anchors": rounded_otherwise(contract.OBJECTNESS, by_class=False),
    "detections": rounded_otherwise(contract.CLASS_LOGITS, by_class=True),
}


@pytest.fixture(scope="module")
def reference(trained, tmp_path_factory):
    return changed_onnx(trained.onnx, tmp_path_factory.mktemp("ties") / "reference.onnx", eager)


def compare(reference, folder, *changes):
    candidate = changed_onnx(reference, folder / "candidate.onnx", lambda model: [change(model) for change in changes])
    return workflows.parity(reference, candidate, data=[BLACK], device="cpu").comparisons[0]


@pytest.mark.parametrize("among", TIES)
def test_ties_on_a_black_picture_pass(reference, tmp_path, among):
    result = compare(reference, tmp_path, TIES[among])
    assert (result.verdict, result.differing, result.borderline) == ("pass", 0, 0)
    assert result.tied > 2
    assert f"{result.tied} more where scores tie" in result.summary


PLANTED = {name: FAULTS[name][1] for name in ("anchors moved", "the RPN's NMS", "not aligned", "a head layer")} | {
    "the last NMS": attribute("BatchedNms", "iou_threshold", 0.3, 1),
    "a higher threshold": attribute("BatchedNms", "score_threshold", 0.5, 1),
}


@pytest.mark.parametrize("among", TIES)
@pytest.mark.parametrize("fault", PLANTED)
def test_ties_hide_no_fault(reference, tmp_path, among, fault):
    result = compare(reference, tmp_path, TIES[among], PLANTED[fault])
    assert (result.verdict, result.tied) == ("fail", 0)


def test_against_a_saved_reference_tied_anchors_prove_neither_a_match_nor_a_fault(trained, reference, tmp_path):
    honest = changed_onnx(reference, tmp_path / "honest.onnx", TIES["anchors"])
    faulty = changed_onnx(honest, tmp_path / "faulty.onnx", FAULTS["the RPN's NMS"][1])
    verdicts = []
    for images in ([BLACK], [BLACK, trained.images[0]]):
        workflows.parity(reference, data=images, save=tmp_path / "saved.npz", device="cpu")
        results = workflows.parity(tmp_path / "saved.npz", honest, faulty, device="cpu").comparisons
        verdicts += [(x.verdict, x.undecidable_images) for x in results]
    assert verdicts == [("inconclusive", 1), ("inconclusive", 1), ("pass", 1), ("inconclusive", 2)]


def test_a_reference_is_saved_from_a_file_whose_name_is_not_utf8(trained, tmp_path):
    image = shutil.copy(trained.images[0], tmp_path / os.fsdecode(b"caf\xe9.jpg"))
    workflows.parity(trained.onnx, data=[image], save=tmp_path / "saved.npz", device="cpu")
    (result,) = workflows.parity(tmp_path / "saved.npz", trained.onnx, stages=True, device="cpu").comparisons
    assert result.verdict == "pass"
    assert result.image.endswith(r"caf\xe9.jpg")
