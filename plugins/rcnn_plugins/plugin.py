"""A plugin is one kernel launch, and the plan that says how to launch it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

Dim = Any
"""An int, or one of TensorRT's shape expressions. Those take + - * // only, and only as the left operand."""


class Spec(NamedTuple):
    shape: Sequence[Dim]
    dtype: str  # as Triton names it: fp32, fp16, bf16, i32


@dataclass(frozen=True)
class Launch:
    """The kernel takes the input pointers, then `scalars` as int32, then the output pointers, then `constants`."""

    outputs: list[Spec]
    grid: tuple[Dim, Dim, Dim]
    constants: dict[str, Any]
    scalars: Sequence[Dim] = ()
    warps: int = 4


@dataclass(frozen=True)
class Plugin:
    name: str
    kernel: Any
    plan: Callable[..., Launch]  # from a `Spec` for each input, and keyword settings
    inputs: int
    outputs: int
    channel_last: int = 0  # this many leading inputs are [B, F, H, W] in shape, and [B, H, W, F] in memory


class Run(Protocol):
    """Applies a plugin to tensors: by launching it, or by adding its node to a graph."""

    def __call__(self, plugin: Plugin, *inputs: Any, **settings: Any) -> Sequence[Any]: ...


COMPILE_OPTIONS = {"enable_fp_fusion": False}
"""A fused multiply-add rounds once where other backends round twice, which can flip a comparison with a threshold."""


def ceil_div(size: Dim, step: int) -> Dim:
    return (size + (step - 1)) // step


def power_of_two(size: int) -> int:
    """The least one that reaches `size`."""
    return 1 << (size - 1).bit_length()
