"""What `doctor` and the error messages say of a library that does not fit the machine."""

import json
import logging
import os
import re
import subprocess
import sys
from importlib.metadata import version

import pytest

from deploy_rcnn.engine import toolchain
from deploy_rcnn.errors import UserError
from deploy_rcnn.runtime import installation, onnx_runtime
from deploy_rcnn.runtime.cuda import Gpu, find_gpu
from deploy_rcnn.runtime.installation import Installation
from deploy_rcnn.workflows import diagnosing
from tests.support.libcuda import compile_driver

H100, V100, ORIN = Gpu("H100", 90), Gpu("V100", 70), Gpu("Orin", 87)
TORCH_12 = 'pip install --force-reinstall "torch>=2.10,<2.11" torchvision'
TORCH_13 = 'pip install --force-reinstall "torch>=2.11" torchvision'
ORT_12 = 'pip uninstall -y onnxruntime onnxruntime-gpu && pip install "onnxruntime-gpu[cuda,cudnn]>=1.23,<1.27"'
ORT_13 = 'pip uninstall -y onnxruntime onnxruntime-gpu && pip install "onnxruntime-gpu[cuda,cudnn]>=1.28"'
TENSORRT_12 = (
    "pip uninstall -y tensorrt tensorrt-cu13 tensorrt-cu13-libs tensorrt-cu13-bindings && pip install tensorrt-cu12"
)
UPDATE = "update the NVIDIA driver to one for CUDA 12 or later"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs the CUDA builds for Linux")


def machine(driver, gpu=H100, python=(3, 12), platform="linux-x86_64", **builds):
    return Installation(gpu, driver, {name: tuple(cuda.split()) for name, cuda in builds.items()}, python, platform)


MACHINES = {
    "all for CUDA 13": (machine("13.0", torch="13.2", onnxruntime="13.0", tensorrt="13"), {}),
    "a later minor version": (machine("12.2", torch="12.8", onnxruntime="12.8", tensorrt="12"), {}),
    "a later driver": (machine("14.0", torch="12.8", onnxruntime="12.8", tensorrt="13"), {}),
    "no GPU": (machine(None, gpu=None, torch="", onnxruntime="13.0", tensorrt="13"), {}),
    "the default builds on CUDA 12": (
        machine("12.6", torch="13.0", onnxruntime="13.0", tensorrt="13"),
        {"torch": TORCH_12, "onnxruntime": ORT_12, "tensorrt": TENSORRT_12},
    ),
    "the default builds on Python 3.10": (
        machine("13.0", python=(3, 10), torch="13.0", onnxruntime="12.2", tensorrt="13"),
        {"torch": TORCH_12},
    ),
    "an older ONNX Runtime": (machine("13.0", torch="13.0", onnxruntime="12.8"), {"onnxruntime": ORT_13}),
    "an older ONNX Runtime alone": (machine("13.0", onnxruntime="12.8"), {}),
    "an older PyTorch": (machine("13.0", torch="12.8", onnxruntime="13.0"), {"onnxruntime": ORT_12}),
    "builds for the CPU": (machine("13.0", torch="", onnxruntime=""), {"torch": TORCH_13, "onnxruntime": ORT_13}),
    "a GPU that CUDA 13 has dropped": (machine("13.0", gpu=V100, torch="13.0"), {"torch": TORCH_12}),
    "a driver for CUDA 11": (machine("11.8", torch="12.8", tensorrt="12"), {"torch": UPDATE, "tensorrt": UPDATE}),
    "Windows": (
        machine("13.0", platform="win-amd64", torch="", onnxruntime="13.0"),
        {"torch": "install a build for CUDA 13 from PyTorch's site"},
    ),
    "JetPack 6": (
        machine("12.6", ORIN, (3, 10), "linux-aarch64", onnxruntime=""),
        {"onnxruntime": "use an engine, since pip has no onnxruntime for this machine's GPU"},
    ),
}


@pytest.mark.parametrize("name", MACHINES)
def test_each_mismatch_and_no_other_gets_the_line_that_mends_it(name):
    found, remedies = MACHINES[name]
    mismatches = {module: found.mismatch(module) for module in ("torch", "onnxruntime", "tensorrt", "tensorrt_rtx")}
    assert {module: mismatch.remedy for module, mismatch in mismatches.items() if mismatch} == remedies


@pytest.mark.parametrize(
    ("found", "library", "command"),
    [
        (machine("12.6"), "tensorrt", "pip install tensorrt-cu12"),
        (machine("13.1"), "tensorrt_rtx", "pip install tensorrt-rtx-cu13"),
        (machine(None, gpu=None), "tensorrt_rtx", "pip install tensorrt-rtx"),
        (
            machine("12.6", ORIN),
            "tensorrt",
            "sudo apt install nvidia-jetpack, and use an environment made with --system-site-packages",
        ),
    ],
)
def test_an_install_hint_names_the_build_for_the_driver(found, library, command):
    assert found.install_command(library) == command


