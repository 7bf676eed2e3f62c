"""Multi-level ROIAlign in ONNX: once on the standard operator, and once in static shapes for TensorRT."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from deploy_rcnn.graph.builder import Builder, Value


def _levels(g: Builder, boxes: Value, min_areas: Sequence[float]) -> Value:
    """int64 [n] for boxes [n, 4]."""
    sides = boxes.slice(1, 2) - boxes.slice(1, 0, 2)
    reached = sides.slice(1, 0, 1) * sides.slice(1, 1) >= list(min_areas)
    return g.Max(g.ReduceSum(reached.long(), [1], keepdims=0) - 1, 0)


def standard_roi_align(
    g: Builder,
    *inputs: Value,
    strides: Sequence[int],
    min_areas: Sequence[float],
    crop_size: int,
    sampling_ratio: int,
    aligned: int,
) -> list[Value]:
    *features, boxes = inputs
    flat = boxes.reshape(-1, 4)
    levels = _levels(g, flat, min_areas)
    members = [g.NonZero(g.Equal(levels, level)).reshape(-1) for level in range(len(features))]
    crops = [
        g.RoiAlign(
            feature.float(),
            g.Gather(flat, index),
            index // boxes.size(1),
            output_height=crop_size,
            output_width=crop_size,
            sampling_ratio=sampling_ratio,
            spatial_scale=1 / stride,
            coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        )
        for feature, stride, index in zip(features, strides, members, strict=True)
    ]
    _, original_order = g.node("TopK", g.Concat(*members, axis=0), flat.size(0), largest=0, outputs=2)
    ordered = g.Transpose(g.Gather(g.Concat(*crops, axis=0), original_order), perm=[0, 2, 3, 1])
    return [_as_output(g, ordered, boxes, features[0], crop_size)]


class _Axis(NamedTuple):
    """The bins of n boxes along one axis, in cells of each box's own level."""

    starts: Value  # [n, P]
    length: Value  # [n, 1]
    samples: Value  # [n, 1]
    cells: Value  # [n, 1]

    def taps(self, g: Builder, step: Value | float) -> list[tuple[Value, Value]]:
        """The two cells round each bin's sample number `step`, with their weights. All are [n, P]."""
        position = self.starts + (g.value(step) + 0.5) * self.length / g.Max(self.samples, 1.0)
        counts = ((self.samples > step) & (position >= -1.0) & (position <= self.cells)).float()
        position = g.Min(g.Max(position, 0.0), self.cells - 1.0)
        low = g.Floor(position)
        high, share = g.Min(low + 1.0, self.cells - 1.0), position - low
        return [(low.long(), (1.0 - share) * counts), (high.long(), share * counts)]


def static_roi_align(
    g: Builder,
    *inputs: Value,
    strides: Sequence[int],
    min_areas: Sequence[float],
    crop_size: int,
    sampling_ratio: int,
    aligned: int,
) -> list[Value]:
    """All levels become one table with a row a cell, so each box gathers from its own level and from no other."""
    *features, boxes = inputs
    channels, flat = features[0].shape[1], boxes.reshape(-1, 4)
    blocks = [g.Transpose(feature, perm=[0, 2, 3, 1]).reshape(-1, channels) for feature in features]
    table, levels = g.Concat(*blocks, axis=0), _levels(g, flat, min_areas).unsqueeze(1)
    height, width = (g.Gather(g.vector(*(feature.size(axis) for feature in features)), levels) for axis in (2, 3))
    level_starts = g.vector(0, *accumulate(block.size(0) for block in blocks[:-1]))
    image = g.Range(0, g.Squeeze(flat.size(0)), 1).unsqueeze(1) // boxes.size(1)
    first_row = g.Gather(level_starts, levels) + image * height * width
    scaled = flat * g.Gather([1 / stride for stride in strides], levels) - (0.5 if aligned else 0.0)

    def lay_out(axis: int, cells: Value) -> _Axis:
        start = scaled.slice(1, axis, axis + 1)
        length = scaled.slice(1, axis + 2, axis + 3) - start
        length = (length if aligned else g.Max(length, 1.0)) / float(crop_size)
        samples = g.value(float(sampling_ratio)) if sampling_ratio else g.Ceil(length)
        return _Axis(start + length * np.arange(crop_size, dtype=np.float32), length, samples, cells.float())

    across, down = lay_out(0, width), lay_out(1, height)

    def sample(row: Value | float, column: Value | float) -> Value:
        """[n, P, P, F]: the features at one sample of every bin."""
        columns = across.taps(g, column)
        terms = [
            g.Gather(table, (first_row + y * width).unsqueeze(2) + x.unsqueeze(1)).float()
            * (y_weight.unsqueeze(2, 3) * x_weight.unsqueeze(1, 3))
            for y, y_weight in down.taps(g, row)
            for x, x_weight in columns
        ]
        return reduce(g.Add, terms)

    def add_sample(step: Value, total: Value) -> list[Value]:
        per_row = g.Max(across.samples, 1.0).long()
        row = step // per_row
        return [total + sample(row.float(), (step - row * per_row).float())]

    samples = g.Max(down.samples * across.samples, 1.0)
    if sampling_ratio:
        steps = [float(step) for step in range(sampling_ratio)]
        total = reduce(g.Add, (sample(row, column) for row in steps for column in steps))
    else:
        (total,) = g.repeat(samples.max().long(), add_sample, g.full(0.0, flat.size(0), crop_size, crop_size, channels))
    return [_as_output(g, total / samples.reshape(-1, 1, 1, 1), boxes, features[0], crop_size)]


def _as_output(g: Builder, crops: Value, boxes: Value, feature: Value, crop_size: int) -> Value:
    shape = (boxes.size(0), boxes.shape[1], crop_size, crop_size, feature.shape[1])
    return g.Cast(crops, to=feature.dtype).reshape(*shape)
