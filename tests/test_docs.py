"""The commands in the manual."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from typer.main import get_command

from deploy_rcnn import workflows
from deploy_rcnn.cli import app
from deploy_rcnn.data.shapes import write_shapes
from deploy_rcnn.video import video_writer
from tests.support.pictures import picture

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# So that training takes seconds, and the small test model passes its gates.
QUICKER = {"--minutes": "0.05", "--epochs": "1", "--model": "tiny", "--max-ap-drop": "5"}


def commands_in(page):
    lines = (line for line in page.read_text().splitlines() if line.startswith("deploy-rcnn "))
    return [shlex.split(line, comments=True)[1:] for line in lines if line.split()[1] in get_command(app).commands]


def test_every_command_parses():
    commands = [words for page in PAGES for words in commands_in(page)]
    assert len(commands) > 30
    for name, *arguments in commands:
        get_command(app).commands[name].make_context(name, arguments)


@pytest.mark.slow
@pytest.mark.parametrize("page", [x for x in PAGES if commands_in(x) and x.stem != "importing"], ids=lambda x: x.stem)
def test_every_command_runs(page, trained, stand_in, command, tmp_path, monkeypatch):
    """Engines are the stand-in's. The importing page needs other frameworks' files: see `make test-frameworks`."""
    monkeypatch.chdir(tmp_path)
    write_shapes(Path("my_data"), {"train": 16, "val": 8, "test": 8})
    shutil.copytree("my_data/val", "photos")
    shutil.move("photos/annotations.json", "labels.json")
    shutil.copy(trained.images[0], "street.jpg")
    for name in ("street.mp4", "cameras/gate/1.mp4"):
        with video_writer(Path(name), 10, (240, 320)) as add:
            add(np.asarray(picture()))
    shutil.copytree(trained.onnx.parent, "run")
    shutil.copy(trained.onnx, "model.onnx")
    for folder in (Path(), Path("run")):
        workflows.build(folder / "model.onnx", folder / "model.engine")

    for words in commands_in(page):
        words = [QUICKER.get(before, word) for before, word in zip(["", *words], words, strict=False)]
        words = ["run/best.safetensors" if word.endswith(".pth") else word for word in words]
        if words[0] == "train":  # new runs go elsewhere, so that the commands after them have a model that has learnt
            words = [f"new_{word}" if word.startswith("run") else word for word in words]
            words += ["--model", "tiny"] * ("--model" not in words)
        result = command(*words)
        assert result.status in ((0, 3) if words[0] == "train" else (0,)), (words, result.err)
