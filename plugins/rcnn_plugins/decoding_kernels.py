"""Box decoding, which both stages use."""

import triton
import triton.language as tl

import rcnn_plugins

MAX_LOG_SCALE = tl.constexpr(rcnn_plugins.MAX_LOG_SCALE)


@triton.jit
def decode_axis(
    deltas: tl.tensor,
    references: tl.tensor,
    limit: tl.tensor,
    wanted: tl.tensor,
    SHIFT_WEIGHT: tl.constexpr,
    GROWTH_WEIGHT: tl.constexpr,
    LIMIT_SHRINKING: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The two clipped edges along one axis. The pointers are at that axis's first value."""
    low = tl.load(references, wanted, other=0)
    size = tl.load(references + 2, wanted, other=0) - low
    centre = tl.load(deltas, wanted, other=0).to(tl.float32) * (1 / SHIFT_WEIGHT) * size + (low + 0.5 * size)
    growth = tl.minimum(tl.load(deltas + 2, wanted, other=0).to(tl.float32) * (1 / GROWTH_WEIGHT), MAX_LOG_SCALE)
    if LIMIT_SHRINKING:
        growth = tl.maximum(growth, -MAX_LOG_SCALE)
    half = 0.5 * (tl.exp(growth) * size)
    limit = limit.to(tl.float32)
    return tl.minimum(tl.maximum(centre - half, 0.0), limit), tl.minimum(tl.maximum(centre + half, 0.0), limit)


@triton.jit
def store_corners(box: tl.tensor, x1: tl.tensor, y1: tl.tensor, x2: tl.tensor, y2: tl.tensor, mask: tl.tensor) -> None:
    tl.store(box, x1, mask)
    tl.store(box + 1, y1, mask)
    tl.store(box + 2, x2, mask)
    tl.store(box + 3, y2, mask)
