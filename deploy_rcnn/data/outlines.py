"""The upright box round a shape."""

import math
from collections.abc import Iterable, Sequence

Point = Sequence[float]


def around(points: Iterable[Point]) -> tuple[float, ...]:
    xs, ys = zip(*points, strict=True)
    return (min(xs), min(ys), max(xs), max(ys)) if math.isfinite(sum(xs) + sum(ys)) else (math.nan,) * 4


def paired(numbers: Sequence[float]) -> list[Point]:
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def turned(box: Sequence[float], degrees: float, pivot: Point | None = None) -> tuple[float, ...]:
    """Round a rectangle that is turned clockwise, by default about its centre."""
    if not degrees:
        return tuple(box)
    if not abs(degrees) < 1e9:
        return (math.nan,) * 4
    pivot = pivot or ((box[0] + box[2]) / 2, (box[1] + box[3]) / 2)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    arms = [(x - pivot[0], y - pivot[1]) for x in box[::2] for y in box[1::2]]
    return around((pivot[0] + x * cos - y * sin, pivot[1] + x * sin + y * cos) for x, y in arms)


def ellipse(x: float, y: float, x_radius: float, y_radius: float, degrees: float = 0) -> tuple[float, ...]:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    across = math.hypot(x_radius * cos, y_radius * sin)
    down = math.hypot(x_radius * sin, y_radius * cos)
    return x - across, y - down, x + across, y + down
