"""What a run decides from its data before the first step."""

import logging
import math
from dataclasses import replace

import numpy as np

from deploy_rcnn.config import MAX_ROWS, ModelConfig
from deploy_rcnn.data import Dataset, Sample
from deploy_rcnn.description import Description
from deploy_rcnn.errors import UserError

log = logging.getLogger(__name__)

VALIDATION_SHARE, MAX_HELD_OUT = 0.15, 1000
DEFAULT_STEPS, MIN_EPOCHS, MAX_EPOCHS = 3000, 12, 100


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
        return training, held["val"]
    count = min(MAX_HELD_OUT, math.ceil(VALIDATION_SHARE * len(labelled)))
    order = np.random.default_rng(seed).permutation(len(labelled))
    validation = {labelled[index]: None for index in sorted(order[:count])}
    log.info("There is no validation split, so %d of the %d training images are held out.", count, len(training))
    return [sample for sample in training if sample not in validation], list(validation)


def describe(config: ModelConfig, dataset: Dataset, training: list[Sample]) -> Description:
    """The model to train: with room for half again the most crowded image's objects, and two proposals for each."""
    room = min(MAX_ROWS // 2, 50 * math.ceil(1.5 * max(len(sample.boxes) for sample in training) / 50))
    if room > config.max_detections:
        config = config.adjusted(max_detections=room, proposals=max(config.proposals, 2 * room))
        config = replace(config, proposals_per_level=min(MAX_ROWS, max(config.proposals_per_level, 4 * room)))
    usual = config.resize.usual_input_size(sample.size for sample in training)
    return Description(config, dataset.classes, dataset.category_ids, usual)


def default_epochs(steps_per_epoch: int) -> int:
    return min(MAX_EPOCHS, max(MIN_EPOCHS, round(DEFAULT_STEPS / steps_per_epoch)))
