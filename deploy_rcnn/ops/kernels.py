"""Where the detection ops run as the Triton kernels of `rcnn_plugins`. Elsewhere they are plain PyTorch."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec

import torch

from rcnn_plugins import OLDEST_CAPABILITY

log = logging.getLogger(__name__)

_chosen: dict[str, bool] = {}  # by the type of device


def run_on(device: torch.device) -> bool:
    if device.type in _chosen:
        return _chosen[device.type]
    return device.type == "cuda" and _work_on(device)


@contextmanager
def chosen(device_type: str, wanted: bool) -> Iterator[None]:
    """For checks and benchmarks. On a CPU the kernels need TRITON_INTERPRET=1."""
    before = dict(_chosen)
    _chosen[device_type] = wanted
    try:
        yield
    finally:
        _chosen.clear()
        _chosen.update(before)


@cache
def _work_on(device: torch.device) -> bool:
    if torch.version.hip or not find_spec("triton"):
        return False
    if torch.cuda.get_device_capability(device) < divmod(OLDEST_CAPABILITY, 10):
        return False
    try:
        from rcnn_plugins import eager, nms

        boxes = torch.ones(1, 1, 1, 4, device=device)
        scores = torch.ones(1, 1, 1, device=device)
        eager.run(nms.SORT, boxes, scores, size=1, score_threshold=0.0)
    except Exception as error:  # Triton builds its launcher with the C compiler, which slim containers lack
        log.warning("Triton cannot launch kernels here, so the detection ops take PyTorch's slower way. %s", error)
        return False
    return True
