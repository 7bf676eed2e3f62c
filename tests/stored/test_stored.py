"""Files as released versions wrote them, which every later one must open. They are never written again.

`0.1.0` holds a very small model with random weights, and what that release found with it in `picture.png`. `0.2.0`
holds a run of it on `write_shapes` data that was stopped part-way.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from deploy_rcnn import Detections, Detector, UserError, workflows
from deploy_rcnn.data.shapes import write_shapes
from deploy_rcnn.description import parse_stored
from deploy_rcnn.model.checkpoint import load_checkpoint
from deploy_rcnn.runtime.engine_file import EngineDescription
from deploy_rcnn.train.state import load_state
from deploy_rcnn.workflows.training import learn_only
from tests.support.pictures import assert_same

FIRST, RUN = Path(__file__).with_name("0.1.0"), Path(__file__).with_name("0.2.0") / "run"


@pytest.mark.parametrize("name", ["model.safetensors", "model.onnx"])
def test_a_model_finds_what_it_found(name):
    rows = json.loads((FIRST / "found.json").read_text())
    expected = Detections(*(np.array(rows[key]) for key in ("boxes", "scores", "labels")), ())
    detector = Detector(FIRST / name, "cpu")
    assert detector.classes == ("circle", "square", "triangle")
    assert_same(expected, detector(FIRST / "picture.png"), at_least=5)


def test_an_onnx_file_is_still_reduced_and_lowered(tmp_path):
    lowered = workflows.build(FIRST / "model.onnx", tmp_path / "m.onnx", precision="fp16", lower_only=True).path
    assert workflows.parity(FIRST / "model.safetensors", lowered, data=[FIRST / "picture.png"]).verdict == "pass"


def test_an_engines_description_gives_its_shapes_and_a_newer_one_is_refused():
    text = (path := FIRST / "model.engine.json").read_text()
    described = parse_stored(text, EngineDescription, path)
    assert described.shapes.profiles == [((2, 64, 96), (2, 64, 96)), ((2, 96, 64), (2, 96, 64))]
    assert (described.model.precision, described.lowering) == ("fp32", "plugin-free")
    with pytest.raises(UserError, match=r"model\.engine\.json has format version 99"):
        parse_stored(text.replace('"format_version": 1', '"format_version": 99'), EngineDescription, path)


def edited(source, folder, old, new):
    with safetensors.safe_open(source, "np") as file:
        metadata = {key: text.replace(old, new) for key, text in file.metadata().items()}
    safetensors.numpy.save_file(safetensors.numpy.load_file(source), folder / source.name, metadata)
    return folder / source.name


@pytest.mark.parametrize(("name", "load"), [("best", load_checkpoint), ("last", load_state)])
def test_a_newer_checkpoint_or_run_is_refused_by_name(tmp_path, name, load):
    path = edited(RUN / f"{name}.safetensors", tmp_path, '"format_version":1', '"format_version":99')
    with pytest.raises(UserError, match=f"{name}.safetensors has format version 99"):
        load(path)


def test_a_sampling_ratio_of_minus_one_opens_as_adaptive(tmp_path):
    path = edited(FIRST / "model.safetensors", tmp_path, '"sampling_ratio":2', '"sampling_ratio":-1')
    assert load_checkpoint(path).description.config.sampling_ratio == 0


def test_a_run_resumes_from_its_step(tmp_path, caplog):
    write_shapes(tmp_path / "data", {"train": 8, "val": 2})
    with caplog.at_level("INFO", "deploy_rcnn"):
        learn_only(tmp_path / "data", shutil.copytree(RUN, tmp_path / "run"), resume=True)
    assert "Going on from step 2," in caplog.text
    steps = [line.partition(",")[0] for line in (tmp_path / "run/metrics.csv").read_text().splitlines()]
    assert steps == ["step", "1", "2", "3", "4"]
