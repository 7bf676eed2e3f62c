"""What a run decides from its data before the first step."""

import logging
import math

import numpy as np

from deploy_rcnn.data import Dataset, Sample
from deploy_rcnn.errors import UserError
from deploy_rcnn.folders import spread
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.preprocess import decoding_problems

log = logging.getLogger(__name__)

VALIDATION_SHARE = 0.15
MAX_HELD_OUT = 1000
MAX_VALIDATED = 2000


def split(dataset: Dataset, seed: int) -> tuple[list[Sample], list[Sample]]:
    """Images to train on and to validate on. With no labelled validation split, a seeded part is held out."""
    held = {name: dataset.splits.get(name, []) for name in ("val", "test")}
    if all(sample.crowd.all() for sample in held["val"]):
        held["val"] = []
    unseen = {sample.image for samples in held.values() for sample in samples}
    training = dataset.splits.get("train") or [sample for sample in dataset.samples if sample.image not in unseen]
    training = training or held.pop("val") or held["test"]  # one file, whose name happens to say val or test
    labelled = [sample for sample in training if not sample.crowd.all()]
    if len(labelled) < (1 if held.get("val") else 2):
        raise UserError(f"{dataset.path} needs at least two images with boxes: one to train on, one to validate on.")
    if held.get("val"):
        return training, _readable(spread(held["val"], MAX_VALIDATED))
    count = min(MAX_HELD_OUT, math.ceil(VALIDATION_SHARE * len(labelled)))
    order = np.random.default_rng(seed).permutation(len(labelled))
    validation = {labelled[index]: None for index in sorted(order[:count])}
    log.info("There is no validation split, so %d of the %d training images are held out.", count, len(training))
    return [sample for sample in training if sample not in validation], _readable(list(validation))


def _readable(validation: list[Sample]) -> list[Sample]:
    """A file that is cut short should not end the run at its first validation."""
    kept = []
    for sample, problem in zip(validation, decoding_problems(sample.image for sample in validation), strict=True):
        if problem:
            log.warning("%s It is left out of validation.", problem)
        else:
            kept.append(sample)
    return kept


def inherit(model: FasterRCNN, trained: FasterRCNN) -> None:
    """Take a trained model's weights. A class of the same name keeps its outputs, and a new class starts afresh."""
    state, fresh = trained.state_dict(), model.state_dict()
    old, new = trained.description.classes, model.description.classes
    pairs = [(row, old.index(name)) for row, name in enumerate(new) if name in old]
    for layer, rows, width in (("logits", [*pairs, (len(new), len(old))], 1), ("deltas", pairs, 4)):
        for name in (f"box_head.{layer}.weight", f"box_head.{layer}.bias"):
            for ours, theirs in rows if pairs else ():  # with no class in common, the old background means nothing
                fresh[name][ours * width : (ours + 1) * width] = state[name][theirs * width : (theirs + 1) * width]
            state[name] = fresh[name]
    model.load_state_dict(state)
    log.info("%d of the %d classes are known to the model that training starts from.", len(pairs), len(new))
