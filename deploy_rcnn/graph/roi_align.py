"""Multi-level ROIAlign in ONNX: once on the standard operator, and once in static shapes for TensorRT."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from deploy_rcnn.graph.builder import Builder, Value
from deploy_rcnn.graph.crops import CellTable, Regions, over_grids


def standard_roi_align(
    g: Builder,
    *inputs: Value,
    strides: Sequence[int],
    min_areas: Sequence[float],
    crop_size: int,
    sampling_ratio: int,
    aligned: int,
) -> list[Value]:
    regions = Regions(g, inputs, min_areas, crop_size)

    def pool(level: int, boxes: Value, images: Value) -> Value:
        return g.RoiAlign(
            regions.features[level].float(),
            boxes,
            images,
            output_height=crop_size,
            output_width=crop_size,
            sampling_ratio=sampling_ratio,
            spatial_scale=1 / strides[level],
            coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        )

    return regions.level_by_level(pool)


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
    regions = Regions(g, inputs, min_areas, crop_size)
    table = CellTable(regions, strides)
    scaled = table.boxes - (0.5 if aligned else 0.0)

    def lay_out(axis: int, cells: Value) -> _Axis:
        start = scaled.slice(1, axis, axis + 1)
        length = scaled.slice(1, axis + 2, axis + 3) - start
        length = (length if aligned else g.Max(length, 1.0)) / float(crop_size)
        samples = g.value(float(sampling_ratio)) if sampling_ratio else g.Ceil(length)
        return _Axis(start + length * np.arange(crop_size, dtype=np.float32), length, samples, cells.float())

    across, down = lay_out(0, table.width), lay_out(1, table.height)

    def sample(row: Value | float, column: Value | float) -> Value:
        """[n, P, P, F]: the features at one sample of every bin."""
        columns = across.taps(g, column)
        terms = [
            table.read(y, x) * (y_weight.unsqueeze(2, 3) * x_weight.unsqueeze(1, 3))
            for y, y_weight in down.taps(g, row)
            for x, x_weight in columns
        ]
        return reduce(g.Add, terms)

    if sampling_ratio:
        steps = [float(step) for step in range(sampling_ratio)]
        total = reduce(g.Add, (sample(row, column) for row in steps for column in steps))
    else:
        total = over_grids(g, down.samples, across.samples, lambda y, x, sum: sum + sample(y, x), regions.filled(0.0))
    return regions.as_output(total / g.Max(down.samples * across.samples, 1.0).reshape(-1, 1, 1, 1))
