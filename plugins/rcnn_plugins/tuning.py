"""The launch settings of every kernel, for PyTorch and for the TensorRT plugins alike. None changes a result.

The first value of each is the one in use. `make gpu-check` times the others, and lists those that win.
"""

from collections.abc import Iterator
from contextlib import contextmanager

CANDIDATES: dict[str, dict[str, tuple[int, ...]]] = {
    "proposals": {
        "narrow_passes": (3, 2),
        "narrow_chunk": (8192, 4096),
        "narrow_warps": (16, 8),
        "rank_rows": (32, 8, 16),
        "rank_columns": (128, 256),
    },
    "nms": {
        "sort_rows": (32, 16, 64),
        "sort_columns": (128, 256),
        "overlap_rows": (128, 64),
        "overlap_lanes": (8, 4, 32),
        "resolve_tile": (8192, 4096),  # words x rows that one program holds
        "resolve_warps": (8, 4, 16),
        "merge_rows": (32, 16),
    },
    "roi_align": {
        "crop_ordered": (1, 0),  # whether neighbouring boxes are taken together, for a small cache
        "order_rows": (8, 4),
        "crop_tile": (1024, 2048, 512),  # a row of bins x channels
    },
    "candidates": {
        "decode_rows": (4, 2),
    },
}

SETTINGS = {name: values[0] for op in CANDIDATES.values() for name, values in op.items()}


@contextmanager
def trying(**settings: int) -> Iterator[None]:
    before = dict(SETTINGS)
    SETTINGS.update(settings)
    try:
        yield
    finally:
        SETTINGS.update(before)
