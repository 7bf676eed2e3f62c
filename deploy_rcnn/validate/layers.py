"""Comparing two forms of a model layer by layer."""

import math

import numpy as np

from deploy_rcnn import contract
from deploy_rcnn.runtime.backend import Arrays


def layer_outputs(tensors: Arrays) -> Arrays:
    return {name.removeprefix(contract.LAYER): x for name, x in tensors.items() if name.startswith(contract.LAYER)}


def rms_error(reference: np.ndarray, candidate: np.ndarray) -> float:
    """The root mean square of the difference, over that of the reference."""
    if reference.shape != candidate.shape or not np.isfinite(candidate).all():
        return math.inf
    first = reference.astype(np.float32, copy=False)
    second = candidate.astype(np.float32, copy=False)
    return math.sqrt(np.square(first - second).sum(dtype=float) / max(np.square(first).sum(dtype=float), 1e-30))


def layer_errors(reference: Arrays, candidate: Arrays) -> dict[str, float]:
    """For the layers that both show, in the order in which the reference ran them."""
    theirs = layer_outputs(candidate)
    return {name: rms_error(x, theirs[name]) for name, x in layer_outputs(reference).items() if name in theirs}


def added_errors(errors: dict[str, float]) -> dict[str, float]:
    """How far each layer's error passes the worst before it."""
    worst = np.maximum.accumulate([0, *errors.values()])
    return {
        name: float(error - before) if error > before else 0.0
        for (name, error), before in zip(errors.items(), worst, strict=False)
    }
