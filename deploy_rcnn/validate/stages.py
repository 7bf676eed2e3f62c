"""Comparing two models' stages on one image."""

import math
from dataclasses import dataclass

import numpy as np

from deploy_rcnn import contract
from deploy_rcnn.config import ModelConfig
from deploy_rcnn.runtime.backend import Arrays
from deploy_rcnn.validate.layers import rms_error
from deploy_rcnn.validate.matching import BOX_TOLERANCE, distances, pair_up
from deploy_rcnn.validate.tolerances import BORDERLINE_SHARE, TOLERANCES

DENSE_STAGES = ("pyramid", "objectness and deltas", "head outputs")


@dataclass(frozen=True)
class StageError:
    stage: str
    error: float
    tolerance: float

    @property
    def agrees(self) -> bool:
        return self.error <= self.tolerance


def real_proposals(stages: Arrays) -> np.ndarray:
    return stages[contract.PROPOSALS][0, : stages[contract.PROPOSAL_COUNT].item()]


def class_scores(logits: np.ndarray) -> np.ndarray:
    """[..., C] from [..., C + 1]: the softmax, without the background."""
    return np.exp(logits - np.logaddexp.reduce(logits, -1, keepdims=True))[..., :-1]


def levels_of(boxes: np.ndarray, config: ModelConfig) -> np.ndarray:
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    return np.searchsorted(np.array(config.level_areas, np.float32), areas, "right") - 1


def compare_stages(
    reference: Arrays, candidate: Arrays, config: ModelConfig, precision: str = "fp32", fed: bool = False
) -> list[StageError]:
    """The error of each stage that the reference shows, in order.

    `fed` says that each of the candidate's stages started from the reference's tensors. If not, only the rows of
    proposals that both sides have are compared after them.
    """
    first = real_proposals(reference)
    second = real_proposals(candidate)
    allowed = TOLERANCES[precision]
    table = distances(first, second)
    pairs = pair_up(table, (table <= BOX_TOLERANCE) & (levels_of(first, config)[:, None] == levels_of(second, config)))
    rows = (np.arange(len(first)),) * 2 if fed else pairs
    most = max(len(first), len(second), 1)
    # The box head gets the room of the crops, since left to itself it starts from proposals that differ a little.
    tolerances = {"crops": allowed.crops, "head outputs": max(allowed.dense, allowed.crops)}
    measure = _largest_error if precision == "fp32" else rms_error

    errors = []
    for stage, names in contract.stage_tensors(len(config.anchor_sizes)).items():
        tolerance = tolerances.get(stage, allowed.dense)
        if not set(names) <= set(reference):
            continue
        if stage == "proposals":
            error = (max(len(first), len(second)) - len(pairs[0])) / most
            tolerance = max(BORDERLINE_SHARE, min(1 / most, 0.1))  # one flip, where there are few
        elif not set(names) <= set(candidate):
            error = math.inf
        elif stage in tolerances:
            error = max(measure(reference[n][0, rows[0]], candidate[n][0, rows[1]]) for n in names)
        else:
            error = max(measure(reference[name], candidate[name]) for name in names)
        errors.append(StageError(stage, error, tolerance))
    return errors


def _largest_error(reference: np.ndarray, candidate: np.ndarray) -> float:
    """The largest difference, over the largest value."""
    if reference.shape != candidate.shape or not (np.isfinite(reference).all() and np.isfinite(candidate).all()):
        return math.inf
    return float(np.abs(reference - candidate).max(initial=0) / np.abs(reference).max(initial=1e-12))
