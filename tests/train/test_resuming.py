import errno
import os
import signal
import subprocess
import sys

import pytest
import safetensors.torch
import torch

from deploy_rcnn import Detector, UserError
from deploy_rcnn.data.shapes import write_shapes
from deploy_rcnn.train.folder import LOCK
from deploy_rcnn.workflows import training

OPTIONS = {"model": "tiny", "epochs": 4, "short_side": 64, "batch_size": 4, "device": "cpu"}
SCRIPT = """
import os, signal, sys, torch
from deploy_rcnn.train import loop
from deploy_rcnn.workflows import training
data, out, stop = sys.argv[1:]
def progress(task, done):
    if task == "Training" and done >= float(stop):
        os.kill(os.getpid(), signal.SIGKILL)
run = loop.Loop.run
loop.Loop.run = lambda self: run(self) or torch.save(dict(self.learner.learnt), f"{out}.{self.learner.team.rank}.pt")
training.learn_only(data, out, progress=progress, **OPTIONS)
""".replace("OPTIONS", repr(OPTIONS))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    write_shapes(folder := tmp_path_factory.mktemp("data"), {"train": 16, "val": 4})
    return folder


@pytest.fixture(scope="module")
def whole(data, tmp_path_factory):
    training.learn_only(data, folder := tmp_path_factory.mktemp("whole"), **OPTIONS)
    return folder


def assert_same_weights(first, second):
    for name in ("best.safetensors", "last.safetensors"):
        torch.testing.assert_close(*(safetensors.torch.load_file(x / name) for x in (first, second)), atol=0, rtol=0)


def test_two_epochs_a_kill_and_a_resume_give_the_weights_of_four(data, whole, tmp_path, command):
    killed = subprocess.run([sys.executable, "-c", SCRIPT, data, tmp_path / "run", "0.55"])
    assert killed.returncode == -signal.SIGKILL
    assert "Give --resume" in command("train", data, "--out", tmp_path / "run").err
    assert "keeps its settings" in command("train", data, "--out", tmp_path / "run", "--resume", "--epochs", 5).err
    training.learn_only(out=tmp_path / "run", resume=True)
    assert_same_weights(whole, tmp_path / "run")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_saves_the_step_that_was_under_way(data, whole, tmp_path, number, caplog):
    def interrupt(task, done):
        if task == "Training" and done == 5 / 16:
            signal.raise_signal(number)

    before = signal.getsignal(number)
    with pytest.raises(KeyboardInterrupt), caplog.at_level("INFO", "deploy_rcnn"):
        training.learn_only(data, tmp_path, progress=interrupt, **OPTIONS)
    assert ("after step 6" in caplog.text, signal.getsignal(number)) == (True, before)
    assert Detector(tmp_path / "last.safetensors").classes == ("circle", "square", "triangle")
    training.learn_only(data, tmp_path, resume=True)
    assert_same_weights(whole, tmp_path)


def test_a_full_disk_leaves_the_last_whole_state(data, whole, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        training.learn_only(
            data,
            tmp_path,
            progress=lambda task, x: task == "Training" and x > 0.6 and patch.setattr(os, "fsync", fail),
            **OPTIONS,
        )
    assert {path.name for path in tmp_path.glob(".*")} <= {LOCK}
    training.learn_only(data, tmp_path, resume=True)
    assert_same_weights(whole, tmp_path)


def test_a_runs_saved_settings_repeat_it_and_other_data_cannot_resume_it(whole, tmp_path):
    training.learn_only(out=tmp_path / "again", settings=whole / "settings.yaml")
    assert_same_weights(whole, tmp_path / "again")
    write_shapes(tmp_path / "other", {"train": 16, "val": 4}, seed=1)
    with pytest.raises(UserError, match="is not the data"):
        training.learn_only(tmp_path / "other", tmp_path / "again", resume=True)


@pytest.mark.slow
def test_two_processes_under_torchrun_learn_one_model(data, whole, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*launch, tmp_path / "script.py", data, tmp_path / "run", "2"], check=True, timeout=300)
    first, second = (torch.load(tmp_path / f"run.{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert first["box_head.logits.bias"].abs().max() > 1e-3  # it starts at zero
    last = (tmp_path / "run/metrics.csv").read_text().splitlines()[-1]
    assert last.startswith("8,4,")  # half the steps, for the same epochs
