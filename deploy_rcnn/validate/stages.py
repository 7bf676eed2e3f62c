"""Comparing two models' stages on one image."""

import math
from dataclasses import dataclass

import numpy as np

from deploy_rcnn import contract
from deploy_rcnn.config import ModelConfig
from deploy_rcnn.runtime.backend import Arrays
from deploy_rcnn.validate.matching import BOX_TOLERANCE, distances, pair_up

BORDERLINE_SHARE = 0.02

# For proposals, the share without a partner. For the rest, the largest difference over the largest value. Crops and
# head outputs get more room, since they start from proposals that already differ a little.
TOLERANCES = {
    "pyramid": 1e-4,
    "objectness and deltas": 1e-4,
    "proposals": BORDERLINE_SHARE,
    "crops": 1e-3,
    "head outputs": 1e-3,
}


@dataclass(frozen=True)
class StageError:
    stage: str
    error: float
    tolerance: float

    @property
    def agrees(self) -> bool:
        return self.error <= self.tolerance


def compare_stages(reference: Arrays, candidate: Arrays, config: ModelConfig) -> list[StageError]:
    """Each stage's error, in order. After the proposals, only rows that both sides have are compared."""
    first, second = (x[contract.PROPOSALS][0, : x[contract.PROPOSAL_COUNT].item()] for x in (reference, candidate))
    table = distances(first, second)
    same_level = _levels(first, config)[:, None] == _levels(second, config)
    rows = pair_up(table, (table <= BOX_TOLERANCE) & same_level)
    most = max(len(first), len(second), 1)

    errors = []
    for stage, names in contract.stage_tensors(len(config.anchor_sizes)).items():
        tolerance = TOLERANCES[stage]
        if stage == "proposals":
            error = (max(len(first), len(second)) - len(rows[0])) / most
            tolerance = max(tolerance, min(1 / most, 0.1))  # one flip, where there are few
        elif not set(names) <= set(candidate):
            error = math.inf
        elif stage in ("crops", "head outputs"):
            error = max(_relative_error(reference[n][0, rows[0]], candidate[n][0, rows[1]]) for n in names)
        else:
            error = max(_relative_error(reference[name], candidate[name]) for name in names)
        errors.append(StageError(stage, error, tolerance))
    return errors


def _levels(boxes: np.ndarray, config: ModelConfig) -> np.ndarray:
    return np.searchsorted(np.array(config.level_areas, np.float32), (boxes[:, 2:] - boxes[:, :2]).prod(1), "right")


def _relative_error(reference: np.ndarray, candidate: np.ndarray) -> float:
    if reference.shape != candidate.shape or not (np.isfinite(reference).all() and np.isfinite(candidate).all()):
        return math.inf
    return float(np.abs(reference - candidate).max(initial=0) / np.abs(reference).max(initial=1e-12))