@on_linux
def test_doctor_reads_the_driver_and_the_installed_builds(tmp_path):
    """The real packages, as `make install` leaves them, on a stand-in driver for CUDA 12.6."""
    import onnxruntime
    import torch

    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 560.35.03\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    variables = os.environ | compile_driver(tmp_path, "12.6") | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    printed = subprocess.check_output([sys.executable, "-m", "deploy_rcnn", "doctor", "--json"], env=variables)
    parts = {part["name"]: part for part in json.loads(printed)}
    assert (parts["NVIDIA driver"]["found"], parts["NVIDIA driver"]["cuda"]) == ("560.35.03", "12.6")
    assert (parts["torch"]["cuda"], parts["onnxruntime"]["cuda"]) == (torch.version.cuda, onnxruntime.cuda_version)
    assert version("cuda-bindings").startswith(parts["cuda.bindings"]["cuda"] + ".")
    assert parts["cuda.bindings"]["problem"] == ""
    rtx = parts["tensorrt_rtx"]
    assert rtx["problem"] == "tensorrt_rtx is built for CUDA 13, and the driver supports only CUDA 12.6"
    assert rtx["remedy"].endswith("tensorrt-rtx-cu13-bindings && pip install tensorrt-rtx-cu12")


def test_two_builds_of_tensorrt_are_both_found_and_both_removed(tmp_path, monkeypatch):
    for major in (12, 13):
        (folder := tmp_path / f"tensorrt_cu{major}_libs-11.0.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: tensorrt_cu{major}_libs\nVersion: 11.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(installation, "find_gpu", lambda: H100)
    monkeypatch.setattr(installation, "driver_cuda", lambda: "12.6")
    why = installation.find_installation().why_tensorrt_does_not_start("tensorrt")
    assert why.cause == "tensorrt for CUDA 12 and 13 cannot initialise CUDA on a driver for CUDA 12.6"
    assert {"tensorrt-cu12-libs", "tensorrt-cu13-libs"} < set(why.remedy.split())
    assert why.remedy.endswith("&& pip install tensorrt-cu12")


def test_tensorrt_for_a_newer_driver_is_refused_before_it_is_imported(monkeypatch):
    monkeypatch.setattr(toolchain, "find_installation", lambda: machine("12.6", tensorrt="13"))
    monkeypatch.setattr(toolchain, "find_spec", lambda name: name == "tensorrt" or None)
    with pytest.raises(toolchain.NoTensorRT) as refusal:
        toolchain.find_toolchain()
    assert f"built for CUDA 13, and the driver supports only CUDA 12.6 ({TENSORRT_12})" in str(refusal.value)


def test_falling_back_to_tensorrt_rtx_says_why(monkeypatch, caplog):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setattr(toolchain, "find_installation", lambda: machine("12.6", tensorrt="13", tensorrt_rtx="12"))
    monkeypatch.setattr(toolchain, "find_spec", lambda name: True)
    assert toolchain.find_toolchain().library == "tensorrt_rtx"
    assert TENSORRT_12 in caplog.text


@pytest.mark.skipif(find_gpu() is not None, reason="ONNX Runtime has to fail for want of a GPU")
class TestOnnxRuntimeThatCannotStartCuda:
    """It is the real one. Only our own code is told that there is a GPU."""

    @pytest.fixture(autouse=True)
    def told_of_a_gpu(self, monkeypatch):
        monkeypatch.setattr(onnx_runtime, "find_gpu", lambda: H100)
        for module in (onnx_runtime, diagnosing):
            monkeypatch.setattr(module, "find_installation", lambda: machine("13.0", onnxruntime="13.0"))

    @pytest.mark.parametrize("cpu_build", [False, True])
    def test_it_warns_with_the_pip_line_and_leaves_stdout_alone(self, cpu_build, trained, monkeypatch, caplog, capsys):
        if cpu_build:
            monkeypatch.setattr("onnxruntime.get_available_providers", lambda: [onnx_runtime.CPU])
        capsys.readouterr()
        assert onnx_runtime.OnnxBackend(trained.onnx).gpu is None
        (warning,) = [record.message for record in caplog.records if record.levelno == logging.WARNING]
        assert "runs on the CPU" in warning and warning.endswith(ORT_13)
        assert capsys.readouterr().out == ""

    def test_asking_for_cuda_is_an_error_with_the_pip_line(self, trained):
        with pytest.raises(UserError) as error:
            onnx_runtime.OnnxBackend(trained.onnx, "cuda")
        assert str(error.value).endswith(ORT_13)

    def test_doctor_finds_it_though_the_versions_agree(self, command):
        part = next(part for part in command("doctor", "--json").json if part["name"] == "onnxruntime")
        assert (part["problem"], part["remedy"]) == ("onnxruntime cannot start its CUDA provider", ORT_13)
        printed = command("doctor").out
        assert re.search(r"onnxruntime +\S+ +CUDA 13\.0", printed)
        assert ORT_13 in [line.strip() for line in printed.splitlines()]  # whole, to be copied
