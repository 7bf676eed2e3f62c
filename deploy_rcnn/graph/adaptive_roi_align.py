"""ROIAlign with adaptive sampling, in static shapes.

A bin's mean is a weighted sum of the cells that its samples touch, and a cell's weight is its row's times its column's.
So a bin reads each cell once. Those reads are its taps, numbered row by row, and all bins of a box take as many.

Boxes differ in their taps, and shapes may not. Every box takes its first taps in one sum. The larger ones share a work
list of fixed length for the rest. A Loop serves the boxes that the list has no room for, and usually takes no trip.
"""

import math
from functools import reduce

import numpy as np

from deploy_rcnn.graph.bins import Axis
from deploy_rcnn.graph.builder import Value
from deploy_rcnn.graph.crops import CellTable, Regions
from deploy_rcnn.graph.prefix_sum import running_total

# These share out the work, and change no result.
USUAL_SIDE = 21  # in cells: a pyramid gives each level the boxes with sides of 14 to 28
MOST_FIRST_TAPS = 36  # each is a term in the graph
ITEM_TAPS, MOST_ITEMS = 10, 4  # an item's taps, and a box's items, in the work list
LIST_SHARE = 0.625  # the list's items for each box of the image
TRIP_TAPS, TRIP_SHARE = 20, 0.25  # a trip's taps, and the share of the image's boxes that takes them

# Three samples at most are within a cell of any point: where a bin has more, they are over 3/4 of a cell apart.
_NEARBY_SAMPLES = 3


def adaptive_crops(regions: Regions, table: CellTable, across: Axis, down: Axis) -> Value:
    """FP32 [n, P, P, F]."""
    g = regions.g
    taps = _Taps(regions, table, across, down)
    first_taps = min((math.ceil(USUAL_SIDE / regions.crop_size) + 1) ** 2, MOST_FIRST_TAPS)
    items = g.Ceil(g.Relu(taps.needed - float(first_taps)) / float(ITEM_TAPS))
    work = _WorkList(regions, g.Where(items <= float(MOST_ITEMS), items, 0.0), LIST_SHARE)
    listed_sums = taps.weighted_sum(work.boxes, work.numbers * float(ITEM_TAPS) + float(first_taps), ITEM_TAPS)

    # A row for each place of the list, then one for each box, and a last one that takes what spare places give. That
    # the list's sums pass through the Loop makes TensorRT store them: else it computes each wherever it may be read.
    places, boxes = work.boxes.size(0), regions.boxes.size(0)
    sums = g.Concat(listed_sums, g.full(0.0, boxes + 1, *[regions.crop_size] * 2, regions.channels), axis=0)
    own_rows = g.Range(0, g.Squeeze(boxes), 1).unsqueeze(1) + places
    left_out = (items > 0.0) & g.Not(work.listed)

    def waiting(taken: Value) -> Value:
        return left_out & (taps.needed > taken + float(first_taps))

    def trip(sums: Value, taken: Value) -> list[Value]:
        """The first boxes that wait take more taps. `taken` [n, 1] counts those that each has had in the Loop."""
        turn = _WorkList(regions, waiting(taken).float(), TRIP_SHARE)
        more = taps.weighted_sum(turn.boxes, g.Gather(taken, turn.boxes) + float(first_taps), TRIP_TAPS)
        rows = g.Where(turn.spare, places + boxes, g.Gather(own_rows, turn.boxes))
        taken = taken + turn.listed.float() * float(TRIP_TAPS)
        return [waiting(taken).any(), g.ScatterND(sums, rows, g.Gather(sums, rows.reshape(-1)) + more), taken]

    sums, taken = g.while_(left_out.any(), trip, sums, g.loop_zeros(taps.needed))
    # Zero by way of the Loop, so that this sum comes after it, in the one kernel that writes the crops.
    crops = taps.weighted_sum(None, g.Min(taken, 0.0), first_taps)
    first_rows, row_counts = g.Where(left_out, own_rows, work.first_places), g.Where(left_out, 1.0, items)
    for number in range(MOST_ITEMS):
        present = row_counts > float(number)
        rows = g.Where(present, first_rows + number, 0).reshape(-1)
        crops = crops + g.Where(present.unsqueeze(2, 3), g.Gather(sums, rows), 0.0)
    return crops


