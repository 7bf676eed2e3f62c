"""We replace only what we wrote."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from filelock import FileLock
from PIL import Image

from deploy_rcnn import UserError, workflows
from deploy_rcnn.cli import reports
from deploy_rcnn.folders import IMAGE_SUFFIXES
from deploy_rcnn.outputs import MARK, is_ours
from deploy_rcnn.train.folder import claimed
from deploy_rcnn.workflows import training
from tests.support.pictures import picture

LABELS = {
    "Label Studio": [{"id": 1, "data": {"image": "a.jpg"}, "annotations": []}],
    "CreateML": [{"image": "a.jpg", "annotations": []}],
    "another program's results": [{"image_id": 1, "category_id": 1, "bbox": [0, 0, 1, 1], "score": 0.5}],
    "COCO": {"images": [], "annotations": []},
}


@pytest.fixture
def here(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(trained.onnx, "m.onnx")
    Path("v").mkdir()
    document = json.loads((trained.data / "val/annotations.json").read_text())
    document["images"] = document["images"][:2]
    document["annotations"] = [x for x in document["annotations"] if x["image_id"] < 2]
    Path("v/annotations.json").write_text(json.dumps(document))
    for image in document["images"]:
        shutil.copy(trained.data / "val" / image["file_name"], "v")
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("words", "output"),
    [
        ("predict m.onnx v -o out.json", "out.json"),
        ("predict m.onnx v -o out.csv", "out.csv"),
        ("predict m.onnx v --coco out.json", "out.json"),
        ("predict m.onnx v --draw out", "out/val_0001.jpg"),
        ("eval m.onnx v --coco out.json", "out.json"),
        ("data v --sheet out.png", "out.png"),
        ("export m.onnx -o out.onnx --precision fp16", "out.onnx"),
        ("build m.onnx -o out.onnx --lower-only", "out.onnx"),
        ("build m.onnx -o out.engine --size 128x192 --lowering plugins", "out.engine"),
        ("build m.onnx -o out.engine --size 128x192 --lowering plugins", "out.engine.json"),
        ("parity m.onnx m.onnx --data v --report out.html", "out.html"),
        ("parity m.onnx --data v --save out.npz", "out.npz"),
        ("bundle m.onnx -o out", "out/client.py"),
    ],
)
def test_anothers_file_is_refused_and_our_own_is_replaced(here, stand_in, command, words, output):
    Path(output).parent.mkdir(exist_ok=True)
    Path(output).write_text("a week's work, which no command of ours wrote")
    before = contents(here)
    refused = command(*words.split())
    assert (refused.status, output in refused.err, "--force" in refused.err, contents(here)) == (2, True, True, before)
    assert command(*words.split(), "--force").status == 0
    assert Path(output).read_bytes() != before[here / output]
    assert command(*words.split()).status == 0


@pytest.mark.parametrize("output", ["out.onnx", "out.onnx.png"])
def test_optimize_refuses_before_it_searches(here, trained, output):
    Path(output).write_text("a week's work")
    with pytest.raises(UserError, match="did not write it"):
        workflows.optimize(trained.checkpoint, "out.onnx", data="v")


@pytest.mark.parametrize("layout", [{}, {"indent": 1}, {"separators": (",", ":")}])
@pytest.mark.parametrize("kind", LABELS)
def test_no_label_or_results_file_is_taken_for_ours(tmp_path, kind, layout):
    (tmp_path / "x.json").write_text(json.dumps(LABELS[kind], **layout))
    assert not is_ours(tmp_path / "x.json")


def test_an_empty_file_may_be_replaced_and_another_exporters_model_may_not(here):
    Path("empty.json").touch()
    model = onnx.load("m.onnx")
    del model.metadata_props[:]
    onnx.save(model, "theirs.onnx")
    assert [is_ours(Path(name)) for name in ("empty.json", "m.onnx", "theirs.onnx")] == [True, True, False]


@pytest.mark.parametrize(
    "words",
    [
        "eval m.onnx v/annotations.json --coco v/annotations.json",
        "eval m.onnx v --coco v/annotations.json",
        "eval m.onnx v --coco link.json",
        "predict m.onnx v --draw v",
        "data v --sheet v/val_0000.jpg",
        "build m.onnx -o hard.onnx --lower-only",
        "export m.onnx -o m.onnx --precision fp16",
        "bundle m.onnx -o .",
    ],
)
def test_not_even_force_replaces_an_input(here, command, words):
    Path("link.json").symlink_to("v/annotations.json")
    os.link("m.onnx", "hard.onnx")
    before = contents(here)
    assert (command(*words.split(), "--force").status, contents(here)) == (2, before)


def test_labels_and_photographs_beside_the_inputs_are_kept(here, command):
    shutil.copytree("v", "day2")
    before = contents(here)
    for words in ("predict m.onnx v -o v/annotations.json", "predict m.onnx v --draw day2"):
        assert (command(*words.split()).status, contents(here)) == (2, before)


def test_drawing_into_the_input_folder_twice_draws_the_same_pictures(here):
    for _ in range(2):
        assert len(workflows.predict("m.onnx", "v", draw="v/drawn")) == len(list(Path("v/drawn").rglob("*"))) == 2


@pytest.mark.parametrize("suffix", sorted(IMAGE_SUFFIXES & {".jpg", ".png", ".bmp", ".tif", ".webp", ".gif"}))
def test_the_mark_leaves_a_picture_as_it_is_and_an_edit_removes_it(tmp_path, suffix):
    picture().save(path := tmp_path / f"a{suffix}")
    pixels = np.array(Image.open(path))
    path.write_bytes(path.read_bytes() + MARK)
    assert is_ours(path)
    np.testing.assert_array_equal(Image.open(path), pixels)
    Image.open(path).copy().save(path)
    assert not is_ours(path)


def test_a_bundle_replaces_its_own_files_and_keeps_an_edited_config(here):
    workflows.bundle("m.onnx", "out", name="first")
    workflows.bundle("m.onnx", "out", name="second")
    assert [path.name for path in Path("out/onnx").iterdir()] == ["second"]
    with Path("out/onnx/second/config.pbtxt").open("a") as config:
        config.write("instance_group { count: 2 }")
    with pytest.raises(UserError, match=r"config\.pbtxt is not as an earlier bundle left it"):
        workflows.bundle("m.onnx", "out", name="second")


@pytest.mark.parametrize("extra", [[], ["--force"]])
def test_a_second_run_in_a_folder_that_is_training_is_refused(trained, tmp_path, command, extra):
    with FileLock(tmp_path / ".lock"):
        result = command("train", trained.data / "val", "--out", tmp_path, "--model", "tiny", *extra)
    assert (result.status, "Another process is training" in result.err) == (2, True)


def test_force_removes_a_run_but_not_other_files_nor_the_checkpoint_that_it_starts_from(tmp_path):
    for name in ("best.safetensors", "last.safetensors", "notes.txt"):
        (tmp_path / name).write_text(name)
    with pytest.raises(UserError, match="is an input"), claimed(tmp_path, False, True, [tmp_path / "best.safetensors"]):
        pass
    assert (tmp_path / "last.safetensors").exists()
    with claimed(tmp_path, False, True, []):
        assert [path.name for path in tmp_path.glob("[!.]*")] == ["notes.txt"]


@pytest.mark.parametrize(
    ("ap50", "epochs", "said"), [(0.02, 0.4, "undertrained"), (0.1, 80, "labels are right"), (0.9, 0.4, None)]
)
def test_a_model_that_finds_little_gets_advice_and_no_next_steps(demo, monkeypatch, command, ap50, epochs, said):
    learnt = SimpleNamespace(metrics=SimpleNamespace(ap50=ap50), epochs=epochs, validation=[])
    monkeypatch.setattr(training, "learn_only", lambda *given, **options: learnt)
    monkeypatch.setattr(training, "_deploy", lambda *given: demo.run)
    result = command("train", "data", "--out", "run")
    assert ("Next:" in result.out, bool(said and said in result.err)) == (not said, bool(said))


def test_a_name_that_is_not_utf8_is_escaped_anywhere_in_a_json_document(capsys):
    name = os.fsdecode(b"caf\xe9.jpg")
    reports.show_json({name: [f"on {name}", Path(name)]})
    assert json.loads(capsys.readouterr().out) == {"caf\\udce9.jpg": ["on caf\\udce9.jpg", "caf\\udce9.jpg"]}
