"""Batched NMS in four passes: sort, overlap bits, resolve, merge.

The grid is (block, group, image) throughout. All work follows each group's own count of candidates, so a class with
none costs one load a program. Scratch past those counts is neither written nor read.
"""

import triton
import triton.language as tl

from rcnn_plugins.ranking_kernels import rank_among


@triton.jit
def own_group() -> tl.tensor:
    """This program's index into a [B, G] tensor. It has 64 bits, since 1203 classes make a large table of overlaps."""
    return tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)


@triton.jit
def copy_boxes(
    source: tl.tensor, source_rows: tl.tensor, target: tl.tensor, target_rows: tl.tensor, wanted: tl.tensor
) -> None:
    corner = tl.arange(0, 4)[None, :]
    values = tl.load(source + 4 * source_rows[:, None] + corner, wanted[:, None], other=0)
    tl.store(target + 4 * target_rows[:, None] + corner, values.to(tl.float32), wanted[:, None])


@triton.jit
def sort_candidates(
    boxes: tl.tensor,
    scores: tl.tensor,
    sorted_boxes: tl.tensor,
    sorted_scores: tl.tensor,
    counts: tl.tensor,
    N: tl.constexpr,
    SCORE_THRESHOLD: tl.constexpr,
    PADDED_N: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first = own_group() * N
    if tl.program_id(0) == 0:
        everyone = tl.arange(0, PADDED_N)
        passing = tl.load(scores + first + everyone, everyone < N, other=0).to(tl.float32) > SCORE_THRESHOLD
        tl.store(counts + own_group(), tl.sum((passing & (everyone < N)).to(tl.int32)))
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    own = tl.load(scores + first + rows, rows < N, other=0)
    candidate = (rows < N) & (own.to(tl.float32) > SCORE_THRESHOLD)
    if tl.sum(candidate.to(tl.int32)) > 0:
        ranks = rank_among(scores + first, N, own, rows, ROWS, COLUMNS)
        tl.store(sorted_scores + first + ranks, own.to(tl.float32), candidate)
        copy_boxes(boxes + 4 * first, rows, sorted_boxes + 4 * first, ranks, candidate)


@triton.jit
def load_corners(boxes: tl.tensor, rows: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, ...]:
    box = boxes + 4 * rows
    real = rows < count
    return tl.load(box, real, 0), tl.load(box + 1, real, 0), tl.load(box + 2, real, 0), tl.load(box + 3, real, 0)


@triton.jit
def overlap_bits(
    sorted_boxes: tl.tensor,
    counts: tl.tensor,
    overlaps: tl.tensor,
    N: tl.constexpr,
    WORDS: tl.constexpr,
    IOU_THRESHOLD: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Bit j of row i says that the better box j overlaps box i. LANES programs share the words of a block of rows."""
    count = tl.load(counts + own_group())
    top = tl.program_id(0) // LANES * ROWS
    if top < count:
        boxes = sorted_boxes + own_group() * N * 4
        rows = top + tl.arange(0, ROWS)
        bit = tl.arange(0, 32)[:, None]
        x1, y1, x2, y2 = load_corners(boxes, rows[None, :], count)
        area = (x2 - x1) * (y2 - y1)
        for word in range(tl.program_id(0) % LANES, (tl.minimum(top + ROWS, count) + 31) // 32, LANES):
            columns = 32 * word + bit
            u1, v1, u2, v2 = load_corners(boxes, columns, count)
            width = tl.maximum(tl.minimum(x2, u2) - tl.maximum(x1, u1), 0.0)
            height = tl.maximum(tl.minimum(y2, v2) - tl.maximum(y1, v1), 0.0)
            shared = width * height
            union = tl.where(shared > 0, area + (u2 - u1) * (v2 - v1) - shared, 1.0)
            hits = (tl.div_rn(shared, union) > IOU_THRESHOLD) & (columns < rows[None, :])  # `/` is approximate
            bits = tl.sum(hits.to(tl.int32) << bit, 0)
            tl.store(overlaps + (own_group() * WORDS + word) * N + rows, bits, rows < count)


@triton.jit
def resolve_overlaps(
    overlaps: tl.tensor,
    sorted_scores: tl.tensor,
    counts: tl.tensor,
    survivors: tl.tensor,
    survivor_scores: tl.tensor,
    survivor_counts: tl.tensor,
    N: tl.constexpr,
    WORDS: tl.constexpr,
    KEPT: tl.constexpr,
    PADDED_WORDS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """List a group's first KEPT survivors.

    Greedy NMS is the one fixed point of "a box stays if no better box that stays overlaps it". A block of rows
    reaches it in a few rounds, each over the whole block, so nothing walks the boxes one by one.
    """
    group = own_group()
    count = tl.load(counts + group)
    words = tl.arange(0, PADDED_WORDS)[:, None]
    settled = tl.zeros([PADDED_WORDS], tl.int32)  # a bit for each survivor of the earlier blocks
    total = count * 0
    top = count * 0
    while (top < count) & (total < KEPT):
        rows = top + tl.arange(0, ROWS)
        real = rows < count
        written = real[None, :] & (32 * words <= rows[None, :])
        rivals = tl.load(overlaps + (group * WORDS + words) * N + rows[None, :], written, other=0)
        own_bits = tl.where(words == rows[None, :] // 32, 1 << (rows[None, :] % 32), 0)
        stays = real
        staying = settled
        changes = count
        while changes > 0:
            staying = settled | tl.sum(tl.where(stays[None, :], own_bits, 0), 1)
            clear = real & (tl.sum(((rivals & staying[:, None]) != 0).to(tl.int32), 0) == 0)
            changes = tl.sum((clear != stays).to(tl.int32))
            stays = clear
        slots = total + tl.cumsum(stays.to(tl.int32), 0) - 1
        listed = stays & (slots < KEPT)
        tl.store(survivors + group * KEPT + slots, rows, listed)
        tl.store(survivor_scores + group * KEPT + slots, tl.load(sorted_scores + group * N + rows, listed, 0), listed)
        settled = staying
        total += tl.sum(stays.to(tl.int32))
        top += ROWS
    tl.store(survivor_counts + group, tl.minimum(total, KEPT))


@triton.jit
def finish_image(
    group_counts: tl.tensor,
    count: tl.tensor,
    boxes: tl.tensor,
    scores: tl.tensor,
    groups: tl.tensor,
    K: tl.constexpr,
    PADDED_G: tl.constexpr,
) -> None:
    """Store an image's count, and zero the rows past it."""
    each = tl.arange(0, PADDED_G)
    total = tl.minimum(tl.sum(tl.load(group_counts + each, each < tl.num_programs(1), other=0)), K)
    tl.store(count, total)
    for start in range(total, K, 128):
        rows = start + tl.arange(0, 128)
        tl.store(scores + rows, 0.0, rows < K)
        tl.store(groups + rows, 0, rows < K)
        tl.store(boxes + 4 * rows[:, None] + tl.arange(0, 4)[None, :], 0.0, rows[:, None] < K)


@triton.jit
def merge_groups(
    sorted_boxes: tl.tensor,
    survivors: tl.tensor,
    survivor_scores: tl.tensor,
    survivor_counts: tl.tensor,
    counts: tl.tensor,
    boxes: tl.tensor,
    scores: tl.tensor,
    groups: tl.tensor,
    N: tl.constexpr,
    KEPT: tl.constexpr,
    K: tl.constexpr,
    PADDED_G: tl.constexpr,
    SEARCH_STEPS: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """A survivor's row in the output is the number of better ones, by a binary search in each other group's list."""
    block, group, image = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    first_group = image * tl.num_programs(1)
    boxes = boxes + image * K * 4
    scores = scores + image * K
    groups = groups + image * K
    if (block == 0) & (group == 0):
        finish_image(survivor_counts + first_group, counts + image, boxes, scores, groups, K, PADDED_G)
    count = tl.load(survivor_counts + own_group())
    if block * ROWS < count:
        rows = block * ROWS + tl.arange(0, ROWS)
        own = tl.load(survivor_scores + own_group() * KEPT + rows, rows < count, other=0)
        ranks = rows
        for start in range(0, tl.num_programs(1), GROUPS):
            others = (start + tl.arange(0, GROUPS))[None, :]
            rival = (others < tl.num_programs(1)) & (others != group)
            low = tl.zeros([ROWS, GROUPS], tl.int32)
            high = low + tl.load(survivor_counts + first_group + others, rival, other=0)
            for _ in range(SEARCH_STEPS):
                middle = (low + high) // 2
                searching = low < high
                score = tl.load(survivor_scores + (first_group + others) * KEPT + middle, searching, other=0)
                better = (score > own[:, None]) | ((score == own[:, None]) & (others < group))
                low = tl.where(searching & better, middle + 1, low)
                high = tl.where(better, high, middle)
            ranks += tl.sum(low, 1)
        wanted = (rows < count) & (ranks < K)
        tl.store(scores + ranks, own, wanted)
        tl.store(groups + ranks, group, wanted)
        sources = tl.load(survivors + own_group() * KEPT + rows, wanted, other=0)
        copy_boxes(sorted_boxes + own_group() * N * 4, sources, boxes, ranks, wanted)
