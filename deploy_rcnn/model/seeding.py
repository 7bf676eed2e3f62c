"""Making a model without touching the random numbers of the program around it."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_DRAWS = (Tensor.uniform_, Tensor.normal_, torch.rand, torch.randn, torch.rand_like, torch.randn_like)


class OwnGenerator(TorchFunctionMode):
    """In its block, this thread's layers get the first weights that they would after `torch.manual_seed(seed)`."""

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (function in _DRAWS or "generator" in kwargs) and kwargs.get("generator") is None:
            kwargs = kwargs | {"generator": self._generator}
        return function(*args, **kwargs)
