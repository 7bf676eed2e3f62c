"""Finding where two forms of a model part, and why.

Each of the candidate's stages is given the reference's input, so that one fault does not blur all that follows.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass, field

from deploy_rcnn.errors import UserError
from deploy_rcnn.preprocess import Prepared
from deploy_rcnn.runtime.backend import Backend
from deploy_rcnn.runtime.pipeline import infer, named_inputs
from deploy_rcnn.validate.causes import Scene
from deploy_rcnn.validate.stages import DENSE_STAGES, StageError, compare_stages

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Diagnosis:
    stages: list[StageError] = field(default_factory=list)
    stage: str | None = None  # the first that parts
    layer: str | None = None  # within a dense stage
    cause: str | None = None  # the likely one: a key of `causes.EXPLANATIONS`


def diagnose(reference: Backend, candidate: Backend, image: Prepared, precision: str, failed: bool) -> Diagnosis:
    """Both backends show their stages. `failed` says that their detections are known to differ."""
    config = reference.description.config
    expected, alone = infer(reference, [image]), infer(candidate, [image])
    try:
        scene = Scene.of(reference, candidate, named_inputs([image]), expected, alone)
    except UserError as error:
        log.warning("The stages are compared as they come, not one by one. %s", error)
        errors = compare_stages(expected, alone, config, precision)
        parted = next((error.stage for error in errors if not error.agrees), "detections")
        return Diagnosis(errors, parted if failed else None)

    errors = compare_stages(expected, scene.actual, config, precision, fed=True)
    parted_stages = [error.stage for error in errors if not error.agrees]
    if not scene.detects_rightly():
        parted_stages.append("detections")
    if not failed:  # how much a dense stage may lose is for the detections to say; the ops are exact in any precision
        parted_stages = [stage for stage in parted_stages if stage not in DENSE_STAGES and precision != "fp32"]
    elif not parted_stages and precision != "fp32":
        dense = (error for error in errors if error.stage in DENSE_STAGES)
        parted_stages = [max(dense, key=lambda error: error.error).stage]
    if not parted_stages:
        return Diagnosis(errors, "detections" if failed else None)
    if parted_stages[0] in DENSE_STAGES:
        with suppress(UserError):  # another framework's model does not show our layers
            scene.expected.update(reference.probe(scene.inputs))
    return Diagnosis(errors, parted_stages[0], *scene.explain(parted_stages[0], precision))
