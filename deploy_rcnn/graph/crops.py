"""What ROIAlign and RoIPool share in ONNX: sending each box to its pyramid level."""

from collections.abc import Callable, Sequence
from itertools import accumulate

from deploy_rcnn.graph.builder import Builder, Value


class Regions:
    """The inputs of a crop node: the levels' features, and B x R = n boxes."""

    def __init__(self, g: Builder, inputs: Sequence[Value], min_areas: Sequence[float], crop_size: int) -> None:
        *self.features, self._given = inputs
        self.g = g
        self.crop_size = crop_size
        self.channels = inputs[0].shape[1]
        self.batch, self.per_image = self._given.size(0), self._given.shape[1]
        self.boxes = self._given.reshape(-1, 4)
        sides = self.boxes.slice(1, 2) - self.boxes.slice(1, 0, 2)
        reached = sides.slice(1, 0, 1) * sides.slice(1, 1) >= list(min_areas)
        self.levels = g.Max(g.ReduceSum(reached.long(), [1], keepdims=0) - 1, 0)  # [n]
        self.images = g.Range(0, g.Squeeze(self.boxes.size(0)), 1) // self._given.size(1)  # [n]

    def skip_padding(self) -> None:
        """Keep only the boxes that are not all zero, and each image's first that is, which stands for the others."""
        g = self.g
        zero = g.Equal(g.Abs(self._given).max(2).reshape(0, -1), 0.0)
        zeros_so_far = g.CumSum(zero.long(), 1)
        kept = g.Not(zero & (zeros_so_far > 1))
        places = g.CumSum(kept.long().reshape(-1), 0).reshape(-1, self._given.size(1)) - 1
        self._places = g.Where(kept, places, g.Where(zero & kept, places, 0).max(1)).reshape(-1)
        rows = g.NonZero(kept.reshape(-1)).reshape(-1)
        self.boxes, self.levels, self.images = (g.Gather(x, rows) for x in (self.boxes, self.levels, self.images))

    def with_padding(self, crops: Value) -> list[Value]:
        """The node's output, from FP32 crops [kept, P, P, F]."""
        return self.as_output(self.g.Gather(crops, self._places))

    def level_by_level(self, pool: Callable[[int, Value, Value], Value]) -> list[Value]:
        """The node's output, in dynamic shapes. `pool(level, boxes, images)` gives [boxes, F, P, P]."""
        g = self.g
        self.skip_padding()
        members = [g.NonZero(g.Equal(self.levels, level)).reshape(-1) for level in range(len(self.features))]
        crops = [pool(level, g.Gather(self.boxes, i), g.Gather(self.images, i)) for level, i in enumerate(members)]
        _, original_order = g.node("TopK", g.Concat(*members, axis=0), self.boxes.size(0), largest=0, outputs=2)
        return self.with_padding(g.Transpose(g.Gather(g.Concat(*crops, axis=0), original_order), perm=[0, 2, 3, 1]))

    def filled(self, value: float) -> Value:
        return self.g.full(value, self.boxes.size(0), self.crop_size, self.crop_size, self.channels)

    def as_output(self, crops: Value) -> list[Value]:
        """From FP32 [n, P, P, F]."""
        shape = (self.batch, self.per_image, self.crop_size, self.crop_size, self.channels)
        return [self.g.Cast(crops, to=self.features[0].dtype).reshape(*shape)]


class CellTable:
    """All levels as one table with a row a cell, so that each box gathers from its own level, in static shapes."""

    def __init__(self, regions: Regions, strides: Sequence[int]) -> None:
        g = regions.g
        features = regions.features
        levels = regions.levels.unsqueeze(1)
        blocks = [g.Transpose(feature, perm=[0, 2, 3, 1]).reshape(-1, regions.channels) for feature in features]
        self._g = g
        self.cells = g.Concat(*blocks, axis=0)
        # Each of these is [n, 1], but for the boxes, in cells of their own level: [n, 4].
        self.height, self.width = (g.Gather(g.vector(*(x.size(axis) for x in features)), levels) for axis in (2, 3))
        self.boxes = regions.boxes * g.Gather([1 / stride for stride in strides], levels)
        level_starts = g.vector(0, *accumulate(block.size(0) for block in blocks[:-1]))
        self.first_row = g.Gather(level_starts, levels) + regions.images.unsqueeze(1) * self.height * self.width

    def read(self, y: Value, x: Value) -> Value:
        """FP32 [n, P, P, F], from int64 rows and columns [n, P]."""
        return self._g.Gather(self.cells, self.row_starts(y).unsqueeze(2) + x.unsqueeze(1)).float()

    def row_starts(self, y: Value) -> Value:
        """Where the rows `y` [n, any] of each box's own level begin in `cells`."""
        return self.first_row + y * self.width


def over_grids(g: Builder, rows: Value, columns: Value, body: Callable[..., Value], start: Value) -> Value:
    """`state = body(row, column, state)` over each box's own grid. A box whose grid is done gets rows past its end."""
    per_row = g.Max(columns, 1.0).long()

    def step(number: Value, state: Value) -> list[Value]:
        row = number // per_row
        return [body(row.float(), (number - row * per_row).float(), state)]

    return g.repeat(g.Max(rows * columns, 1.0).max().long(), step, start)[0]
