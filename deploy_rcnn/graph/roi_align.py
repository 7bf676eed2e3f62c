"""Multi-level ROIAlign in ONNX: once on the standard operator, and once in static shapes for TensorRT."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from deploy_rcnn.graph.builder import Builder, Value
from deploy_rcnn.graph.crops import CellTable, Regions, over_grids

CACHED_VALUES = 2**21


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
    if sampling_ratio:
        regions.skip_padding()
        return regions.with_padding(_as_products(g, regions, CellTable(regions, strides), sampling_ratio, aligned))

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
        high = g.Min(low + 1.0, self.cells - 1.0)
        share = position - low
        return [(low.long(), (1.0 - share) * counts), (high.long(), share * counts)]


def _axes(g: Builder, table: CellTable, crop_size: int, sampling_ratio: int, aligned: int) -> tuple[_Axis, _Axis]:
    """Across, and down."""
    scaled = table.boxes - (0.5 if aligned else 0.0)

    def lay_out(axis: int, cells: Value) -> _Axis:
        start = scaled.slice(1, axis, axis + 1)
        length = scaled.slice(1, axis + 2, axis + 3) - start
        length = (length if aligned else g.Max(length, 1.0)) / float(crop_size)
        samples = g.value(float(sampling_ratio)) if sampling_ratio else g.Ceil(length)
        return _Axis(start + length * np.arange(crop_size, dtype=np.float32), length, samples, cells.float())

    return lay_out(0, table.width), lay_out(1, table.height)


def _as_products(g: Builder, regions: Regions, table: CellTable, sampling_ratio: int, aligned: int) -> Value:
    """[n or more, P, P, F]: each bin is its row of weights times the cells that it touches, channel last.

    On a CPU that is twice as fast as the RoiAlign operator. A Loop takes as many boxes as stay in the cache.
    """
    size = regions.crop_size
    channels = regions.channels
    taps = 2 * sampling_ratio

    def all_taps(axis: _Axis) -> list[Value]:
        """Cells and weights, [n, P x taps]."""
        pairs = [pair for step in range(sampling_ratio) for pair in axis.taps(g, float(step))]
        return [g.Concat(*(x.unsqueeze(2) for x in part), axis=2).reshape(0, -1) for part in zip(*pairs, strict=True)]

    (x, x_weights), (y, y_weights) = map(all_taps, _axes(g, table, size, sampling_ratio, aligned))
    y = table.row_starts(y).int32()
    y_weights = y_weights / float(sampling_ratio**2)
    x = x.int32()
    cells = table.cells.float()
    count = regions.boxes.size(0)
    chunk = max(1, CACHED_VALUES // ((size * taps) ** 2 * channels))

    def crop_chunk(step: Value) -> Value:
        rows = g.Min(step * chunk + np.arange(chunk), count - 1)
        touched = g.Gather(cells, g.Gather(y, rows).unsqueeze(2) + g.Gather(x, rows).unsqueeze(1))
        lines = g.MatMul(g.Gather(y_weights, rows).reshape(-1, 1, taps), touched.reshape(chunk * size, taps, -1))
        across = g.Gather(x_weights, rows).reshape(chunk, 1, size, 1, taps)
        return g.MatMul(across, lines.reshape(chunk, size, size, taps, channels))

    return g.stacked(g.Squeeze((count + (chunk - 1)) // chunk), crop_chunk).reshape(-1, size, size, channels)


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
    across, down = _axes(g, table, crop_size, sampling_ratio, aligned)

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
