"""Do two forms of a model find the same objects? And if not, where do they part?"""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path

import numpy as np

from deploy_rcnn.config import Resize, Size
from deploy_rcnn.description import Description
from deploy_rcnn.detections import Detections
from deploy_rcnn.errors import UserError
from deploy_rcnn.prefetch import prefetch
from deploy_rcnn.preprocess import ImageSource, Prepared, prepare
from deploy_rcnn.progress import Progress, silent, tracked
from deploy_rcnn.runtime.backend import Backend
from deploy_rcnn.runtime.pipeline import infer, unpack
from deploy_rcnn.validate.borderline import could_follow
from deploy_rcnn.validate.matching import Match, match
from deploy_rcnn.validate.stages import BORDERLINE_SHARE, StageError, compare_stages

log = logging.getLogger(__name__)


class Contender:
    """One side of a comparison. Its stages are opened only when needed, since for an engine that is a second build."""

    def __init__(self, path: Path, open_backend: Callable[[bool], Backend]) -> None:
        self.path, self._open = path, open_backend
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


@dataclass
class Comparison:
    reference: Path
    candidate: Path
    verdict: str = "inconclusive"  # or "pass", or "fail"
    images: int = 0
    agreeing: int = 0  # detections
    borderline: int = 0  # that differ by a close call
    differing: int = 0
    box_error: float = 0.0  # the largest, in pixels of the network's input, on images with no close call
    score_error: float = 0.0
    image: str | None = None  # the one that `stages` come from: the first that differs, if any does
    stage: str | None = None  # the first that parts
    stages: list[StageError] = field(default_factory=list)
    settings: list[str] = field(default_factory=list)  # those in which the two differ

    @property
    def summary(self) -> str:
        total = self.agreeing + self.borderline + self.differing
        errors = f"{self.box_error:.2g} px and {self.score_error:.2g} in score"
        if self.verdict == "pass":
            excused = f" ({self.borderline} more borderline)" if self.borderline else ""
            return f"{self.agreeing} detections on {self.images} images agree to {errors}{excused}."
        if self.verdict == "inconclusive":
            return f"Neither model clearly finds anything in {self.images} images. Give --data with objects in it."
        if not self.differing:
            return f"{self.borderline} of {total} detections are borderline, and only {BORDERLINE_SHARE:.0%} may be."
        place = f" They first part at: {self.stage}, on {self.image}." if self.stage else ""
        settings = f" Their settings differ: {'; '.join(self.settings)}." if self.settings else ""
        return f"{self.differing} of {total} detections on {self.images} images differ.{place}{settings}"

    def add(self, result: Match, borderline: bool) -> None:
        self.images += 1
        self.agreeing += result.agreeing
        if borderline:
            self.borderline += result.differing
        else:
            self.differing += result.differing
            self.box_error = max(self.box_error, result.box_error)
            self.score_error = max(self.score_error, result.score_error)


def compare(
    reference: Contender,
    candidate: Contender,
    images: Sequence[ImageSource],
    read_stages: bool = False,
    progress: Progress = silent,
) -> Comparison:
    """Give both the same padded pixels, and match what they find. `read_stages` reports the stages even on a pass."""
    with closing(reference), closing(candidate):
        expected, actual = reference.backend().description, candidate.backend().description
        result = Comparison(reference.path, candidate.path, settings=_differences(expected, actual))
        resize, sizes = _shared_input(reference, candidate)
        prepared = prefetch(partial(prepare, resize=resize, input_sizes=sizes), images)
        for source, image in zip(images, tracked(prepared, len(images), "Comparing", progress), strict=True):
            name = str(source) if isinstance(source, str | Path) else f"image {result.images + 1}"
            if read_stages and not result.images:
                result.image, result.stages = name, _stage_errors(reference, candidate, image)
            found = reference.detect(image), _in_classes(candidate.detect(image), expected.classes)
            matched = match(*found)
            borderline = False
            if matched.differing and not result.differing:  # after one fault, the verdict needs no more evidence
                borderline = _judge(reference, candidate, image, found, name, result)
            result.add(matched, borderline)

    if result.differing or result.borderline > max(1, BORDERLINE_SHARE * (result.agreeing + result.borderline)):
        result.verdict = "fail"
    elif result.agreeing:
        result.verdict = "pass"
    return result


def _judge(
    reference: Contender,
    candidate: Contender,
    image: Prepared,
    found: tuple[Detections, Detections],
    name: str,
    result: Comparison,
) -> bool:
    """Whether an image's differences are close calls. If they are not, `result` is told where they begin."""
    config, size = reference.backend().description.config, image.pixels.shape[:2]
    try:
        first = infer(reference.backend(stages=True), [image])
        if all(could_follow(side, first, config, size) for side in found):
            return True
        second = infer(candidate.backend(stages=True), [image])
    except UserError as error:
        log.warning("The stages cannot be read. %s", error)
        return False
    errors = compare_stages(first, second, config)
    parted = next((error.stage for error in errors if not error.agrees), None)
    flipped = any(error.error for error in errors if error.stage == "proposals")
    sides = zip(found, (first, second), strict=True)
    if flipped and not parted and all(could_follow(side, own, config, size) for side, own in sides):
        return True  # the close call was among the proposals
    result.image, result.stage, result.stages = name, parted or "detections", errors
    return False


def _stage_errors(reference: Contender, candidate: Contender, image: Prepared) -> list[StageError]:
    first, second = (infer(side.backend(stages=True), [image]) for side in (reference, candidate))
    return compare_stages(first, second, reference.backend().description.config)


def _shared_input(reference: Contender, candidate: Contender) -> tuple[Resize, tuple[Size, ...]]:
    """The resize rule and input sizes that suit both: those of the stricter side."""
    sides = (candidate.backend(), reference.backend())
    strict = [side for side in sides if side.input_sizes]
    if not strict:
        return sides[0].description.config.resize, ()
    sizes = set.intersection(*(set(side.input_sizes) for side in strict))
    resize = min(strict, key=lambda side: len(side.input_sizes)).description.config.resize
    if not resize.covering_sizes <= sizes:
        raise UserError(
            f"{reference.path} takes inputs of {list(sides[1].input_sizes)} and {candidate.path} of "
            f"{list(sides[0].input_sizes)}, so they cannot see the same pixels. Compare each with the checkpoint."
        )
    return resize, tuple(sorted(sizes))


def _in_classes(found: Detections, classes: tuple[str, ...]) -> Detections:
    """A name that both sides have means the same class on both. A class that was renamed keeps its number."""
    if found.classes == classes:
        return found
    numbers = {name: number for number, name in enumerate(classes)}
    mapping = np.array([numbers.get(name, number) for number, name in enumerate(found.classes)], np.int32)
    return replace(found, labels=mapping[found.labels], classes=classes)


def _differences(first: Description, second: Description) -> list[str]:
    pairs = {
        item.name: (getattr(first.config, item.name), getattr(second.config, item.name))
        for item in fields(first.config)
    }
    listed = [f"{name} {a} against {b}" for name, (a, b) in pairs.items() if a != b and name != "resize"]
    return listed + ["class names"] * (first.classes != second.classes)
