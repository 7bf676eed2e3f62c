"""CumSum without a Loop, which is what TensorRT 10.3's parser makes of that operator."""

import math

import numpy as np

from deploy_rcnn.graph.builder import Builder, Value


def running_total(g: Builder, counts: Value, size: int) -> Value:
    """Inclusive, along FP32 [B, size]: within the rows of a square, and then over the rows before."""
    side = math.ceil(math.sqrt(size))
    if side * side > size:
        counts = g.Concat(counts, g.full(0.0, counts.size(0), side * side - size), axis=1)
    square = counts.reshape(-1, side, 1, side)
    within = g.ReduceSum(square * np.tri(side), [3], keepdims=0)
    before = g.ReduceSum(within.slice(2, -1).reshape(-1, 1, side) * np.tri(side, k=-1), [2])
    return (within + before).reshape(-1, side * side).slice(1, 0, size)
