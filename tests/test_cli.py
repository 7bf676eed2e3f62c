import errno
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy

from deploy_rcnn import Detector
from tests.support.models import changed_onnx
from tests.support.pictures import picture


@pytest.fixture
def workspace(trained, tmp_path, monkeypatch):
    """Good files, bad ones, and earlier outputs."""
    monkeypatch.chdir(tmp_path)
    for source, name in ((trained.checkpoint, "m.safetensors"), (trained.onnx, "m.onnx"), (trained.images[0], "a.jpg")):
        shutil.copy(source, name)
        Path(name).with_stem("cut").write_bytes(source.read_bytes()[: source.stat().st_size // 2])
        Path(name).with_stem("empty").touch()
    for name in ("text.onnx", "text.safetensors", "notes.txt", "old.onnx", "old.engine"):
        Path(name).write_text("earlier work")
    safetensors.numpy.save_file({"x": np.zeros(1)}, "foreign.safetensors")
    changed_onnx("m.onnx", "foreign.onnx", lambda model: model.ClearField("metadata_props"))
    newer = {"deploy_rcnn": json.dumps({"format_version": 99})}
    changed_onnx("m.onnx", "newer.onnx", lambda model: onnx.helper.set_model_props(model, newer))
    Path("labels.json").write_text('{"images": []}')
    Path("nothing").mkdir()
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("words", "named"),
    [
        *(
            (f"predict {name} a.jpg", name)
            for kind in ("gone", "cut", "empty", "text", "foreign")
            for name in (f"{kind}.onnx", f"{kind}.safetensors")
        ),
        *((f"predict m.onnx {name}", name) for name in ("gone.jpg", "cut.jpg", "empty.jpg", "notes.txt", "nothing")),
        ("predict notes.txt a.jpg", "notes.txt is not a model"),
        ("predict old.engine a.jpg", "old.engine.json"),
        ("predict newer.onnx a.jpg", "format version 99"),
        ("predict m.onnx a.jpg --threshold 50", "from 0 to 1"),
        ("predict m.onnx a.jpg --device tpu", "tpu"),
        ("predict m.onnx a.jpg --draw .", "would replace"),
        ("export cut.safetensors -o old.onnx", "cut.safetensors"),
        ("export m.onnx -o old.onnx", "m.onnx is not a checkpoint"),
        ("export m.safetensors -o m.safetensors", "must end in .onnx"),
        ("export m.safetensors -o old.onnx --classes a,b", "has 3 classes"),
        ("export m.safetensors -o old.onnx --classes a,b,a", "named 'a'"),
        ("export m.safetensors -o old.onnx --size 100x200", "Try 128x224"),
        ("export m.safetensors -o old.onnx --size big", "800x1344"),
        ("export m.safetensors -o old.onnx --max-detections 0", "from 1 to"),
        ("export m.safetensors -o old.onnx --nms-iou 2", "from 0 to 1"),
        ("build cut.onnx -o old.engine", "cut.onnx"),
        ("build m.safetensors -o old.engine", "deploy-rcnn export"),
        ("build m.onnx -o old.engine --batch 0", "batch"),
        ("build m.onnx -o old.engine --lowering magic", "magic"),
        ("build m.onnx -o m.onnx --lower-only", "would replace"),
        ("train nothing --out run", "nothing"),
        ("train gone --out run", "gone does not exist"),
        ("train nothing --out run --model huge", "r50-fpn"),
        ("train nothing --out run --epochs 1 --minutes 1", "not both"),
        ("predict m.onnx a.jpg --precision fp16", "written into it"),
        ("predict m.safetensors a.jpg --precision int8", "`export` makes int8"),
        ("bench m.onnx --seconds 0", "above 0"),
        ("export m.safetensors -o old.onnx --precision int8", "Give --data"),
        ("export m.safetensors -o old.onnx --precision int4", "int4"),
        ("export m.onnx -o m.onnx --precision fp16", "another name"),
        ("build m.onnx -o old.engine --batch 4-2", "smaller number first"),
        ("build m.onnx -o old.engine --size 256x256-128x512", "from the smaller"),
        ("build m.onnx -o old.engine --max-ap-drop -1", "from 0 to 100"),
        ("predict m.onnx *.gif", "matches"),
        ("predict m.onnx a.jpg -o notes.txt", "must end in .json"),
        ("predict m.onnx a.jpg --coco labels.json", "did not write it"),
        ("eval m.onnx nothing --coco labels.json", "did not write it"),
        ("predict m.onnx cut.jpg -o r.csv", "cut.jpg"),
        ("parity m.onnx m.onnx", "give --data"),
        ("parity m.onnx m.onnx --data a.jpg --report old.onnx", "must end in .html"),
        ("optimize m.safetensors --data a.jpg -o old.onnx", "at least two images"),
        ("bundle m.onnx -o .", "m.onnx is inside"),
        ("bundle m.onnx -o new --name ../x", "--name takes"),
        ("train nothing --out run --resume", "no run to resume"),
        ("train --out run --settings notes.txt", "must map"),
        ("eval m.onnx nothing", "nothing"),
        ("parity m.onnx cut.onnx --data a.jpg", "cut.onnx"),
        ("parity m.onnx m.onnx --data nothing", "nothing"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(workspace, command, words, named):
    before = contents(workspace)
    result = command(*words.split(), *["--force"] * ("-o old." in words))  # even with leave to replace it
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert named in result.err
    assert contents(workspace) == before


def test_a_cut_engine_is_named(demo, toolchain, workspace, command):
    Path("m.engine").write_bytes(demo.run.engine.path.read_bytes()[:5000])
    shutil.copy(f"{demo.run.engine.path}.json", "m.engine.json")
    result = command("predict", "m.engine", "a.jpg")
    assert (result.status, "m.engine is cut short" in result.err) == (2, True)


def test_a_full_disk_leaves_the_earlier_output(workspace, command, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = contents(workspace)
    monkeypatch.setattr(os, "fsync", fail)
    result = command("build", "m.onnx", "-o", "old.onnx", "--lower-only", "--force")
    assert (result.status, "Cannot write old.onnx" in result.err) == (2, True)
    assert contents(workspace) == before


def test_predict_gives_json_and_one_drawing_an_image(trained, tmp_path, command):
    for seed, name in enumerate(("in/[b]/x.png", "in/é/x.png")):
        (tmp_path / name).parent.mkdir(parents=True)
        picture(seed=seed).save(tmp_path / name)
    results = command("predict", trained.onnx, tmp_path / "in", "--json", "--draw", tmp_path / "out").json
    assert sorted(path.parent.name for path in (tmp_path / "out").rglob("x.png")) == ["[b]", "é"]
    for result in results:
        found = Detector(trained.onnx, threshold=0.5)(result["image"])
        rows = zip(found.boxes.tolist(), found.scores.tolist(), found.names, strict=True)
        assert result["detections"] == [{"box": box, "score": score, "label": name} for box, score, name in rows] != []
    assert "[b]" in command("predict", trained.onnx, tmp_path / "in").out


def test_doctor_says_what_a_missing_part_would_allow(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    result = command("doctor")
    assert result.status == 0
    assert re.search(r"tensorrt +missing +would allow engines with plugins.*pip install tensorrt", result.out)
    assert re.search(rf"torch +{re.escape(sys.modules['torch'].__version__)}", result.out)


def test_help_loads_nothing_heavy():
    script = (
        "import sys; sys.modules.update(torch=None, numpy=None); from deploy_rcnn.cli import main; main(['--help'])"
    )
    assert "parity" in subprocess.check_output([sys.executable, "-c", script], text=True)
