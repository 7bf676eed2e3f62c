"""Where ROIAlign's bins and their samples lie."""

from typing import NamedTuple

import numpy as np

from deploy_rcnn.graph.builder import Builder, Value
from deploy_rcnn.graph.crops import CellTable


class Axis(NamedTuple):
    """The bins of n boxes along one axis, in cells of each box's own level."""

    starts: Value  # [n, P]
    length: Value  # [n, 1]
    samples: Value  # [n, 1]
    cells: Value  # [n, 1]

    def sample(self, g: Builder, step: Value | float) -> tuple[Value, Value]:
        """Each bin's sample number `step`: its position, moved onto the map, and 1 if it counts or else 0."""
        position = self.starts + (g.value(step) + 0.5) * self.length / g.Max(self.samples, 1.0)
        counts = ((self.samples > step) & (position >= -1.0) & (position <= self.cells)).float()
        return g.Min(g.Max(position, 0.0), self.cells - 1.0), counts

    def taps(self, g: Builder, step: float) -> list[tuple[Value, Value]]:
        """The two cells round each bin's sample number `step`, with their weights. All are [n, P]."""
        position, counts = self.sample(g, step)
        low = g.Floor(position)
        high = g.Min(low + 1.0, self.cells - 1.0)
        share = position - low
        return [(low.long(), (1.0 - share) * counts), (high.long(), share * counts)]


def bin_axes(g: Builder, table: CellTable, crop_size: int, sampling_ratio: int, aligned: int) -> tuple[Axis, Axis]:
    """Across, and down."""
    scaled = table.boxes - (0.5 if aligned else 0.0)

    def lay_out(axis: int, cells: Value) -> Axis:
        start = scaled.slice(1, axis, axis + 1)
        length = scaled.slice(1, axis + 2, axis + 3) - start
        length = (length if aligned else g.Max(length, 1.0)) / float(crop_size)
        samples = g.value(float(sampling_ratio)) if sampling_ratio else g.Ceil(length)
        return Axis(start + length * np.arange(crop_size, dtype=np.float32), length, samples, cells.float())

    return lay_out(0, table.width), lay_out(1, table.height)
