"""Nothing in a file is run, and what cannot be read is refused by name."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from deploy_rcnn import ImportHints, UserError
from deploy_rcnn.importers import import_model
from deploy_rcnn.importers.python_config import read_python_config
from deploy_rcnn.importers.unpickling import as_tensor, load_file


class Touches:
    """Unpickling this in the ordinary way makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("form", ["zip", "legacy", "pickle"])
def test_a_pickles_code_is_not_run_and_its_weights_still_load(tmp_path, form):
    array = np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3))
    content, path = {"log": Touches(tmp_path / "ran"), "w": array}, tmp_path / "m.pth"
    if form == "pickle":
        path.write_bytes(pickle.dumps(content, protocol=5))
    else:
        torch.save(content, path, _use_new_zipfile_serialization=form == "zip")
    assert as_tensor(load_file(path)["w"]).tolist() == [[0, 1, 2], [3, 4, 5]]
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_refused(tmp_path):
    torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), tmp_path / "m.pt")
    with pytest.raises(UserError, match="TorchScript"):
        load_file(tmp_path / "m.pt")


def test_a_cut_file_is_named(theirs, tmp_path):
    for length in (0, 3, 100, 10**6):
        (tmp_path / "cut.pth").write_bytes(theirs.path.read_bytes()[:length])
        with pytest.raises(UserError, match=r"cut\.pth is not a whole checkpoint"):
            import_model(tmp_path / "cut.pth", ImportHints())


def test_a_python_config_is_read_without_running(tmp_path):
    text = f"n = -3\nmodel = dict(a=(1, n), b=open({str(tmp_path / 'ran')!r}, 'w'))"
    values = read_python_config(text, "x.py")
    assert values["model"]["a"] == [1, -3]
    assert isinstance(values["model"]["b"], UserError)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("text", ["_base_ = 'a.py'", "model = dict()\nmodel['a'] = 1", "if x:\n  model = 1"])
def test_a_python_config_that_only_running_could_tell_is_refused(text):
    with pytest.raises(UserError, match="flat copy"):
        read_python_config(text, "x.py")


def test_a_python_config_that_doubles_itself_is_refused():
    with pytest.raises(UserError, match="1,000,000 values"):
        read_python_config("a = 1" + "\na = [a, a]" * 60, "x.py")


def test_detectron2_needs_its_config_and_takes_only_plain_yaml(tmp_path):
    torch.save({"model": {"proposal_generator.rpn_head.conv.weight": torch.ones(1)}}, tmp_path / "m.pth")
    with pytest.raises(UserError, match=r"no config\.yaml beside it.*--config"):
        import_model(tmp_path / "m.pth", ImportHints())
    (tmp_path / "config.yaml").write_text(f"MODEL: !!python/object/apply:os.mkdir [{tmp_path / 'ran'}]")
    with pytest.raises(UserError, match="not readable YAML"):
        import_model(tmp_path / "m.pth", ImportHints())
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "--variant pytorch or --variant caffe"),
        ("model = dict(type='CascadeRCNN', rpn_head=dict(type='RPNHead'))", "model.type to 'CascadeRCNN'"),
        ("model = dict(rpn_head=dict(a=1), test_cfg=dict(rcnn=dict(nms=dict(type='soft_nms'))))", "soft_nms"),
    ],
)
def test_mmdetection_settings_that_are_unknown_or_unsupported_stop_it(tmp_path, config, message):
    torch.save({"state_dict": {"rpn_head.rpn_conv.weight": torch.ones(1)}, "meta": {"cfg": config}}, tmp_path / "m.pth")
    with pytest.raises(UserError, match=message):
        import_model(tmp_path / "m.pth", ImportHints())


def test_an_option_that_would_do_nothing_is_refused(theirs, trained, command):
    for model, option in ((theirs.path, "--config"), (trained.onnx, "--variant")):
        result = command("predict", model, theirs.image, option, "x")
        assert (result.status, option in result.err) == (2, True)
