"""`doctor`."""

import importlib
import platform
import subprocess
import sys
from dataclasses import dataclass, replace
from importlib.metadata import version

from deploy_rcnn.errors import UserError
from deploy_rcnn.runtime import cuda
from deploy_rcnn.runtime.cuda import find_gpu
from deploy_rcnn.runtime.installation import ONNX_RUNTIME, Installation, find_installation
from deploy_rcnn.validate.benchmark import hardware_name

_PACKAGES = {
    "torch": "training, export, and running checkpoints",
    "torchvision": "training, export, and running checkpoints",
    "timm": "training, export, and running checkpoints",
    "onnxscript": "export",
    "onnxruntime": "running ONNX files, and checking new engines",
    "polygraphy": "building engines",
    "tensorrt": "engines with plugins (from 10.9), on any NVIDIA GPU",
    "tensorrt_rtx": "plugin-free engines for RTX GPUs, built even with no GPU",
    "triton": "compiling the plugins",
    "cuda.bindings": "finding the GPU, and running engines",
}


@dataclass(frozen=True)
class Part:
    name: str
    found: str | None  # its version; None if it is missing
    allows: str
    remedy: str = ""  # for a missing part, or for its `problem`
    cuda: str | None = None  # the CUDA that a library was built for, or the newest that the driver supports
    problem: str = ""  # why a part that is here cannot use the GPU


def doctor() -> list[Part]:
    """What this machine has, what each part is for, and what keeps one from the GPU."""
    installation = find_installation()
    return [
        Part("deploy-rcnn", version("deploy-rcnn"), ""),
        Part("Python", _python(), ""),
        _gpu(installation),
        _driver(installation),
        *(_package(name, allows, installation) for name, allows in _PACKAGES.items()),
    ]


def machine() -> dict[str, str]:
    """The hardware, and the versions of the packages that this process has used."""
    gpu = find_gpu()
    used = [name for name in _PACKAGES if sys.modules.get(name)]
    return {
        "hardware": hardware_name(str(gpu) if gpu else None),
        "Python": _python(),
        "deploy-rcnn": version("deploy-rcnn"),
        **{name: str(sys.modules[name].__version__) for name in used},
    }


def _python() -> str:
    return f"{platform.python_version()} on {platform.system()} {platform.machine()}"


def _gpu(installation: Installation) -> Part:
    name, allows = "NVIDIA GPU", "running engines, and --device cuda"
    if installation.gpu:
        return Part(name, str(installation.gpu), allows)
    remedy = "see whether nvidia-smi finds one"
    if installation.driver_cuda:
        try:
            cuda.call("cuInit", 0)
        except UserError as error:
            remedy += f". {error}"
    return Part(name, None, allows, remedy)


def _driver(installation: Installation) -> Part:
    name, allows = "NVIDIA driver", "using a GPU"
    if not installation.driver_cuda:
        return Part(name, None, allows, "install NVIDIA's driver, if this machine has a GPU")
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]  # CUDA has no call for it
    try:
        release = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout.split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        release = "unknown version"
    return Part(name, release, allows, cuda=installation.driver_cuda)


def _package(name: str, allows: str, installation: Installation) -> Part:
    try:
        part = Part(name, str(importlib.import_module(name).__version__), allows)
    except ModuleNotFoundError:
        return Part(name, None, allows, installation.install_command(name))
    except Exception as error:  # a broken install can raise anything, and finding those is this command's job
        part = Part(name, None, allows, f"reinstall it, since importing it gives: {error}")
    part = replace(part, cuda=" and ".join(installation.builds.get(name, ())) or None)
    mismatch = installation.mismatch(name)
    if name == ONNX_RUNTIME and part.found and installation.gpu and not mismatch:
        from deploy_rcnn.runtime.onnx_runtime import starts_on_gpu

        mismatch = None if starts_on_gpu() else installation.why_onnx_runtime_has_no_gpu()
    return replace(part, problem=mismatch.cause, remedy=mismatch.remedy) if mismatch else part
