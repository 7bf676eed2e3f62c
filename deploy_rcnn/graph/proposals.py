"""Proposal selection in ONNX. Its shapes are static, so one form serves every runtime."""

from deploy_rcnn.graph.builder import Builder, Value
from rcnn_plugins import EMPTY, MAX_LOG_SCALE

TENSORRT_MAX_TOP_K = 3840


def gather_boxes(g: Builder, boxes: Value, index: Value) -> Value:
    """[B, K, 4] from [B, N, 4] and [B, K]."""
    return g.GatherElements(boxes, g.Expand(index.unsqueeze(2), [1, 1, 4]), axis=1)


def largest(g: Builder, scores: Value, count: int) -> tuple[Value, Value]:
    """TopK along axis 1, in as many rounds as TensorRT needs."""
    values, index = g.node("TopK", scores, [min(count, TENSORRT_MAX_TOP_K)], axis=1, outputs=2)
    if count <= TENSORRT_MAX_TOP_K:
        return values, index
    rest = g.ScatterElements(scores, index, g.Expand(EMPTY, g.Shape(index)), axis=1)
    more_values, more_index = largest(g, rest, count - TENSORRT_MAX_TOP_K)
    return g.Concat(values, more_values, axis=1), g.Concat(index, more_index, axis=1)


def select_proposals(
    g: Builder,
    objectness: Value,
    deltas: Value,
    anchors: Value,
    level_starts: Value,
    image_sizes: Value,
    *,
    top_k: int,
    min_size: float,
) -> list[Value]:
    levels = level_starts.shape[0] - 1
    starts = level_starts.long()
    filler = g.full(EMPTY, objectness.size(0), top_k)  # for a level with too few anchors
    best_logits, best_index = [], []
    for level in range(levels):
        start = starts.slice(0, level, level + 1)
        end = starts.slice(0, level + 1, level + 2)
        logits, index = largest(g, g.Concat(objectness.slice(1, start, end).float(), filler, axis=1), top_k)
        best_logits.append(logits)
        best_index.append(g.Where(logits > EMPTY, index + start, 0))
    logits, index = g.Concat(*best_logits, axis=1), g.Concat(*best_index, axis=1)  # [B, L x top_k]

    moves = gather_boxes(g, deltas, index).float()
    references = g.Gather(anchors, index, axis=0)
    size = references.slice(2, 2) - references.slice(2, 0, 2)
    centre = moves.slice(2, 0, 2) * size + (references.slice(2, 0, 2) + 0.5 * size)
    half = 0.5 * (g.Exp(g.Min(moves.slice(2, 2), MAX_LOG_SCALE)) * size)
    limit = g.Gather(image_sizes, [1, 0], axis=1).float().unsqueeze(1)
    low, high = (g.Min(g.Max(edge, 0.0), limit) for edge in (centre - half, centre + half))

    boxes = g.Where((logits > EMPTY).unsqueeze(2), g.Concat(low, high, axis=2), 0.0)
    scores = g.Where(g.ReduceMin(high - low, [2], keepdims=0) >= min_size, logits, EMPTY)
    return [boxes.reshape(0, levels, top_k, 4), scores.reshape(0, levels, top_k)]
