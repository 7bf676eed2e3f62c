from contextlib import contextmanager
from unittest.mock import patch

from torch._library.custom_ops import _maybe_get_opdef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from rcnn_plugins import eager

WAITING = {"_local_scalar_dense", "nonzero", "lift_fresh", "masked_select", "is_nonzero", "equal"}


class _Watch(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        assert operation._opname not in WAITING, f"{operation} waits for the host"
        if operation.namespace != "deploy_rcnn":
            return operation(*arguments, **keywords or {})
        with _Watch():
            return _maybe_get_opdef(operation)._init_fn(*arguments)


@contextmanager
def no_waits():
    """Fails on any operation that, on a GPU, would read a value back or copy a new tensor over from the host."""
    launch = _disable_current_modes_for(eager.launch)
    with patch.object(eager, "launch", launch), _Watch():
        yield


def _disable_current_modes_for(function):
    def unwatched(*arguments):
        with _disable_current_modes():  # Triton's interpreter copies tensors about
            function(*arguments)

    return unwatched
