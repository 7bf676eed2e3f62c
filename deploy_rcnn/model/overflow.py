"""Noticing an FP16 overflow that a later layer would hide.

The convolution after an infinite value gives NaN, and cuDNN's fused ReLU is specified to turn that into 0. The model
would go on with a hole in its features, so what such a convolution reads has to be looked at.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

GROUP_BYTES = 2**25  # tensors are read several to a launch, soon enough to be in a large L2 cache and to be freed


class OverflowWatch:
    def __init__(self) -> None:
        self._waiting: list[Tensor] = []
        self._peaks: list[Tensor] = []

    def add(self, tensor: Tensor) -> None:
        self._waiting.append(tensor)
        if sum(each.nbytes for each in self._waiting) >= GROUP_BYTES:
            self._read_waiting()

    def _read_waiting(self) -> None:
        if self._waiting:
            self._peaks += torch._foreach_norm(self._waiting, math.inf)
            self._waiting = []

    def peak(self) -> Tensor:
        """The largest magnitude in all that was added: not finite if any value was not."""
        self._read_waiting()
        return torch.stack(self._peaks).amax().float()


_current: ContextVar[OverflowWatch | None] = ContextVar("overflow_watch", default=None)


@contextmanager
def watching() -> Iterator[OverflowWatch]:
    token = _current.set(watch := OverflowWatch())
    try:
        yield watch
    finally:
        _current.reset(token)


def note(tensor: Tensor) -> None:
    """Only FP16 is watched: bfloat16 has the range of FP32."""
    if tensor.dtype == torch.float16 and (watch := _current.get()):
        watch.add(tensor)
