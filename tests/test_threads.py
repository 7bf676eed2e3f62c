"""How many threads compute, and how they wait."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from math import inf

import pytest
import torch
from typer.main import get_command

from deploy_rcnn import Detector, UserError, cli, limit_threads
from deploy_rcnn.model import openmp
from deploy_rcnn.prefetch import prefetch
from deploy_rcnn.runtime import onnx_runtime
from deploy_rcnn.threads import ALLOWED_CPUS, cpu_quota


def v1(folder, quota):
    return {f"cpu/{folder}/cpu.cfs_quota_us": f"{quota}\n", f"cpu/{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, 1.5),
        ("0::/", {"cpu.max": "max 100000\n"}, inf),
        ("0::/pod/job", {"pod/cpu.max": "100000 50000\n", "pod/job/cpu.max": "800000 100000\n"}, 2),
        ("0::/mine", {"other/cpu.max": "100000 100000\n"}, inf),
        ("5:cpuset:/\n4:cpu,cpuacct:/docker/3f2a\n0::/", v1(".", 300000), 3),  # only the host has that folder
        ("1:cpu:/job", v1(".", -1) | v1("job", 50000), 0.5),
        ("1:cpu:/", v1(".", -1), inf),
        (None, {}, inf),
    ],
)
def test_a_quota_is_read_from_either_kind_of_control_group(tmp_path, groups, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups + "\n"} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path) == cores


def onnx_threads(detector):
    return detector._backend._sessions.wide.get_session_options().intra_op_num_threads


def torch_threads(detector, image):
    seen = []
    detector._backend.model.register_forward_pre_hook(lambda *_: seen.append(torch.get_num_threads()))
    assert len(detector(image))
    return seen


def test_a_quota_counts_as_the_cores_of_both_runtimes(trained, monkeypatch):
    monkeypatch.delenv("ORT_INTRA_OP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    for module in (onnx_runtime, openmp):
        monkeypatch.setattr(module, "CORES", 3)
    assert onnx_threads(Detector(trained.onnx, "cpu")) == 3
    with openmp.cpu_threads(5):  # PyTorch's own count, on a larger machine
        assert torch_threads(Detector(trained.checkpoint, "cpu"), trained.images[0]) == [3]
    monkeypatch.setenv("ORT_INTRA_OP_NUM_THREADS", "1")
    assert onnx_threads(Detector(trained.onnx, "cpu")) == 1


def test_a_detectors_threads_are_its_own(trained):
    def usual():
        with ThreadPoolExecutor(1) as new_thread:
            return new_thread.submit(torch.get_num_threads).result()

    before = torch.get_num_threads(), usual()
    assert onnx_threads(Detector(trained.onnx, "cpu", threads=3)) == 3
    assert Detector(trained.onnx, "cpu", threads=1)._backend.lanes == 1
    detector = Detector(trained.checkpoint, "cpu", threads=before[0] + 1)
    meanwhile = []
    detector._backend.model.register_forward_pre_hook(lambda *_: meanwhile.append(usual()))
    assert torch_threads(detector, trained.images[0]) == [before[0] + 1]
    assert (torch.get_num_threads(), *meanwhile) == before


def test_decoding_keeps_to_the_limit():
    def worker(_):
        time.sleep(0.005)
        return threading.get_ident()

    with limit_threads(1):
        assert len(set(prefetch(worker, range(12)))) == 1


@pytest.mark.parametrize("threads", [0, -1, 1.5, 10**6])
def test_a_senseless_number_is_refused(trained, threads):
    with pytest.raises(UserError, match="number of threads"):
        Detector(trained.onnx, threads=threads)


def test_every_command_takes_threads(trained, command, monkeypatch):
    for name, each in get_command(cli.app).commands.items():
        assert any("--threads" in parameter.opts for parameter in each.params), name
    seen, opened = [], onnx_runtime.open_session

    def open_session(*arguments, **options):
        session = opened(*arguments, **options)
        seen.append((session.get_session_options().intra_op_num_threads, os.environ["OMP_NUM_THREADS"]))
        return session

    monkeypatch.setattr(onnx_runtime, "open_session", open_session)
    before = dict(os.environ)
    assert command("predict", trained.onnx, trained.images[0], "--device", "cpu", "--threads", 3).status == 0
    assert (seen, dict(os.environ)) == ([(3, "3")], before)
    assert command("predict", trained.onnx, trained.images[0], "--threads", 0).status == 2


@pytest.mark.skipif(sys.platform != "linux" or ALLOWED_CPUS < 2, reason="needs GNU OpenMP, and two cores to spin on")
def test_waiting_threads_stop_spinning_while_they_wait_for_a_core(monkeypatch):
    """In CPU time, so the machine's load does not matter. `tools.fair_share` measures what it gains."""

    def spent_on_waiting():
        maps = torch.zeros(2**17)
        before = time.process_time() - time.thread_time()
        with openmp._team_of(2):
            for _ in range(10):
                maps.add_(1)
                time.sleep(0.02)
        return time.process_time() - time.thread_time() - before

    deadline = time.monotonic() + 60
    while any(x.name == openmp.SLEEPING_TEAM for x in threading.enumerate()) and time.monotonic() < deadline:
        time.sleep(0.1)
    waited = {"a thread": 0.0}
    monkeypatch.setattr(openmp, "_seconds_without_a_core", waited.copy)
    monkeypatch.setattr(openmp, "HOLD_SECONDS", 2)
    control = openmp._SpinControl()
    time.sleep(openmp.SAMPLE_SECONDS)
    control.update(0)
    assert not control.spins_are_short
    spinning = spent_on_waiting()
    time.sleep(openmp.SAMPLE_SECONDS)
    waited["a thread"] += 100
    control.update(0)
    assert spent_on_waiting() < spinning / 3
    control._holder.join(30)
    assert not control.spins_are_short
