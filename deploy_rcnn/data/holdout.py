"""The images that a run trains on and those that it holds out, and the file that records them."""

import json
import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from deploy_rcnn.data.copies import find_copies
from deploy_rcnn.data.dataset import Dataset, Sample
from deploy_rcnn.data.documents import checked, read_json
from deploy_rcnn.errors import UserError
from deploy_rcnn.folders import spread
from deploy_rcnn.preprocess import decoding_problems

log = logging.getLogger(__name__)

VALIDATION_SHARE = 0.15
MAX_HELD_OUT = 1000
MAX_VALIDATED = 2000


class _Stored(msgspec.Struct):
    """Paths start at the data set's folder."""

    train: list[str]
    val: list[str]


def training_split(dataset: Dataset, seed: int, stored: Path | None = None) -> tuple[list[Sample], list[Sample]]:
    """Images to train on and to validate on. With no labelled validation split, a seeded part is held out.

    Args:
        stored: the split file of a run that is resumed. It decides, if the data still has its images.
    """
    found = _as_stored(dataset, stored) if stored and stored.is_file() else None
    training, validation = found or _new_split(dataset, seed)
    return training, _readable(validation)


def split_json(dataset: Dataset, training: Sequence[Sample], validation: Sequence[Sample]) -> bytes:
    root = _root(dataset.path)
    parts = {"train": training, "val": validation}
    names = {name: [os.path.relpath(sample.image, root) for sample in samples] for name, samples in parts.items()}
    return json.dumps(names, indent=1).encode()


def not_trained_on(samples: list[Sample], data: Path, stored: Path, trained_data: Path) -> list[Sample]:
    """Those of `samples`, from `data`, that are neither a run's training images nor copies of them.

    Args:
        stored: the run's split file.
        trained_data: where the run's data was. An image that is no longer there is looked for in `data`.
    """
    then, now = _root(trained_data), _root(data)
    trained = [then / name if (then / name).exists() else now / name for name in _read(stored).train]
    whole = {os.path.abspath(image) for image in trained}  # noqa: PTH100 (no file is touched)
    others = [sample for sample in samples if os.path.abspath(sample.image) not in whole]  # noqa: PTH100
    copies = find_copies((sample.image for sample in others), trained)
    return [sample for sample in others if sample.image not in copies]


def _root(data: Path) -> Path:
    return data if data.is_dir() else data.parent


def _read(stored: Path) -> _Stored:
    return checked(read_json(stored), _Stored, stored, "split")


def _as_stored(dataset: Dataset, stored: Path) -> tuple[list[Sample], list[Sample]] | None:
    names, root = _read(stored), _root(dataset.path)
    by_name = {os.path.relpath(sample.image, root): sample for sample in dataset.samples}
    validation = [by_name[name] for name in names.val if name in by_name]
    if not validation or not by_name.keys() >= set(names.train):
        return None
    known = {*names.train, *names.val}
    if added := [x.image for x in dataset.for_training if os.path.relpath(x.image, root) not in known]:
        log.warning("The run keeps the split in %s, so %d images are unused, such as %s.", stored, len(added), added[0])
    return [by_name[name] for name in names.train], validation


def _labelled(samples: Sequence[Sample]) -> list[Sample]:
    return [sample for sample in samples if not sample.crowd.all()]


def _new_split(dataset: Dataset, seed: int) -> tuple[list[Sample], list[Sample]]:
    training, given = dataset.for_training, dataset.splits.get("val", [])
    labelled = _labelled(training)
    if labelled and given is not training and _labelled(given):
        return training, spread(given, MAX_VALIDATED)
    count = min(MAX_HELD_OUT, math.ceil(VALIDATION_SHARE * len(labelled)))
    order = np.random.default_rng(seed).permutation(len(labelled))
    validation = {labelled[index]: None for index in sorted(order[:count])}
    rest = [sample for sample in training if sample not in validation]
    copies = find_copies((sample.image for sample in rest), (sample.image for sample in validation))
    rest = [sample for sample in rest if sample.image not in copies]
    if not _labelled(rest):
        raise UserError(
            f"{dataset.path} needs at least two images with boxes that are not copies of each other: one to train on, "
            "one to validate on."
        )
    log.info("There is no validation split, so %d of the %d training images are held out.", count, len(training))
    if copies:
        log.warning("%d copies of held-out images are not trained on, such as %s.", len(copies), next(iter(copies)))
    return rest, list(validation)


def _readable(validation: list[Sample]) -> list[Sample]:
    """A file that is cut short should not end the run at its first validation."""
    kept = []
    for sample, problem in zip(validation, decoding_problems(sample.image for sample in validation), strict=True):
        if problem:
            log.warning("%s It is left out of validation.", problem)
        else:
            kept.append(sample)
    return kept
