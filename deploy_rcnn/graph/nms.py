"""Batched NMS in ONNX: once on the standard operator, and once in static shapes for TensorRT."""

import numpy as np

from deploy_rcnn.graph.builder import Builder, Value
from deploy_rcnn.graph.proposals import gather_boxes
from rcnn_plugins import EMPTY

MIN_CHUNK, MAX_CHUNK = 256, 1024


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
    """Take an image's best waiting candidates, of any group, a chunk at a time, until the output is full or none wait.

    So the tables of overlaps are chunk by chunk in size, however many groups there are, and nothing is cut off.
    """
    _, groups, size = scores.shape
    chunk = min(groups * size, MAX_CHUNK, max(MIN_CHUNK, 4 * max_output))
    batch = scores.size(0)
    boxes = boxes.float().reshape(0, -1, 4)
    scores = scores.float().reshape(0, -1)
    slots = g.value(np.arange(max_output, dtype=np.float32))
    order = g.value(np.arange(chunk))
    earlier = (order.unsqueeze(1) < order).float()

    def overlaps(first: Value, second: Value) -> Value:
        """[B, M, N] of ones and zeros, from two lists of indices."""
        a = gather_boxes(g, boxes, first).unsqueeze(2)
        b = gather_boxes(g, boxes, second).unsqueeze(1)
        same_group = g.Equal((first // size).unsqueeze(2), (second // size).unsqueeze(1))
        return (same_group & (_iou(g, a, b) > iou_threshold)).float()

    def unopposed(staying: Value, table: Value) -> Value:
        """[B, N]: one where none of the [B, M] `staying` has a mark in the [B, M, N] table."""
        return (g.MatMul(staying.unsqueeze(1), table).reshape(0, -1) < 0.5).float()

    def take_chunk(waiting: Value, kept: Value, count: Value) -> list[Value]:
        best, index = g.node("TopK", waiting, [chunk], axis=1, outputs=2)
        alive = (best > EMPTY).float() * unopposed((slots < count).float(), overlaps(kept, index))
        table = overlaps(index, index) * earlier

        def settle(stays: Value) -> list[Value]:
            """Greedy NMS is the one fixed point of "a box stays if no better box that stays overlaps it"."""
            now = alive * unopposed(stays, table)
            return [g.Abs(now - stays).max() > 0.0, now]

        (stays,) = g.do_while(settle, alive)
        places = g.Where(stays > 0.0, count + g.MatMul(stays, earlier), -1.0)  # each survivor's row in the output
        arriving = g.Where(g.Equal(places.unsqueeze(1), slots.unsqueeze(1)), index.int32().unsqueeze(1), np.int32(0))
        kept = kept + g.ReduceSum(arriving, [2], keepdims=0).long()
        count = count + g.ReduceSum(stays, [1])
        waiting = g.ScatterElements(waiting, index, g.Expand(EMPTY, g.Shape(index)), axis=1)
        unfinished = (count < float(max_output)) & (best.slice(1, -1) > EMPTY)
        return [unfinished.float().max() > 0.0, waiting, kept, count]

    waiting = g.Where(scores > score_threshold, scores, EMPTY)
    _, kept, count = g.do_while(take_chunk, waiting, g.full(0, batch, max_output), g.full(0.0, batch, 1))
    return _rows(g, boxes, scores, kept, slots < count, size)


def _iou(g: Builder, a: Value, b: Value) -> Value:
    (x1, y1, x2, y2), (u1, v1, u2, v2) = ([g.Gather(box, corner, axis=3) for corner in range(4)] for box in (a, b))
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
