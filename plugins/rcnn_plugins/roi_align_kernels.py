"""Multi-level ROIAlign.

A program takes one box and a block of channels, and sweeps down the box. Bilinear sampling is separable: a row of
cells is first reduced to one value for each column of bins, and two such lines are held in registers for as long as
the samples fall between them. So a cell is read at most once for each column of bins that touches it. Bins share more
cells along a box's shorter side, so a tall box is taken transposed.

Features and crops are both channel last, so every read and write is a run of neighbouring channels. The backward pass
visits the same cells with the same weights: there `crops` holds the gradient, which is added to FP32 `features`.
"""

import triton
import triton.language as tl

from rcnn_plugins.ranking_kernels import count_ahead, packed

BAND_CELLS = tl.constexpr(16)  # boxes whose centres share a band of this many rows are taken from left to right


@triton.jit
def by_level(level: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    return tl.where(level < 2, tl.where(level == 0, first, second), tl.where(level == 2, third, fourth))


@triton.jit
def swapped(condition: tl.tensor, first: tl.tensor, second: tl.tensor) -> tuple[tl.tensor, ...]:
    return tl.where(condition, second, first), tl.where(condition, first, second)


@triton.jit
def load_box(
    boxes: tl.tensor, rows: tl.tensor, AREA1: tl.constexpr, AREA2: tl.constexpr, AREA3: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Its corners, and its pyramid level."""
    box = boxes + 4 * rows
    x1, y1, x2, y2 = tl.load(box), tl.load(box + 1), tl.load(box + 2), tl.load(box + 3)
    area = (x2 - x1) * (y2 - y1)
    return x1, y1, x2, y2, (area >= AREA1).to(tl.int32) + (area >= AREA2).to(tl.int32) + (area >= AREA3).to(tl.int32)


@triton.jit
def location_keys(boxes: tl.tensor, rows: tl.tensor, AREAS: tl.constexpr, SCALES: tl.constexpr) -> tl.tensor:
    """Level, band and column of each box's centre, in one integer."""
    x1, y1, x2, y2, level = load_box(boxes, rows, AREAS[0], AREAS[1], AREAS[2])
    half_scale = 0.5 * by_level(level, SCALES[0], SCALES[1], SCALES[2], SCALES[3])
    band = ((y1 + y2) * half_scale * (1 / BAND_CELLS)).to(tl.int32) & 0xFFF
    return (level << 28) | (band << 16) | (((x1 + x2) * half_scale).to(tl.int32) & 0xFFFF)


@triton.jit(do_not_specialize=["boxes_per_image"])
def order_boxes(
    boxes: tl.tensor,
    boxes_per_image: tl.tensor,
    order: tl.tensor,
    AREAS: tl.constexpr,
    SCALES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """An order in which neighbours follow each other, so that the cells they share are still in a small L2 cache."""
    first = tl.program_id(2).to(tl.int64) * boxes_per_image
    boxes += 4 * first
    last = boxes_per_image - 1
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    own = packed(location_keys(boxes, tl.minimum(rows, last), AREAS, SCALES), rows)
    ahead = tl.zeros([ROWS, COLUMNS], tl.int32)
    for start in range(0, boxes_per_image, COLUMNS):
        columns = (start + tl.arange(0, COLUMNS))[None, :]
        keys = location_keys(boxes, tl.minimum(columns, last), AREAS, SCALES)
        ahead += count_ahead(keys, columns, boxes_per_image, own)
    tl.store(order + first + tl.sum(ahead, 1), rows, rows <= last)


@triton.jit
def bin_layout(
    low: tl.tensor, high: tl.tensor, scale: tl.tensor, CROP: tl.constexpr, SAMPLING: tl.constexpr, ALIGNED: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Along one axis, in cells: where the box starts, a bin's length, its number of samples, and their spacing."""
    start = low * scale - (0.5 if ALIGNED else 0.0)
    length = high * scale - (0.5 if ALIGNED else 0.0) - start
    if not ALIGNED:
        length = tl.maximum(length, 1.0)
    length = tl.div_rn(length, tl.full([], CROP, tl.float32))  # `/` is approximate, and ceil would show it
    samples = tl.full([], SAMPLING, tl.int32) if SAMPLING > 0 else tl.ceil(length).to(tl.int32)
    return start, length, samples, tl.div_rn(length, tl.maximum(samples, 1).to(tl.float32))


@triton.jit
def sample_position(
    start: tl.tensor, spacing: tl.tensor, samples: tl.tensor, step: tl.tensor, cells: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Along one axis: where a bin's sample number `step` lies, moved into the map; and 1.0 if it counts, else 0.0."""
    position = start + (step + 0.5) * spacing
    counts = (step < samples) & (position >= -1.0) & (position <= cells)
    return tl.minimum(tl.maximum(position, 0.0), cells - 1.0), counts.to(tl.float32)


@triton.jit
def visit(cell: tl.tensor, weight: tl.tensor, wanted: tl.tensor, line: tl.tensor, BACKWARD: tl.constexpr) -> tl.tensor:
    """A cell of no weight is left alone, and that includes every cell past the map's edge."""
    wanted = wanted & (weight != 0)
    if BACKWARD:
        tl.atomic_add(cell, weight * line, wanted, sem="relaxed")
    else:
        line = tl.fma(tl.broadcast_to(weight, line.shape), tl.load(cell, wanted, 0).to(tl.float32), line)
    return line


@triton.jit
def visit_row(
    row: tl.tensor,
    across: tl.tuple,
    wanted: tl.tensor,
    line: tl.tensor,
    SAMPLING: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> tl.tensor:
    """Add to `line` [bins, channels] each bin's weighted cells of one row; or, backward, add `line` to those cells.

    A window of two cells follows the samples and collects their weights. A cell is visited when the window leaves it.
    """
    starts, spacing, samples, width, cell_step = across
    position, counts = sample_position(starts, spacing, samples, 0, width)
    cell = position.to(tl.int32)
    right = counts * (position - cell)
    left = counts - right
    GROUP: tl.constexpr = SAMPLING - 1 if SAMPLING > 0 else 3  # the samples whose loads are under way together
    for first in range(1, SAMPLING if SAMPLING > 0 else samples, GROUP if GROUP > 0 else 1):
        for offset in tl.static_range(GROUP):
            position, counts = sample_position(starts, spacing, samples, first + offset, width)
            moved = tl.where(first + offset < samples, position.to(tl.int32) - cell, 0)
            if SAMPLING == 0:
                moved = tl.minimum(moved, 1)  # adaptive samples are at most a cell apart, but for rounding
            line = visit(row + cell * cell_step, tl.where(moved == 0, 0.0, left), wanted, line, BACKWARD)
            if SAMPLING > 0:
                passed = tl.where((moved == 0) | (moved == 1), 0.0, right)
                line = visit(row + (cell + 1) * cell_step, passed, wanted, line, BACKWARD)
            cell += moved
            share = counts * (position - cell)
            left = tl.where(moved == 0, left, tl.where(moved == 1, right, 0.0)) + (counts - share)
            right = tl.where(moved == 0, right, 0.0) + share
    line = visit(row + cell * cell_step, left, wanted, line, BACKWARD)
    return visit(row + (cell + 1) * cell_step, right, wanted, line, BACKWARD)


@triton.jit(do_not_specialize=[f"{side}{level}" for level in range(4) for side in ("height", "width")])
def roi_align(
    features0: tl.tensor,
    features1: tl.tensor,
    features2: tl.tensor,
    features3: tl.tensor,
    boxes: tl.tensor,
    order: tl.tensor,
    height0: tl.tensor,
    width0: tl.tensor,
    height1: tl.tensor,
    width1: tl.tensor,
    height2: tl.tensor,
    width2: tl.tensor,
    height3: tl.tensor,
    width3: tl.tensor,
    crops: tl.tensor,
    AREAS: tl.constexpr,
    SCALES: tl.constexpr,
    CHANNELS: tl.constexpr,
    CROP: tl.constexpr,
    SAMPLING: tl.constexpr,
    ALIGNED: tl.constexpr,
    ORDERED: tl.constexpr,
    TILE_BINS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """The grid is (box, block of channels, image)."""
    image = tl.program_id(2).to(tl.int64)
    first = image * tl.num_programs(0)
    box = first + (tl.load(order + first + tl.program_id(0)) if ORDERED else tl.program_id(0))
    x1, y1, x2, y2, level = load_box(boxes, box, AREAS[0], AREAS[1], AREAS[2])
    bins = tl.arange(0, TILE_BINS)[:, None]
    channels = (tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS))[None, :]
    wanted = (bins < CROP) & (channels < CHANNELS)

    height = by_level(level, height0, height1, height2, height3)
    width = by_level(level, width0, width1, width2, width3)
    scale = by_level(level, SCALES[0], SCALES[1], SCALES[2], SCALES[3])
    # Choosing among pointers hides their alignment from Triton, which would then load one channel at a time.
    features = by_level(level, features0, features1, features2, features3)
    plane = tl.multiple_of(features + image * height * width * CHANNELS, 16) + channels

    tall = y2 - y1 > x2 - x1
    row_step, cell_step = swapped(tall, width, 1)
    row_step, cell_step = row_step.to(tl.int64) * CHANNELS, cell_step.to(tl.int64) * CHANNELS
    bin_row_step, bin_step = swapped(tall, CROP, 1)
    tile = crops + (box * (CROP * CROP) + bins * bin_step) * CHANNELS + channels
    x1, y1 = swapped(tall, x1, y1)
    x2, y2 = swapped(tall, x2, y2)
    width, height = swapped(tall, width, height)

    top, bin_height, rows, row_spacing = bin_layout(y1, y2, scale, CROP, SAMPLING, ALIGNED)
    left, bin_width, columns, column_spacing = bin_layout(x1, x2, scale, CROP, SAMPLING, ALIGNED)
    across = (left + bins * bin_width, column_spacing, columns, width, cell_step)
    share = 1.0 / tl.maximum(rows * columns, 1)
    zeros = tl.zeros([TILE_BINS, TILE_CHANNELS], tl.float32)
    upper, lower = zeros, zeros  # the lines of row `held` and of the next
    held = -2
    for bin_row in range(CROP):
        total = tl.load(tile, wanted, 0) * share if BACKWARD else zeros
        for step in range(SAMPLING if SAMPLING > 0 else rows):
            position, counts = sample_position(top + bin_row * bin_height, row_spacing, rows, step, height)
            above = position.to(tl.int32)
            below = tl.minimum(above + 1, height - 1)
            down = counts * (position - above)
            if BACKWARD:
                visit_row(plane + above * row_step, across, wanted, total * (counts - down), SAMPLING, True)
                visit_row(plane + below * row_step, across, wanted, total * down, SAMPLING, True)
            else:
                if above == held + 1:
                    upper = lower
                    lower = visit_row(plane + below * row_step, across, wanted, zeros, SAMPLING, False)
                elif above != held:
                    upper = visit_row(plane + above * row_step, across, wanted, zeros, SAMPLING, False)
                    lower = visit_row(plane + below * row_step, across, wanted, zeros, SAMPLING, False)
                held = above
                total = tl.fma(tl.broadcast_to(counts - down, total.shape), upper, total)
                total = tl.fma(tl.broadcast_to(down, total.shape), lower, total)
        if not BACKWARD:
            tl.store(tile, total * share, wanted)
        tile += bin_row_step * CHANNELS
