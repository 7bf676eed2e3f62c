"""The manual, run as it is written. The page on importing needs the real frameworks: see `frameworks/`."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from typer.main import get_command

from deploy_rcnn import workflows
from deploy_rcnn.cli import app
from deploy_rcnn.data.shapes import write_shapes
from deploy_rcnn.validate import benchmark
from deploy_rcnn.video import video_writer
from tests.support.manual import PAGES, blocks_in, commands_in, run_page
from tests.support.pictures import picture

COMMANDS = get_command(app).commands


def test_every_command_parses():
    commands = [words for page in PAGES for words in commands_in(page)]
    assert len(commands) > 30
    for name, *arguments in commands:
        COMMANDS[name].make_context(name, arguments)


def test_every_option_is_in_the_manual():
    manual = "".join(path.read_text() for path in PAGES.values())
    options = [option.opts for command in COMMANDS.values() for option in command.params if option.opts[0][0] == "-"]
    assert len(options) > 50
    assert [names for names in options if not any(re.search(rf"{name}\b", manual) for name in names)] == []


def test_every_link_leads_to_a_file_and_its_heading():
    links = [(x, link) for x in PAGES.values() for link in re.findall(r"\]\((?!https:)(.*?)\)", x.read_text())]
    assert len(links) > 30
    for page, link in links:
        name, _, heading = link.partition("#")
        target = page.parent / (name or page.name)
        assert target.is_file(), link
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles], link


@pytest.fixture
def home(trained, stand_in, shared_exports, tmp_path, monkeypatch):
    """The files that the pages speak of. The engines are the stand-in's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(benchmark, "WARM_UP_CALLS", 0)  # at the pages' sizes, a call of the stand-in takes a second
    monkeypatch.setattr(benchmark, "MIN_CALLS", 1)
    write_shapes(Path("my_data"), {"train": 16, "val": 48, "test": 16})
    shutil.copytree("my_data/test", "photos")
    shutil.move("photos/annotations.json", "labels.json")
    for seed, name in enumerate(("street.jpg", "a.jpg", "b.png")):
        picture(seed=seed).save(name)
    for name in ("street.mp4", "cameras/gate/1.mp4"):
        with video_writer(Path(name), 10, (240, 320)) as add:
            add(np.asarray(picture()))
    shutil.copytree(trained.onnx.parent, "run")
    shutil.copy(trained.onnx, "model.onnx")
    for folder in (Path(), Path("run")):
        workflows.build(folder / "model.onnx", folder / "model.engine")


def for_the_test_model(words):
    """New runs go elsewhere, so that the commands after them have a model that has learnt."""
    if words[0] == "bench":
        return [*words, "--seconds", "0.05"]
    if words[0] != "train":
        return ["run/best.safetensors" if word.endswith(".pth") else word for word in words]
    words = [f"new_{word}" if word.startswith("run") else word for word in words]
    return words if "--model" in words else [*words, "--model", "tiny"]


@pytest.mark.slow
@pytest.mark.parametrize("page", [x for x in PAGES if x != "importing" and (commands_in(x) or blocks_in(x, "python"))])
def test_every_example_runs(page, home, command):
    run_page(page, command, for_the_test_model, many_paths=Path("photos").iterdir())