class _WorkList:
    """A fixed number of places an image, m in all, given out in order to the boxes, which ask for `items` [n, 1]."""

    def __init__(self, regions: Regions, items: Value, share: float) -> None:
        g = regions.g
        per_image = regions.per_image
        length = math.ceil(per_image * share)
        ends = running_total(g, items.reshape(-1, per_image), per_image)
        places = g.value(np.arange(length, dtype=np.float32))
        owners = g.ReduceSum((ends.unsqueeze(1) <= places.unsqueeze(1)).float(), [2], keepdims=0)
        images = g.Range(0, g.Squeeze(regions.batch), 1).unsqueeze(1)
        starts = ends.reshape(-1, 1) - items
        # Each place's box [m], and which of its items it is [m, 1]. Spare places go to the image's last box.
        self.boxes = (g.Min(owners, per_image - 1.0).long() + images * per_image).reshape(-1)
        self.numbers = (places - g.Gather(starts, self.boxes).reshape(-1, length)).reshape(-1, 1)
        self.spare = self.numbers >= g.Gather(items, self.boxes)
        # Whether all of each box's items have a place, and the first of those. Both are [n, 1].
        self.listed = (items > 0.0) & (ends.reshape(-1, 1) <= float(length))
        self.first_places = starts.long() + regions.images.unsqueeze(1) * length


class _Taps:
    """The cells that the bins of n boxes read, and their weights."""

    def __init__(self, regions: Regions, table: CellTable, across: Axis, down: Axis) -> None:
        g = self._g = regions.g
        self._table = table
        self._axes = across, down
        self._columns, rows = ((last - first).max(1) + 1.0 for first, last in map(self._reach, self._axes))
        self.needed = g.Where((across.samples > 0.0) & (down.samples > 0.0), rows * self._columns, 0.0)  # [n, 1]

    def weighted_sum(self, boxes: Value | None, first: Value, count: int) -> Value:
        """FP32 [m, P, P, F], over `count` taps from number `first` [m, 1] on, of the `boxes` [m] or else of all."""
        g = self._g

        def chosen(values: Value) -> Value:
            return values if boxes is None else g.Gather(values, boxes)

        across, down = (Axis(*(chosen(values).unsqueeze(2, 3) for values in axis)) for axis in self._axes)
        columns = chosen(self._columns)
        numbers = first + np.arange(count, dtype=np.float32)
        rows = g.Floor((numbers + 0.5) / columns)
        x, x_weights = self._cells(across, (numbers - rows * columns).unsqueeze(1, 3))
        y, y_weights = self._cells(down, rows.unsqueeze(1, 3))
        y = chosen(self._table.first_row).int32().unsqueeze(2) + y * chosen(self._table.width).int32().unsqueeze(2)

        def term(tap: int) -> Value:
            """TensorRT fuses these into one kernel. With ReduceSum it would read a warp's cells from far apart."""
            row, column, y_weight, x_weight = (g.Gather(part, tap, axis=2) for part in (y, x, y_weights, x_weights))
            cells = g.Gather(self._table.cells, row.unsqueeze(2) + column.unsqueeze(1))
            return cells.float() * (y_weight.unsqueeze(2, 3) * x_weight.unsqueeze(1, 3))

        return reduce(g.Add, map(term, range(count)))

    def _reach(self, axis: Axis) -> tuple[Value, Value]:
        """The first and the last cell that each bin touches."""
        g = self._g
        (first, _), (last, _) = axis.sample(g, 0.0), axis.sample(g, g.Relu(axis.samples - 1.0))
        return g.Floor(first), g.Ceil(last)

    def _cells(self, axis: Axis, offsets: Value) -> tuple[Value, Value]:
        """The cells at `offsets` [m, 1, T, 1] from each bin's first, and their weights. Both are [m, P, T].

        Past a bin's last cell, that one is read again, with no weight.
        """
        g = self._g
        first, last = self._reach(axis)
        cells = first + offsets
        samples = g.Max(axis.samples, 1.0)
        spacing = g.Max(axis.length / samples, 0.5)  # only a lone sample's is less
        before = g.Relu(g.Floor((cells - 1.0 - axis.starts) / spacing - 0.5))  # the last that is a cell or more before
        positions, counts = axis.sample(g, before + np.arange(_NEARBY_SAMPLES + 1, dtype=np.float32))
        weights = g.ReduceSum(g.Relu(1.0 - g.Abs(positions - cells)) * counts / samples, [3], keepdims=0)
        return g.Squeeze(g.Min(cells, last), [3]).int32(), weights
