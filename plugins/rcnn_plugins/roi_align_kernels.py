"""Multi-level ROIAlign in one launch.

A program fills a tile of output bins by channels. Features and crops are both channel last, so every read and
write is a run of neighbouring channels. The backward pass visits the same cells with the same weights: there `crops`
holds the gradient, which is added to FP32 `features`.
"""

import triton
import triton.language as tl


@triton.jit
def by_level(level: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    return tl.where(level < 2, tl.where(level == 0, first, second), tl.where(level == 2, third, fourth))


@triton.jit
def bin_layout(
    low: tl.tensor,
    high: tl.tensor,
    scale: tl.tensor,
    index: tl.tensor,
    CROP: tl.constexpr,
    SAMPLING: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Along one axis, in cells: where bin `index` starts, its length, and its number of samples."""
    start = low * scale - (0.5 if ALIGNED else 0.0)
    length = high * scale - (0.5 if ALIGNED else 0.0) - start
    if not ALIGNED:
        length = tl.maximum(length, 1.0)
    length = tl.div_rn(length, tl.full(length.shape, CROP, tl.float32))  # `/` is approximate, and ceil would show it
    samples = tl.full(length.shape, SAMPLING, tl.int32) if SAMPLING > 0 else tl.ceil(length).to(tl.int32)
    return start + index * length, length, samples


@triton.jit
def neighbours(
    start: tl.tensor, length: tl.tensor, samples: tl.tensor, step: tl.tensor, cells: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Along one axis: the two cells round sample `step`, the weight of the second, and whether the sample counts."""
    position = start + (step + 0.5) * length / tl.maximum(samples, 1)
    counts = (step < samples) & (position >= -1.0) & (position <= cells)
    position = tl.minimum(tl.maximum(position, 0.0), cells - 1.0)
    low = position.to(tl.int32)
    return low, tl.minimum(low + 1, cells - 1), position - low, counts


@triton.jit
def visit(cell: tl.tensor, weight: tl.tensor, counts: tl.tensor, total: tl.tensor, BACKWARD: tl.constexpr) -> tl.tensor:
    if BACKWARD:
        tl.atomic_add(cell, weight * total, counts, sem="relaxed")
    else:
        total = tl.fma(tl.broadcast_to(weight, total.shape), tl.load(cell, counts, 0).to(tl.float32), total)
    return total


@triton.jit
def roi_align(
    features0: tl.tensor,
    features1: tl.tensor,
    features2: tl.tensor,
    features3: tl.tensor,
    boxes: tl.tensor,
    height0: tl.tensor,
    width0: tl.tensor,
    height1: tl.tensor,
    width1: tl.tensor,
    height2: tl.tensor,
    width2: tl.tensor,
    height3: tl.tensor,
    width3: tl.tensor,
    boxes_per_image: tl.tensor,
    crops: tl.tensor,
    SCALE0: tl.constexpr,
    SCALE1: tl.constexpr,
    SCALE2: tl.constexpr,
    SCALE3: tl.constexpr,
    AREA1: tl.constexpr,
    AREA2: tl.constexpr,
    AREA3: tl.constexpr,
    CHANNELS: tl.constexpr,
    CROP: tl.constexpr,
    SAMPLING: tl.constexpr,
    ALIGNED: tl.constexpr,
    TILE_BINS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    image = tl.program_id(2).to(tl.int64)
    bins = tl.program_id(0) * TILE_BINS + tl.arange(0, TILE_BINS)
    real = bins < boxes_per_image * (CROP * CROP)
    box = boxes + 4 * (image * boxes_per_image + bins // (CROP * CROP))
    x1 = tl.load(box, real, 0)[:, None]
    y1 = tl.load(box + 1, real, 0)[:, None]
    x2 = tl.load(box + 2, real, 0)[:, None]
    y2 = tl.load(box + 3, real, 0)[:, None]
    bins = bins[:, None]
    channels = (tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS))[None, :]
    wanted = real[:, None] & (channels < CHANNELS)

    area = (x2 - x1) * (y2 - y1)
    level = (area >= AREA1).to(tl.int32) + (area >= AREA2).to(tl.int32) + (area >= AREA3).to(tl.int32)
    height = by_level(level, height0, height1, height2, height3)
    width = by_level(level, width0, width1, width2, width3)
    scale = by_level(level, SCALE0, SCALE1, SCALE2, SCALE3)
    # Choosing among pointers hides their alignment from Triton, which would then load one channel at a time.
    features = by_level(level, features0, features1, features2, features3)
    plane = tl.multiple_of(features + image * height * width * CHANNELS, [16, 16]) + channels

    top, bin_height, rows = bin_layout(y1, y2, scale, bins // CROP % CROP, CROP, SAMPLING, ALIGNED)
    left, bin_width, columns = bin_layout(x1, x2, scale, bins % CROP, CROP, SAMPLING, ALIGNED)
    share = 1.0 / tl.maximum(rows * columns, 1)
    tile = crops + (image * boxes_per_image * (CROP * CROP) + bins) * CHANNELS + channels
    total = tl.load(tile, wanted, 0) * share if BACKWARD else tl.zeros([TILE_BINS, TILE_CHANNELS], tl.float32)
    for row in range(SAMPLING if SAMPLING > 0 else tl.max(rows)):
        above, below, down, row_counts = neighbours(top, bin_height, rows, row, height)
        for column in range(SAMPLING if SAMPLING > 0 else tl.max(columns)):
            before, after, right, column_counts = neighbours(left, bin_width, columns, column, width)
            counts = wanted & row_counts & column_counts
            upper = plane + above * width * CHANNELS
            lower = plane + below * width * CHANNELS
            total = visit(upper + before * CHANNELS, (1 - down) * (1 - right), counts, total, BACKWARD)
            total = visit(upper + after * CHANNELS, (1 - down) * right, counts, total, BACKWARD)
            total = visit(lower + before * CHANNELS, down * (1 - right), counts, total, BACKWARD)
            total = visit(lower + after * CHANNELS, down * right, counts, total, BACKWARD)
    if not BACKWARD:
        tl.store(tile, total * share, wanted)
