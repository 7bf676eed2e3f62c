"""The two sides of a comparison, and the pixels that both are given."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from deploy_rcnn.config import Resize, Size
from deploy_rcnn.detections import Detections
from deploy_rcnn.errors import UserError
from deploy_rcnn.prefetch import prefetch
from deploy_rcnn.preprocess import ImageSource, Prepared, prepare
from deploy_rcnn.runtime.backend import Backend
from deploy_rcnn.runtime.pipeline import infer, prepare_for, unpack


@dataclass(frozen=True)
class Case:
    name: str
    image: Prepared
    candidates_own: Prepared | None = None  # where its resize rule gives other pixels


class Contender:
    """One side of a comparison. Its stages are opened only when needed, since for an engine that is a second build."""

    def __init__(self, path: Path, open_backend: Callable[[bool], Backend], cheap_stages: bool = True) -> None:
        self.path = path
        self._open = open_backend
        self.cheap_stages = cheap_stages
        self._backends: dict[bool, Backend] = {}

    def backend(self, stages: bool = False) -> Backend:
        if stages not in self._backends:
            self._backends[stages] = self._open(stages)
        return self._backends[stages]

    def detect(self, image: Prepared) -> Detections:
        return unpack(infer(self.backend(), [image]), self.backend().description.classes)[0]

    def close(self) -> None:
        while self._backends:
            self._backends.popitem()[1].close()


def shared_cases(reference: Contender, candidate: Contender, images: Sequence[ImageSource]) -> Iterator[Case]:
    resize, sizes = shared_input(reference, candidate)
    expected, actual = (side.backend().description.config.resize for side in (reference, candidate))

    def make(numbered: tuple[int, ImageSource]) -> Case:
        number, source = numbered
        name = str(source) if isinstance(source, str | Path) else f"image {number}"
        if rules_differ(expected, actual):
            first, second = (prepare_for(side.backend(), source) for side in (reference, candidate))
            if not np.array_equal(first.pixels, second.pixels):
                return Case(name, first, second)
        return Case(name, prepare(source, resize, sizes))

    return prefetch(make, enumerate(images, start=1))


def rules_differ(first: Resize, second: Resize) -> bool:
    """A fixed size is asked for on purpose, and then serves both sides."""
    return first != second and not first.fixed and not second.fixed


def shared_input(reference: Contender, candidate: Contender) -> tuple[Resize, tuple[Size, ...]]:
    """The resize rule and input sizes that suit both: those of the stricter side."""
    sides = (candidate.backend(), reference.backend())
    strict = [side for side in sides if side.input_sizes]
    if not strict:
        return sides[0].description.config.resize, ()
    sizes = set.intersection(*(set(side.input_sizes) for side in strict))
    resize = min(strict, key=lambda side: len(side.input_sizes)).description.config.resize
    if not all(any(h >= height and w >= width for h, w in sizes) for height, width in resize.covering_sizes):
        raise UserError(
            f"{reference.path} takes inputs of {list(sides[1].input_sizes)} and {candidate.path} of "
            f"{list(sides[0].input_sizes)}, so they cannot see the same pixels. Compare each with the checkpoint."
        )
    return resize, tuple(sorted(sizes))
