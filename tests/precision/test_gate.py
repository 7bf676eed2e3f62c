"""Which images the gate judges on, how sure it says that it is, and what it says when it cannot judge."""

import logging
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

from deploy_rcnn import workflows
from deploy_rcnn.data import read_dataset
from deploy_rcnn.data.shapes import write_shapes
from deploy_rcnn.detector import open_backend
from deploy_rcnn.errors import UserError
from deploy_rcnn.precision import reduction
from deploy_rcnn.precision.gate import Drop, Gate, read_evidence
from deploy_rcnn.progress import silent
from deploy_rcnn.runtime.onnx_file import read_onnx
from deploy_rcnn.runtime.pipeline import detect
from deploy_rcnn.validate.metrics import average_precision, match_all, resampled_ap
from tests.support.models import change_weight, changed_onnx
from tests.support.pictures import picture

CLASSES = ("circle", "square", "triangle")


def drawn(folder, **counts):
    write_shapes(folder, counts, (128, 171), seed=5)
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return drawn(tmp_path_factory.mktemp("data"), train=6, val=8, test=10)


@pytest.mark.parametrize(
    ("splits", "labelled", "expected"),
    [
        ("train val test", True, [("train", 4), ("val", 4), ("test", 4)]),
        ("train val", True, [("train", 4), ("train", 4), ("val", 4)]),
        ("train test", True, [("train", 4), ("train", 4), ("test", 4)]),
        ("val test", True, [("val", 4), ("val", 4), ("test", 4)]),
        ("train", True, [("train", 2)] * 3),
        ("val", True, [("val", 2)] * 3),
        ("val", False, [("val", 2)] * 3),
    ],
)
def test_the_judged_images_neither_calibrate_nor_choose(tmp_path, splits, labelled, expected):
    drawn(tmp_path, **dict.fromkeys(splits.split(), 4))
    evidence = read_evidence(tmp_path if labelled else sorted(tmp_path.glob("*/*.jpg")) * 2, CLASSES)
    parts = evidence.calibration, evidence.choosing.scored, evidence.scored
    assert [(*{image.parent.name for image in part}, len(part)) for part in parts] == expected
    assert not set(evidence.scored) & {*evidence.calibration, *evidence.choosing.scored}


@pytest.mark.parametrize("command_name", ["export", "build"])
def test_a_loss_that_only_the_test_split_shows_fails_and_gets_no_second_try(
    trained, data, tmp_path, command, monkeypatch, command_name
):
    asked = []

    def split_of(gate):
        asked.append(gate.samples[0].image.parent.name)
        return asked[-1]

    losses = {"val": -0.2, "test": 1.3}
    monkeypatch.setattr(Gate, "drop", lambda gate, *_: losses[split_of(gate)])
    monkeypatch.setattr(Gate, "judge", lambda gate, *_: Drop(losses[split_of(gate)], 0.9))
    monkeypatch.setattr(reduction.Reduction, "harm", {"rpn.trunk.0": 1.0})
    options = ["--precision", "int8", "--data", data, *["--lower-only"] * (command_name == "build")]
    result = command(command_name, trained.onnx, "-o", tmp_path / "m.onnx", *options)
    assert (result.status, asked, list(tmp_path.iterdir())) == (1, ["val", "test"], [])
    assert "costs 1.30 points of AP (95% confidence interval 0.40 to 2.20)" in " ".join(result.err.split())


def test_the_recorded_drop_is_that_of_eval_on_the_test_split(trained, data, tmp_path, caplog):
    caplog.set_level(logging.INFO, "deploy_rcnn")
    path = workflows.export(trained.onnx, tmp_path / "m.onnx", precision="int8", data=data, max_ap_drop=20)
    before, after = (100 * workflows.evaluate(x, data, device="cpu").metrics.ap for x in (trained.onnx, path))
    assert read_onnx(path)[1].ap_drop == pytest.approx(before - after, abs=1e-6)
    low, high = map(float, re.search(r"interval (\S+) to (\S+)\), from AP \S+ on 10 images", caplog.text).groups())
    assert low < after - before < high


