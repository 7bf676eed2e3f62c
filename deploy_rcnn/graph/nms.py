"""Batched NMS in ONNX: once on the standard operator, and once in static shapes for TensorRT."""

import math

import numpy as np

from deploy_rcnn.graph.builder import Builder, Value
from deploy_rcnn.graph.prefix_sum import running_total
from deploy_rcnn.graph.proposals import gather_boxes, largest
from rcnn_plugins import EMPTY

CHUNK = 1024
MAX_PAIRS = 2**25  # in an image's tables of whole groups
# Rounds a trip. Results do not depend on them: too few cost another trip, and too many a needless read of the table.
GROUP_ROUNDS, CHUNK_ROUNDS = 8, 12


def standard_nms(g: Builder, boxes: Value, scores: Value, **_attributes: float) -> list[Value]:
    """The model's two NMS nodes share one function, so this reads its settings from the calling node."""
    max_output = g.attribute("max_output", int)
    batch = scores.size(0)
    size = scores.size(2)
    boxes, scores = g.CastLike(boxes, 0.0), g.CastLike(scores, 0.0)
    thresholds = g.attribute("iou_threshold", float), g.attribute("score_threshold", float)
    # To the operator, each group of each image is an image with one class.
    selected = g.NonMaxSuppression(boxes.reshape(-1, size, 4), scores.reshape(-1, 1, size), max_output, *thresholds)
    flat = g.Gather(selected, 0, axis=1) * size + g.Gather(selected, 2, axis=1)
    # Survivors come group by group, so an earlier place among equal scores is also the lower index.
    own = g.Equal(flat // (scores.size(1) * size), g.Range(0, g.Squeeze(batch), 1).unsqueeze(1))
    kept = g.Concat(g.Where(own, g.Gather(scores.reshape(-1), flat), EMPTY), g.full(EMPTY, batch, max_output), axis=1)
    best, places = g.node("TopK", kept, max_output, axis=1, outputs=2)
    index = g.Gather(g.Concat(g.Mod(flat, scores.size(1) * size), g.full(0, max_output), axis=0), places)
    return _rows(g, boxes.reshape(0, -1, 4), scores.reshape(0, -1), index, best > EMPTY, size)


def static_nms(
    g: Builder, boxes: Value, scores: Value, *, iou_threshold: float, score_threshold: float, max_output: int
) -> list[Value]:
    """Greedy NMS is the one fixed point of "a box stays if no better box that stays overlaps it".

    A round applies that rule to all boxes at once. Boxes depend only on better ones, so all that are better than the
    best one that a round changed are settled. Each trip of a Loop waits for the host, and so holds several rounds.
    """
    _, groups, size = scores.shape
    boxes, scores = boxes.float(), scores.float()
    candidates = g.Where(scores > score_threshold, scores, EMPTY)
    # Pairs of boxes to compare. By chunks, about one candidate in four reaches the output.
    by_group = groups * size * size
    chunk = min(groups * size, CHUNK)
    by_chunk = math.ceil(min(groups * size, 4 * max_output) / chunk) * chunk * (chunk + max_output)
    select = _whole_groups if by_group <= min(by_chunk, MAX_PAIRS) else _best_chunks
    index, real = select(g, boxes, candidates, groups, size, iou_threshold, max_output)
    return _rows(g, boxes.reshape(0, -1, 4), scores.reshape(0, -1), index, real, size)


def _whole_groups(
    g: Builder, boxes: Value, scores: Value, groups: int, size: int, iou_threshold: float, max_output: int
) -> tuple[Value, Value]:
    """One table of overlaps a group, made once: for a few groups of which much is kept, as with proposals."""
    flat = scores.reshape(0, groups * size)
    kept = flat
    if size > 1:
        boxes, scores = boxes.reshape(-1, size, 4), scores.reshape(-1, size)
        own, rival = scores.unsqueeze(2), scores.unsqueeze(1)
        better = g.Or(rival > own, g.Equal(rival, own) & _earlier(g, size))
        table = better & (_iou(g, boxes, boxes) > iou_threshold)
        alive = scores > EMPTY

        def settle(stays: Value) -> list[Value]:
            stays, changed = _rounds(g, table, alive, stays, GROUP_ROUNDS)
            unsettled = g.Where(changed, scores, EMPTY).reshape(-1, groups * size).max(1)
            settled = g.ReduceSum((stays.reshape(-1, groups * size) & (flat > unsettled)).float(), [1])
            return [((unsettled > EMPTY) & (settled < float(max_output))).any(), stays]

        (stays,) = g.do_while(settle, alive)
        kept = g.Where(stays.reshape(-1, groups * size), flat, EMPTY)
    if max_output > groups * size:
        kept = g.Concat(kept, g.full(EMPTY, flat.size(0), max_output - groups * size), axis=1)
    best, index = largest(g, kept, max_output)
    return index, best > EMPTY


def _best_chunks(
    g: Builder, boxes: Value, scores: Value, groups: int, size: int, iou_threshold: float, max_output: int
) -> tuple[Value, Value]:
    """Take an image's best waiting candidates, of any group, a chunk a trip, until the output is full or none wait.

    So the tables are chunk by chunk in size, however many groups there are. What a trip leaves unsettled waits on.
    """
    chunk = min(groups * size, CHUNK)
    boxes = boxes.reshape(0, -1, 4)
    slots = g.value(np.arange(max_output, dtype=np.float32))
    order = g.value(np.arange(chunk, dtype=np.float32))
    earlier = _earlier(g, chunk)

    def overlaps(first: Value, second: Value) -> Value:
        """bool [B, M, N], from two lists of indices."""
        same_group = g.Equal((first // size).int32().unsqueeze(2), (second // size).int32().unsqueeze(1))
        return same_group & (_iou(g, gather_boxes(g, boxes, first), gather_boxes(g, boxes, second)) > iou_threshold)

    def take_chunk(waiting: Value, kept: Value, count: Value) -> list[Value]:
        best, index = g.node("TopK", waiting, [chunk], axis=1, outputs=2)
        alive = (best > EMPTY) & _unopposed(g, slots < count, overlaps(index, kept))
        stays, changed = _rounds(g, overlaps(index, index) & earlier, alive, alive, CHUNK_ROUNDS)
        first_changed = g.ReduceMin(g.Where(changed, order, float(chunk)), [1])
        settled = order < first_changed
        stays = stays & settled
        places = g.Where(stays, count + running_total(g, stays.float(), chunk) - 1.0, -1.0)  # rows of the output
        arriving = g.Where(g.Equal(places.unsqueeze(1), slots.unsqueeze(1)), index.int32().unsqueeze(1), np.int32(0))
        kept = kept + g.ReduceSum(arriving, [2], keepdims=0).long()
        count = count + g.ReduceSum(stays.float(), [1])
        waiting = g.ScatterElements(waiting, index, g.Where(settled, EMPTY, best), axis=1)
        more = g.Or(first_changed < float(chunk), best.slice(1, -1) > EMPTY)
        return [(more & (count < float(max_output))).any(), waiting, kept, count]

    waiting = scores.reshape(0, -1)
    count = g.loop_zeros(waiting.slice(1, 0, 1))
    _, kept, count = g.do_while(take_chunk, waiting, g.Expand(count.long(), [1, max_output]), count)
    return kept, slots < count


def _rounds(g: Builder, table: Value, alive: Value, stays: Value, rounds: int) -> tuple[Value, Value]:
    """Which boxes stay after more rounds, and which of them the last round changed. All are bool [B, N]."""
    for _ in range(rounds):
        before, stays = stays, alive & _unopposed(g, stays, table)
    return stays, g.Xor(stays, before)


def _unopposed(g: Builder, staying: Value, table: Value) -> Value:
    """bool [B, N]: the rows of the bool [B, N, M] table that mark none of the [B, M] `staying`.

    TensorRT makes one kernel of this, which reads a byte a pair. A matrix product would read two or four.
    """
    return g.ReduceMax((table & staying.unsqueeze(1)).float(), [2], keepdims=0) < 0.5


def _earlier(g: Builder, size: int) -> Value:
    """bool [size, size]: the column comes before the row."""
    order = g.value(np.arange(size, dtype=np.int32))
    return order < order.unsqueeze(1)


def _iou(g: Builder, first: Value, second: Value) -> Value:
    """[B, M, N], from [B, M, 4] and [B, N, 4]."""
    pair = first.unsqueeze(2), second.unsqueeze(1)
    (x1, y1, x2, y2), (u1, v1, u2, v2) = ([g.Gather(box, corner, axis=3) for corner in range(4)] for box in pair)
    shared = g.Relu(g.Min(x2, u2) - g.Max(x1, u1)) * g.Relu(g.Min(y2, v2) - g.Max(y1, v1))
    return shared / g.Where(shared > 0.0, (x2 - x1) * (y2 - y1) + (u2 - u1) * (v2 - v1) - shared, 1.0)


def _rows(g: Builder, boxes: Value, scores: Value, index: Value, real: Value, size: Value | int) -> list[Value]:
    """The op's four outputs, from [B, K] indices into the flattened groups."""
    index = g.Where(real, index, 0)
    return [
        g.ReduceSum(real.int32(), [1]),
        g.Where(real.unsqueeze(2), gather_boxes(g, boxes, index), 0.0),
        g.Where(real, g.GatherElements(scores, index, axis=1), 0.0),
        (index // size).int32(),
    ]
