import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from deploy_rcnn import Detector, workflows
from deploy_rcnn.detector import open_backend
from deploy_rcnn.model.checkpoint import load_checkpoint, save_checkpoint
from deploy_rcnn.model.faster_rcnn import redescribed
from deploy_rcnn.validate.contenders import Contender
from deploy_rcnn.validate.parity import compare
from tests.support.models import changed_checkpoint

ROWS = ("detection_boxes", "detection_scores", "detection_classes")


@pytest.fixture(scope="module")
def folder(trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("images")
    for image in trained.images[:8]:
        shutil.copy(image, path)
    return path


def compare_edited(trained, edit, images):
    """The ONNX file against itself, with `edit` applied to the second's outputs."""

    def open_edited(stages):
        backend = open_backend(trained.onnx, "cpu", stages)
        infer = backend.infer
        backend.infer = lambda *inputs: edit(outputs := infer(*inputs)) or outputs
        return backend

    reference = Contender(trained.onnx, lambda stages: open_backend(trained.onnx, "cpu", stages))
    return compare(reference, Contender(trained.onnx, open_edited), images)


def test_an_honest_export_passes_and_shows_its_stages(trained, command):
    result = command("parity", trained.checkpoint, trained.onnx, "--data", trained.data / "test", "--stages", "--json")
    (compared,) = result.json["comparisons"]
    assert (result.status, result.json["verdict"], compared["images"]) == (0, "pass", 48)
    assert compared["agreeing"] > 100
    stages = [stage["stage"] for stage in compared["stages"]]
    assert stages == ["pyramid", "objectness and deltas", "proposals", "crops", "head outputs"]


def test_stages_can_be_read_out_under_the_same_names(trained):
    first, second = (workflows.read_stages(path, trained.images[0]) for path in (trained.checkpoint, trained.onnx))
    assert {name: x.shape for name, x in first.items()} == {name: x.shape for name, x in second.items()}
    assert (first["pyramid_0"].shape, first["crops"].shape) == ((1, 32, 16, 24), (1, 50, 5, 5, 32))


def test_the_same_detections_in_another_order_pass(trained):
    def reverse(outputs):
        for name in ROWS:
            rows = outputs[name][0, : outputs["num_detections"].item()]
            rows[:] = rows[::-1].copy()

    result = compare_edited(trained, reverse, trained.images[:8])
    assert (result.verdict, result.borderline) == ("pass", 0)


def test_a_score_just_either_side_of_the_threshold_is_borderline(trained, folder, tmp_path):
    lowest = min(found.scores.min() for found in Detector(trained.checkpoint)(sorted(folder.iterdir())))
    below, above = (
        changed_checkpoint(trained.checkpoint, tmp_path / f"{shift}.safetensors", score_threshold=float(lowest + shift))
        for shift in (-1e-6, 1e-6)
    )
    for pair in ((below, above), (above, below)):
        (result,) = workflows.parity(*pair, data=folder).comparisons
        assert (result.verdict, result.borderline, result.differing) == ("pass", 1, 0)


def test_too_many_close_calls_fail(trained, folder, tmp_path):
    def score_all_alike(model):
        model.box_head.logits.weight.zero_()
        model.box_head.logits.bias.zero_()

    below, above = (
        changed_checkpoint(trained.checkpoint, tmp_path / f"{t}.safetensors", score_all_alike, score_threshold=t)
        for t in (0.24999, 0.25001)
    )
    (result,) = workflows.parity(below, above, data=folder).comparisons
    assert (result.verdict, result.differing) == ("fail", 0)


@pytest.mark.parametrize("fault", ["moved", "rescored", "lost", "doubled", "not a number"])
def test_one_wrong_detection_among_right_ones_is_not_excused(trained, fault):
    def spoil(outputs):
        count = outputs["num_detections"].item()
        outputs["detection_boxes"][0, 0, 0] += {"moved": 0.05, "not a number": np.nan}.get(fault, 0)
        outputs["detection_scores"][0, 0] -= 3e-4 * (fault == "rescored")
        for name in ROWS * (fault == "doubled"):
            outputs[name][0, count] = outputs[name][0, 0]
        outputs["num_detections"] += {"lost": -1, "doubled": 1}.get(fault, 0)

    result = compare_edited(trained, spoil, trained.images[:1])
    assert (result.verdict, result.stage, result.differing) == ("fail", "detections", 1)


@pytest.mark.parametrize(("names", "status"), [(("square", "circle", "triangle"), 1), (("a", "b", "c"), 0)])
def test_swapped_class_names_fail_and_new_ones_pass(trained, folder, tmp_path, command, names, status):
    model = load_checkpoint(trained.checkpoint)
    save_checkpoint(redescribed(model, replace(model.description, classes=names)), tmp_path / "m.safetensors")
    result = command("parity", trained.onnx, tmp_path / "m.safetensors", "--data", folder)
    assert (result.status, "part at: detections" in result.out) == (status, bool(status))


def test_finding_nothing_is_inconclusive(trained, tmp_path, command):
    Image.new("RGB", (320, 240), (50, 50, 50)).save(tmp_path / "blank.png")
    result = command("parity", trained.checkpoint, trained.onnx, "--data", tmp_path, "--json")
    assert (result.status, result.json["verdict"]) == (3, "inconclusive")


def test_both_sides_get_the_pixels_of_a_fixed_size_engine(trained, folder, stand_in, tmp_path):
    engine = workflows.build(trained.onnx, tmp_path / "m.engine", size=(160, 160)).path
    assert workflows.parity(engine, trained.checkpoint, trained.onnx, data=folder, device="cpu").verdict == "pass"
