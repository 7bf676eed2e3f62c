"""Why two FP32 results differ on an image: by a tie, by a borderline case, or by a fault."""

import logging
from contextlib import suppress
from typing import Literal

import numpy as np

from deploy_rcnn import contract
from deploy_rcnn.detections import Detections
from deploy_rcnn.errors import UserError
from deploy_rcnn.preprocess import Prepared
from deploy_rcnn.runtime.backend import Arrays, Backend
from deploy_rcnn.runtime.pipeline import infer, named_inputs
from deploy_rcnn.validate.borderline import could_follow
from deploy_rcnn.validate.causes import Scene
from deploy_rcnn.validate.contenders import Contender
from deploy_rcnn.validate.stages import compare_stages

log = logging.getLogger(__name__)

Excuse = Literal["tie", "borderline", "undecidable"]
EQUAL_LOGITS = 1e-6  # of the largest: a few steps of FP32


def find_excuse(
    reference: Contender, candidate: Contender, image: Prepared, found: tuple[Detections, Detections]
) -> Excuse | None:
    """None for a fault. `found` has the reference's detections and the candidate's."""
    config = reference.backend().description.config
    size = image.pixels.shape[:2]

    def follow(stages: tuple[Arrays, Arrays], only_ties: bool = False) -> bool:
        return all(could_follow(side, own, config, size, only_ties) for side, own in zip(found, stages, strict=True))

    try:
        first = infer(reference.backend(stages=True), [image])
        if follow((first, first)):
            return "tie" if follow((first, first), only_ties=True) else "borderline"
        second = infer(candidate.backend(stages=True), [image])
    except UserError as error:
        log.warning("The stages cannot be read. %s", error)
        return None
    # Or the close call was among the proposals.
    errors = {error.stage: error for error in compare_stages(first, second, config)}
    proposals = errors.pop("proposals")
    if not (proposals.error and all(error.agrees for error in errors.values()) and follow((first, second))):
        return None
    if follow((first, second), only_ties=True) and _same_when_fed(reference, candidate, image, first, second):
        return "tie"
    if proposals.agrees:
        return "borderline"
    # Another framework breaks ties in its own way, and a saved reference has no objectness to feed the candidate.
    is_opaque = type(reference.backend(stages=True)).probe is Backend.probe
    return "undecidable" if is_opaque and _best_anchors_tie(second, config.proposals_per_level) else None


def _best_anchors_tie(stages: Arrays, count: int) -> bool:
    """Whether most of the `count` best have the same objectness as the next."""
    best = np.sort(stages[contract.OBJECTNESS][0])[-count - 1 :]
    return bool(np.median(np.diff(best)) <= EQUAL_LOGITS * np.abs(best).max())


def _same_when_fed(reference: Contender, candidate: Contender, image: Prepared, first: Arrays, second: Arrays) -> bool:
    """Whether each of the candidate's stages gives the reference's output from the reference's input.

    If it then picks the very same proposals, its own differ only because rounding has ordered equal scores otherwise.
    """
    with suppress(UserError):  # a saved reference has too few stages
        sides = reference.backend(stages=True), candidate.backend(stages=True)
        scene = Scene.of(*sides, named_inputs([image]), first, second)
        errors = compare_stages(first, scene.actual, scene.config, fed=True)
        return all(x.error == 0 if x.stage == "proposals" else x.agrees for x in errors) and scene.detects_rightly()
    return False
