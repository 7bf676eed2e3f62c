"""Reading pickles without running them.

A pickle names the functions that rebuild its objects. Only the few that make dictionaries and tensors are real here.
Every other name gets an inert stand-in that keeps what it is given, so logs and optimiser state load, and do nothing.
"""

import pickle
import tarfile
import zipfile
from collections import OrderedDict
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import safetensors.torch
import torch

from deploy_rcnn.errors import UserError

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # opens what PyTorch saved before 1.6


class Inert(dict):
    """Stands for any object. It is a dictionary, since many of them are."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __new__(cls, *arguments: Any, **_: Any) -> "Inert":
        made = super().__new__(cls)
        made.arguments = arguments
        made.state = None
        return made

    def __init__(self, *_: Any, **__: Any) -> None:
        self.arguments: tuple
        self.state: Any

    def __call__(self, *arguments: Any) -> "Inert":
        return Inert(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __getattr__(self, name: str) -> Any:
        """The attributes that the object had; for a torch module, its submodules too."""
        state = self.state if isinstance(self.state, dict) else {}
        for held in (state, state.get("_modules", {})):
            if name in held:
                return held[name]
        raise AttributeError(name)

    def extend(self, _items: Any) -> None:
        """For the objects that are lists."""

    append = extend


_REAL = {
    ("collections", "OrderedDict"): OrderedDict,
    ("_codecs", "encode"): lambda text, _encoding: text.encode("latin-1"),  # how protocol 2 stores bytes
    ("torch._utils", "_rebuild_tensor_v2"): lambda storage, offset, size, stride, *_: torch._utils._rebuild_tensor(
        storage, offset, size, stride
    ),
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
    ("torch._utils", "_rebuild_parameter_with_state"): lambda tensor, *_: tensor,
}


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _REAL:
            return lambda *arguments: _REAL[module, name](*arguments)  # type: ignore[operator]
        return type(name, (Inert,), {"pickled_from": module})


def as_tensor(value: Any) -> torch.Tensor | None:
    """A tensor as it is, or one from the parts of a pickled NumPy array."""
    if type(value).__name__ == "_reconstruct":
        _, shape, dtype, fortran, content = value.state
    elif type(value).__name__ == "_frombuffer":
        content, dtype, shape, order = value.arguments
        fortran = order == "F"
    else:
        return value if isinstance(value, torch.Tensor) else None
    content = content.encode("latin-1") if isinstance(content, str) else content
    array = np.frombuffer(content, dtype.state[1] + dtype.arguments[0]).reshape(shape, order="F" if fortran else "C")
    return torch.tensor(array.astype(np.float64 if array.itemsize > 4 else np.float32))


def load_file(path: Path) -> Any:
    """The content of a PyTorch file, a plain pickle, or a safetensors file."""
    module: Any = ModuleType("inert_pickle")
    module.Unpickler = Unpickler
    module.load = lambda file, **options: Unpickler(file, **options).load()
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with path.open("rb") as file:
            start = file.read(32)
            file.seek(0)
            if not start.startswith(b"PK\3\4") and _LEGACY_MAGIC not in start:
                return module.load(file, encoding="latin-1")
            # torch.load would hand either of these to a loader of its own.
            if start.startswith(b"PK") and any(n.endswith("constants.pkl") for n in zipfile.ZipFile(path).namelist()):
                raise UserError(f"{path} is TorchScript, which is code. Save the model's state_dict() instead.")
            if not start.startswith(b"PK") and tarfile.is_tarfile(path):
                raise pickle.UnpicklingError("it is a tar archive")
            return torch.load(file, "cpu", module, weights_only=False)
    except UserError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(f"{path} is not a whole checkpoint ({type(error).__name__}: {error}).") from error
