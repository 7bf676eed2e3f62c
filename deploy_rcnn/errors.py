"""The errors that users are meant to read."""

import importlib
from pathlib import Path
from types import ModuleType


class UserError(Exception):
    """Bad input or a missing requirement. The message says what was found, where, and what to do next."""


class CheckFailed(Exception):
    """Something was made, and then failed its check."""


def require(module: str, purpose: str, install: str) -> ModuleType:
    """Import a package that not every install has."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{purpose} needs {module}, which does not import ({error}). Run: {install}") from error


def require_torch(purpose: str) -> None:
    for module in ("torch", "torchvision", "timm", "safetensors"):
        require(module, purpose, "pip install torch torchvision timm safetensors onnxscript")


def require_file(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"{path} is a folder, not a file." if path.is_dir() else f"{path} does not exist.")
