"""Multi-level ROIAlign in ONNX: once on the standard operator, and once in static shapes for TensorRT."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from deploy_rcnn.graph.adaptive_roi_align import adaptive_crops
from deploy_rcnn.graph.bins import Axis, bin_axes
from deploy_rcnn.graph.builder import Builder, Value
from deploy_rcnn.graph.crops import CellTable, Regions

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


def _as_products(g: Builder, regions: Regions, table: CellTable, sampling_ratio: int, aligned: int) -> Value:
    """[n or more, P, P, F]: each bin is its row of weights times the cells that it touches, channel last.

    On a CPU that is twice as fast as the RoiAlign operator. A Loop takes as many boxes as stay in the cache.
    """
    size = regions.crop_size
    channels = regions.channels
    taps = 2 * sampling_ratio

    def all_taps(axis: Axis) -> list[Value]:
        """Cells and weights, [n, P x taps]."""
        pairs = [pair for step in range(sampling_ratio) for pair in axis.taps(g, float(step))]
        return [g.Concat(*(x.unsqueeze(2) for x in part), axis=2).reshape(0, -1) for part in zip(*pairs, strict=True)]

    (x, x_weights), (y, y_weights) = map(all_taps, bin_axes(g, table, size, sampling_ratio, aligned))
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
    across, down = bin_axes(g, table, crop_size, sampling_ratio, aligned)
    if not sampling_ratio:
        return regions.as_output(adaptive_crops(regions, table, across, down))

    def sample(row: float, column: float) -> Value:
        """[n, P, P, F]: the features at one sample of every bin."""
        columns = across.taps(g, column)
        terms = [
            table.read(y, x) * (y_weight.unsqueeze(2, 3) * x_weight.unsqueeze(1, 3))
            for y, y_weight in down.taps(g, row)
            for x, x_weight in columns
        ]
        return reduce(g.Add, terms)

    steps = [float(step) for step in range(sampling_ratio)]
    total = reduce(g.Add, (sample(row, column) for row in steps for column in steps))
    return regions.as_output(total / float(sampling_ratio**2))