def test_resampling_the_matches_gives_the_ap_of_the_images_drawn(trained, data):
    samples = read_dataset(data).splits["test"]
    with open_backend(trained.onnx, "cpu") as backend:
        found = list(detect(backend, [sample.image for sample in samples]))
    draws = np.sort(np.random.default_rng(0).integers(0, len(samples), (5, len(samples))))
    expected = [average_precision([samples[i] for i in x], [found[i] for i in x], CLASSES).ap for x in draws]
    repeats = np.array([np.bincount(draw, minlength=len(samples)) for draw in draws])
    assert resampled_ap(match_all(samples, found, CLASSES), repeats).mean(1) == pytest.approx(expected, abs=1e-9)
    assert len(set(expected)) == len(draws)


def test_the_interval_is_paired_and_narrows_with_more_images(trained, data, tmp_path):
    worse = changed_onnx(
        trained.onnx, tmp_path / "m.onnx", lambda x: change_weight(x, "box_head.deltas.weight", lambda w: w / 2)
    )
    few = read_evidence(data, CLASSES)
    many = replace(few, scored=few.scored * 9, samples=few.samples * 9)
    with open_backend(trained.onnx, "cpu") as reference, open_backend(worse, "cpu") as candidate:
        gates = [Gate.open(reference, evidence, silent) for evidence in (few, many)]
        assert gates[0].judge(reference, silent) == Drop(0, 0)
        wide, narrow = (gate.judge(candidate, silent).margin for gate in gates)
    assert wide / narrow == pytest.approx(3, rel=0.35)  # the root of nine


@pytest.mark.parametrize("blank_first", [False, True])
def test_one_image_with_objects_is_enough_and_is_said_to_prove_little(trained, tmp_path, caplog, blank_first):
    picture().point(lambda _: 50).save(tmp_path / "blank.png")
    images = [tmp_path / "blank.png"] * blank_first + trained.images[:1]
    path = workflows.export(trained.onnx, tmp_path / "m.onnx", precision="int8", data=images)
    assert read_onnx(path)[1].ap_drop is not None
    assert "those that calibrate INT8" in caplog.text


def unsure(model):
    change_weight(model, "logits.weight", np.zeros_like)
    change_weight(model, "logits.bias", np.zeros_like)


def misplaced(model):
    change_weight(model, "box_head.deltas.bias", lambda bias: bias + 20)


@pytest.mark.parametrize(
    ("change", "labelled", "cause"),
    [
        (misplaced, True, r"scores only 0\.\d\d of 100 points of AP, with [1-9]"),
        (unsure, False, r"best score .* 0\.25"),
    ],
)
def test_a_model_too_weak_to_judge_gets_the_true_cause_or_with_no_limit_the_file(
    trained, data, tmp_path, caplog, change, labelled, cause
):
    source = changed_onnx(trained.onnx, tmp_path / "weak.onnx", change)
    if not labelled:
        data = shutil.copytree(data / "val", tmp_path / "photos", ignore=shutil.ignore_patterns("*.json"))
    with pytest.raises(UserError, match=f"{cause}.*--max-ap-drop 100"):
        workflows.export(source, tmp_path / "m.onnx", precision="int8", data=data)
    for precision in ("fp16", "int8"):
        path = workflows.export(source, tmp_path / f"{precision}.onnx", precision=precision, data=data, max_ap_drop=100)
        assert (read_onnx(path)[1].precision, read_onnx(path)[1].ap_drop) == (precision, None)
    assert re.search(f"not checked.*{cause}", caplog.text)
    assert workflows.build(path, tmp_path / "lowered.onnx", data=data, max_ap_drop=100, lower_only=True).path.exists()
