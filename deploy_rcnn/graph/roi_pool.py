"""Multi-level RoIPool in ONNX: once on the standard operator, and once in static shapes for TensorRT."""

from collections.abc import Sequence

import numpy as np

from deploy_rcnn.graph.builder import Builder, Value
from deploy_rcnn.graph.crops import CellTable, Regions, over_grids
from rcnn_plugins import EMPTY


def standard_roi_pool(
    g: Builder, *inputs: Value, strides: Sequence[int], min_areas: Sequence[float], crop_size: int
) -> list[Value]:
    regions = Regions(g, inputs, min_areas, crop_size)

    def pool(level: int, boxes: Value, images: Value) -> Value:
        rows = g.Concat(images.float().unsqueeze(1), boxes, axis=1)
        features = regions.features[level].float()
        return g.MaxRoiPool(features, rows, pooled_shape=[crop_size] * 2, spatial_scale=1 / strides[level])

    return regions.level_by_level(pool)


def static_roi_pool(
    g: Builder, *inputs: Value, strides: Sequence[int], min_areas: Sequence[float], crop_size: int
) -> list[Value]:
    regions = Regions(g, inputs, min_areas, crop_size)
    table = CellTable(regions, strides)
    rounded = g.Sign(table.boxes) * g.Floor(g.Abs(table.boxes) + 0.5)  # halves go away from zero, unlike ONNX's Round

    def bins(axis: int, cells: Value) -> tuple[Value, Value]:
        """Each bin's first and last cell, [n, P]. An empty bin ends before it starts."""
        start = rounded.slice(1, axis, axis + 1)
        length = g.Max(rounded.slice(1, axis + 2, axis + 3) - start + 1.0, 1.0) / float(crop_size)
        edges = length * np.arange(crop_size + 1, dtype=np.float32)
        first = g.Floor(edges.slice(1, 0, -1)) + start
        end = g.Ceil(edges.slice(1, 1)) + start
        return g.Max(first, 0.0), g.Min(end, cells.float()) - 1.0

    (left, right), (top, bottom) = bins(0, table.width), bins(1, table.height)

    def visit(row: Value, column: Value, best: Value) -> Value:
        """A step past a bin's end reads its last cell again, which leaves the maximum as it is."""
        y, x = g.Relu(g.Min(top + row, bottom)), g.Relu(g.Min(left + column, right))
        return g.Max(best, table.read(y.long(), x.long()))

    best = over_grids(g, (bottom - top).max(1) + 1.0, (right - left).max(1) + 1.0, visit, regions.filled(EMPTY))
    return regions.as_output(g.Where((bottom >= top).unsqueeze(2, 3) & (right >= left).unsqueeze(1, 3), best, 0.0))
