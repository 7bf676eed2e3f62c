"""`doctor`."""

import importlib
import platform
import sys
from dataclasses import dataclass
from importlib.metadata import version

from deploy_rcnn.runtime.cuda import find_gpu
from deploy_rcnn.validate.benchmark import hardware_name

_PACKAGES = {
    "torch": ("training, export, and running checkpoints", "pip install torch"),
    "torchvision": ("training, export, and running checkpoints", "pip install torchvision"),
    "timm": ("training, export, and running checkpoints", "pip install timm"),
    "onnxscript": ("export", "pip install onnxscript"),
    "onnxruntime": ("running ONNX files, and checking new engines", "pip install onnxruntime"),
    "polygraphy": ("building engines", "pip install polygraphy"),
    "tensorrt": ("engines with plugins (from 10.9), on any NVIDIA GPU", "pip install tensorrt"),
    "tensorrt_rtx": ("plugin-free engines for RTX GPUs, built even with no GPU", "pip install tensorrt-rtx"),
    "triton": ("compiling the plugins", "pip install triton"),
    "cuda.bindings": ("finding the GPU, and running engines", "pip install cuda-bindings"),
}


@dataclass(frozen=True)
class Part:
    name: str
    found: str | None  # its version; None if it is missing
    allows: str
    remedy: str = ""


def doctor() -> list[Part]:
    """What this machine has, and what each part is for."""
    gpu = find_gpu()
    return [
        Part("deploy-rcnn", version("deploy-rcnn"), ""),
        Part("Python", _python(), ""),
        Part(
            "NVIDIA GPU",
            str(gpu) if gpu else None,
            "running engines, and --device cuda",
            "" if gpu else "see whether nvidia-smi finds one",
        ),
        *(_package(name, allows, install) for name, (allows, install) in _PACKAGES.items()),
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


def _package(name: str, allows: str, install: str) -> Part:
    try:
        return Part(name, str(importlib.import_module(name).__version__), allows)
    except ModuleNotFoundError:
        return Part(name, None, allows, install)
    except Exception as error:  # a broken install can raise anything, and finding those is this command's job
        return Part(name, None, allows, f"reinstall it, since importing it gives: {error}")
