"""Do two forms of a model find the same objects? And if not, where do they part?"""

import logging
from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, fields, replace

import numpy as np

from deploy_rcnn.description import Description
from deploy_rcnn.detections import Detections
from deploy_rcnn.errors import UserError
from deploy_rcnn.preprocess import ImageSource
from deploy_rcnn.progress import Progress, silent, step, tracked
from deploy_rcnn.validate.close_calls import find_excuse
from deploy_rcnn.validate.comparison import Comparison
from deploy_rcnn.validate.contenders import Case, Contender, rules_differ, shared_cases
from deploy_rcnn.validate.diagnosis import Diagnosis, diagnose
from deploy_rcnn.validate.matching import in_classes, match, match_loosely
from deploy_rcnn.validate.tolerances import TOLERANCES, coarser

log = logging.getLogger(__name__)

LOOSELY_NEAR = 0.2


@dataclass(frozen=True)
class Outcome:
    """Both sides' detections, in the pixels of `case.image`."""

    case: Case
    reference: Detections
    candidate: Detections
    differing: int
    error: float


Watcher = Callable[[Outcome], None]


def compare(
    reference: Contender,
    candidate: Contender,
    images: Sequence[ImageSource],
    read_stages: bool = False,
    progress: Progress = silent,
    watch: Watcher | None = None,
) -> Comparison:
    """Give both the same padded pixels, and match what they find. `read_stages` reports the stages even on a pass."""
    with closing(reference), closing(candidate):
        cases = tracked(shared_cases(reference, candidate, images), len(images), "Comparing", progress)
        return compare_cases(reference, candidate, cases, read_stages, progress, watch)


def compare_cases(
    reference: Contender,
    candidate: Contender,
    cases: Iterable[Case],
    read_stages: bool,
    progress: Progress,
    watch: Watcher | None,
) -> Comparison:
    expected = reference.backend().description
    actual = candidate.backend().description
    precision = coarser(expected.precision, actual.precision)
    result = Comparison(reference.path, candidate.path, precision, settings=_differences(expected, actual))
    box_errors = array("f")
    score_errors = array("f")
    telling = None
    for case in cases:
        own = case.candidates_own or case.image
        first = reference.detect(case.image)
        second = in_classes(candidate.detect(own), expected.classes)
        if case.candidates_own:
            second = replace(second, boxes=case.image.to_network(own.to_original(second.boxes)))
        if precision == "fp32":
            matched = match(first, second)
            # After one fault, the verdict needs no more evidence.
            in_doubt = matched.differing and not result.differing and not case.candidates_own
            excuse = find_excuse(reference, candidate, case.image, (first, second)) if in_doubt else None
            result.add(matched, excuse)
            outcome = Outcome(case, first, second, 0 if excuse else matched.differing, matched.box_error)
        else:
            cuts = (found.scores[-1] if found.full else expected.config.score_threshold for found in (first, second))
            loose = match_loosely(first, second, LOOSELY_NEAR, max(cuts) + TOLERANCES[precision].margin)
            shares = (loose.box_errors / loose.sides)[loose.clear]
            box_errors.extend(shares)
            score_errors.extend(loose.score_errors[loose.clear])
            result.agreeing = len(box_errors)
            result.differing = result.differing + loose.unpaired
            outcome = Outcome(case, first, second, loose.unpaired, float(shares.sum()))
        result.images += 1
        if telling is None or (outcome.differing, outcome.error) > (telling.differing, telling.error):
            telling = outcome
        if watch:
            watch(outcome)
    if box_errors:
        result.box_error = float(np.median(box_errors))
        result.score_error = float(np.median(score_errors))
    result.decide()

    if telling:
        _look_into(result, reference, candidate, telling.case, read_stages, progress)
    return result


def _look_into(
    result: Comparison, reference: Contender, candidate: Contender, case: Case, read_stages: bool, progress: Progress
) -> None:
    """Add to `result` what the stages show on its worst image."""
    precision = result.precision
    failed = result.verdict == "fail" and (result.differing > 0 or precision != "fp32")
    # Loose tolerances could hide a faulty op, so below FP32 the ops are also tried one by one.
    to_be_sure = precision != "fp32" and result.verdict == "pass" and reference.cheap_stages and candidate.cheap_stages
    if failed and case.candidates_own:
        result.take(Diagnosis(stage="input", cause="resizing"), case.name)
    elif failed or read_stages or to_be_sure:
        try:
            with step("Reading the stages", progress):
                sides = reference.backend(stages=True), candidate.backend(stages=True)
                result.take(diagnose(*sides, case.image, precision, failed), case.name)
        except UserError as error:
            if read_stages:
                raise
            log.warning("The stages cannot be read. %s", error)


def _differences(first: Description, second: Description) -> list[str]:
    pairs = {
        item.name: (getattr(first.config, item.name), getattr(second.config, item.name))
        for item in fields(first.config)
        if item.name != "resize" or rules_differ(first.config.resize, second.config.resize)
    }
    listed = [f"{name} {a} against {b}" for name, (a, b) in pairs.items() if a != b]
    return listed if first.classes == second.classes else [*listed, "class names"]
