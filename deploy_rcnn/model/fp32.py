"""FP32 that keeps all its bits, whatever the program around it has allowed PyTorch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_CONVOLUTIONS = (F.conv2d, F.conv1d, F.conv_transpose2d)
_PRODUCTS = (F.linear, torch.matmul, torch.bmm, Tensor.matmul, Tensor.__matmul__, F.scaled_dot_product_attention)


def _conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """What `F.conv2d` calls, but with TF32 refused in its last argument."""
    cudnn = torch.backends.cudnn
    stride, padding, dilation = ((x, x) if isinstance(x, int) else x for x in (stride, padding, dilation))
    deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    flags = (cudnn.benchmark, deterministic, cudnn.enabled)
    return torch._convolution(input, weight, bias, stride, padding, dilation, False, (0, 0), groups, *flags, False)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A matrix product takes no such argument, and a 1x1 convolution is the same sum."""
    rows = input.reshape(-1, weight.shape[1], 1, 1)
    return _conv2d(rows, weight[:, :, None, None], bias).reshape(*input.shape[:-1], len(weight))


def _doubled(value: Any) -> Any:
    return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value


def _products_are_rounded(on_gpu: bool) -> bool:
    """As after `torch.set_float32_matmul_precision`."""
    library: Any = torch.backends.cuda if on_gpu else torch.backends.mkldnn
    return library.matmul.fp32_precision in ("tf32", "bf16")


class FullPrecision(TorchFunctionMode):
    """PyTorch's switches for TF32 hold for the whole process. A mode holds for one thread."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function not in (*_CONVOLUTIONS, *_PRODUCTS) or not args or args[0].dtype != torch.float32:
            return function(*args, **kwargs)
        if function in _PRODUCTS and not _products_are_rounded(args[0].is_cuda):
            return function(*args, **kwargs)
        if function is F.linear:
            return _linear(*args, **kwargs)
        if function is F.conv2d and not any(isinstance(x, str) for x in (*args, *kwargs.values())):  # padding="same"
            return _conv2d(*args, **kwargs)
        # The rest are few, and nothing rounds FP64.
        return function(*map(_doubled, args), **{name: _doubled(x) for name, x in kwargs.items()}).float()


@contextmanager
def without_tf32() -> Iterator[None]:
    """By default cuDNN keeps 10 bits of each FP32 input, which is too few for a reference. Autocast is ended too."""
    with ExitStack() as modes:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            modes.enter_context(torch.autocast(device, enabled=False))
        if torch.cuda.is_initialized() or _products_are_rounded(on_gpu=False):
            modes.enter_context(FullPrecision())
        yield
