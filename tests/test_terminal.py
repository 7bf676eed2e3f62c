"""Names reach the terminal as text, and never as commands to it."""

import json
import logging
import re

import pytest

from deploy_rcnn.cli.terminal import printable, printable_json, show_remarks
from deploy_rcnn.data.shapes import write_shapes

NAME = "a\x1b[2J\x07\x9b\r\u202eb"
SHOWN = r"a\x1b[2J\x07\x9b\r\u202eb"
CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")


@pytest.mark.parametrize("name", ["猫", "naïve [bold] C:\\photos", "می\u200cشود", "👩\u200d🚒"])
def test_any_languages_text_is_left_as_it_is(name):
    assert printable(name) == name


def test_controls_and_bytes_that_are_no_text_become_escapes():
    assert printable(NAME + "\n\udce9") == SHOWN + r"\n\udce9"
    document = printable_json(json.dumps([NAME], ensure_ascii=False).encode())
    assert json.loads(document) == [NAME] and not CONTROLS.search(document.decode())


def test_errors_and_remarks_show_a_name_as_text(command, capsys, tmp_path):
    assert SHOWN in command("data", tmp_path / NAME).err
    with show_remarks():
        logging.getLogger("deploy_rcnn").warning("%s\nis empty", NAME)
    assert capsys.readouterr().err == f"warning: {SHOWN}\nis empty\n"


def test_reports_show_class_and_file_names_as_text(command, trained, tmp_path):
    write_shapes(tmp_path / "data", {"train": 4})
    (labels,) = (tmp_path / "data").rglob("*.json")
    document = json.loads(labels.read_text())
    document["categories"][0]["name"] = NAME
    labels.write_text(json.dumps(document))
    (image := tmp_path / f"{NAME}.jpg").write_bytes(trained.images[0].read_bytes())
    for words in (["data", tmp_path / "data"], ["predict", trained.onnx, image]):
        text, as_json = command(*words), command(*words, "--json")
        assert SHOWN in text.out and json.dumps(NAME)[1:-1] in json.dumps(as_json.json)
        assert not CONTROLS.search(text.out + text.err + as_json.out + as_json.err)
