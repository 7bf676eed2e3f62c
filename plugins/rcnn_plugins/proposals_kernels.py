"""Proposal selection, with no full sort.

Each narrowing pass cuts a level into chunks and keeps each chunk's best TOP_K, in their old order. The few that
are left are ranked by counting, and only the winners are decoded. A level's survivors lie at the front of its own
range of a [B, A] buffer. The grid is (chunk or block, level, image) throughout.
"""

import triton
import triton.language as tl

from rcnn_plugins.decoding_kernels import decode_axis, store_corners
from rcnn_plugins.ranking_kernels import LOWEST_KEY, rank_among, sort_keys


@triton.jit
def level_range(level_starts: tl.tensor, anchor_count: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's level: its offset in a [B, A] tensor, and its length."""
    start = tl.load(level_starts + tl.program_id(1))
    return tl.program_id(2).to(tl.int64) * anchor_count + start, tl.load(level_starts + tl.program_id(1) + 1) - start


@triton.jit
def survivors_of(length: tl.tensor, TOP_K: tl.constexpr, CHUNK: tl.constexpr, PASSES: tl.constexpr) -> tl.tensor:
    """How many of a level's `length` anchors are left after that many passes."""
    for _ in tl.static_range(PASSES):
        length = length // CHUNK * TOP_K + tl.minimum(length % CHUNK, TOP_K)
    return length


@triton.jit
def keep_best(
    keys: tl.tensor,
    indices: tl.tensor,
    inside: tl.tensor,
    kept_keys: tl.tensor,
    kept_indices: tl.tensor,
    TOP_K: tl.constexpr,
) -> None:
    """Store a chunk's best TOP_K. The cut is found bit by bit, in registers, until exactly that many reach it."""
    keys = tl.where(inside, keys, LOWEST_KEY)
    cut = LOWEST_KEY
    reaching = tl.sum(inside.to(tl.int32))
    above = 0  # the keys that are known to be above the final cut
    bit = tl.full([], 2**31, tl.uint32)
    while (bit != 0) & (reaching > TOP_K):
        trial = cut ^ bit.to(tl.int32, bitcast=True)
        count = tl.sum((keys >= trial).to(tl.int32))
        cut = tl.where(count >= TOP_K, trial, cut)
        reaching = tl.where(count >= TOP_K, count, reaching)
        above = tl.where(count >= TOP_K, above, count)
        bit >>= 1
    keep = inside & (keys >= cut)
    if reaching > TOP_K:  # the earliest of the keys that tie at the cut fill what room is left
        tied = keep & (keys == cut)
        keep &= ~tied | (tl.cumsum(tied.to(tl.int32), 0) <= TOP_K - above)
    slots = tl.program_id(0) * TOP_K + tl.cumsum(keep.to(tl.int32), 0) - 1
    tl.store(kept_keys + slots, keys, keep)
    tl.store(kept_indices + slots, indices, keep)


@triton.jit(do_not_specialize=["anchor_count"])
def narrow_logits(
    objectness: tl.tensor,
    level_starts: tl.tensor,
    anchor_count: tl.tensor,
    kept_keys: tl.tensor,
    kept_indices: tl.tensor,
    TOP_K: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    offset, length = level_range(level_starts, anchor_count)
    if tl.program_id(0) * CHUNK < length:
        positions = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
        keys = sort_keys(tl.load(objectness + offset + positions, positions < length, other=0))
        keep_best(keys, positions, positions < length, kept_keys + offset, kept_indices + offset, TOP_K)


@triton.jit(do_not_specialize=["anchor_count"])
def narrow_keys(
    keys: tl.tensor,
    indices: tl.tensor,
    level_starts: tl.tensor,
    anchor_count: tl.tensor,
    kept_keys: tl.tensor,
    kept_indices: tl.tensor,
    TOP_K: tl.constexpr,
    CHUNK: tl.constexpr,
    PASSES: tl.constexpr,
) -> None:
    """It follows PASSES earlier ones."""
    offset, length = level_range(level_starts, anchor_count)
    length = survivors_of(length, TOP_K, CHUNK, PASSES)
    if tl.program_id(0) * CHUNK < length:
        positions = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
        inside = positions < length
        own_keys = tl.load(keys + offset + positions, inside, other=0)
        own_indices = tl.load(indices + offset + positions, inside, other=0)
        keep_best(own_keys, own_indices, inside, kept_keys + offset, kept_indices + offset, TOP_K)


@triton.jit(do_not_specialize=["anchor_count"])
def rank_and_decode(
    keys: tl.tensor,
    indices: tl.tensor,
    objectness: tl.tensor,
    deltas: tl.tensor,
    anchors: tl.tensor,
    level_starts: tl.tensor,
    image_sizes: tl.tensor,
    anchor_count: tl.tensor,
    boxes: tl.tensor,
    scores: tl.tensor,
    TOP_K: tl.constexpr,
    CHUNK: tl.constexpr,
    PASSES: tl.constexpr,
    MIN_SIZE: tl.constexpr,
    EMPTY: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    level, image = tl.program_id(1), tl.program_id(2).to(tl.int64)
    offset, length = level_range(level_starts, anchor_count)
    length = survivors_of(length, TOP_K, CHUNK, PASSES)
    if tl.program_id(0) * ROWS < tl.maximum(length, TOP_K):
        positions = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        real = positions < length
        own = tl.load(keys + offset + positions, real, other=0)
        # Positions past a short level's end keep their place, and write the zero boxes that fill it up.
        ranks = tl.where(real, rank_among(keys + offset, length, own, positions, ROWS, COLUMNS), positions)
        wanted = real & (ranks < TOP_K)
        index = offset + tl.load(indices + offset + positions, wanted, other=0)
        own_deltas = deltas + 4 * index
        own_anchors = anchors + 4 * (index - image * anchor_count)
        height = tl.load(image_sizes + 2 * image)
        width = tl.load(image_sizes + 2 * image + 1)
        x1, x2 = decode_axis(own_deltas, own_anchors, width, wanted, 1.0, 1.0, False)
        y1, y2 = decode_axis(own_deltas + 1, own_anchors + 1, height, wanted, 1.0, 1.0, False)
        logits = tl.load(objectness + index, wanted, other=0).to(tl.float32)
        usable = wanted & (x2 - x1 >= MIN_SIZE) & (y2 - y1 >= MIN_SIZE)

        slots = (image * tl.num_programs(1) + level) * TOP_K + ranks
        tl.store(scores + slots, tl.where(usable, logits, EMPTY), ranks < TOP_K)
        store_corners(boxes + 4 * slots, x1, y1, x2, y2, ranks < TOP_K)
