"""The checks that turn what a reader found into a data set."""

import math
import unicodedata
from collections import defaultdict
from pathlib import Path

import numpy as np

from deploy_rcnn.config import MAX_CLASSES
from deploy_rcnn.data.dataset import Dataset, Sample
from deploy_rcnn.data.overlaps import one_record_an_image, placing_the_unsplit, without_copies
from deploy_rcnn.data.records import Annotations, Record
from deploy_rcnn.errors import UserError
from deploy_rcnn.preprocess import upright_size

MAX_BOXES = 50_000  # an image
ROUNDING = 0.5  # pixels: a box that sticks out by less is clipped without a word
# A class is rare with fewer training boxes than this, where the data has many times as many.
RARE_BOXES = 10
RARE_RATIO = 200


def assemble(path: Path, format_name: str, annotations: Annotations) -> Dataset:
    names, classes = _classes(annotations)
    if len(names) > MAX_CLASSES:
        raise UserError(f"{path} has {len(names)} classes, and the limit is {MAX_CLASSES}.")
    if crowded := next((record for record in annotations.records if len(record.labels) > MAX_BOXES), None):
        raise UserError(f"{crowded.source} has {len(crowded.labels)} boxes on one image, and the limit is {MAX_BOXES}.")
    splits = defaultdict(list)
    problems = list(annotations.problems)
    problems += [
        f"{file}: {n} of its shapes ({kind}) give no box: dropped." for (file, kind), n in annotations.skipped.items()
    ]
    for record in placing_the_unsplit(one_record_an_image(annotations.records, problems), problems):
        try:
            sample = _checked(record, classes, problems)
        except UserError as error:
            problems.append(f"{error} The image is left out.")
        else:
            splits[record.split].append(sample)
    distinct = without_copies(splits, problems)
    samples = [sample for own in distinct.values() for sample in own]
    if not any(len(sample.boxes) for sample in samples):
        cause = f" The first of {len(problems)} problems: {problems[0]}" if problems else ""
        raise UserError(f"{path} has no image with a usable box.{cause}")
    if all(sample.crowd.all() for sample in samples):
        raise UserError(
            f"Every annotation in {path} has iscrowd 1, which marks a region to ignore. CVAT writes that for masks. "
            "Set iscrowd to 0."
        )
    if all(sample.boxes.max(initial=0) <= 1.5 for sample in samples):
        raise UserError(f"The boxes of {path} all lie in the first pixel, so they seem to be in shares. Give pixels.")
    problems += _rare_classes(names, distinct)
    ids = tuple(annotations.categories[name] for name in names)
    return Dataset(path, tuple(names), ids, distinct, problems, format_name, annotations.split_ids)


def _classes(annotations: Annotations) -> tuple[list[str], dict[str, int]]:
    """The names, and each spelling's index. An accent that is stored apart from its letter makes no new name."""
    names: list[str] = []
    same: dict[str, int] = {}
    alike: dict[str, str] = {}
    classes = {}
    for name in annotations.categories:
        classes[name] = same.setdefault(unicodedata.normalize("NFC", name), len(names))
        if classes[name] == len(names):
            names.append(name)
            if (other := alike.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)) != name:
                annotations.problems.append(f"'{other}' and '{name}' are two classes. If they are one, rename either.")
    return names, classes


def _checked(record: Record, classes: dict[str, int], problems: list[str]) -> Sample:
    height, width = size = upright_size(record.image)
    if all(record.stated_size) and record.stated_size != size:
        raise UserError(
            f"{record.source} says that {record.image.name} is {record.stated_size[1]} wide and "
            f"{record.stated_size[0]} high, but shown upright it is {width} by {height}: its boxes may be for another "
            "version of the picture."
        )
    boxes, kept = [], []
    for label in record.labels:
        x1, y1, x2, y2 = label.box
        if record.in_shares:
            x1, y1, x2, y2 = x1 * width, y1 * height, x2 * width, y2 * height
        box = (x1, y1, x2, y2)
        if not (0 <= x1 < x2 <= width and 0 <= y1 < y2 <= height):
            x1, x2 = sorted((x1, x2))
            y1, y2 = sorted((y1, y2))
            corners = ", ".join(f"{value:g}" for value in box)
            inside = (max(x1, 0), max(y1, 0), min(x2, width), min(y2, height))
            usable = math.isfinite(sum(box)) and inside[0] < inside[2] and inside[1] < inside[3]
            if not usable or max(-x1, -y1, x2 - width, y2 - height) >= ROUNDING:
                fault = "reaches outside the image: clipped" if usable else "has no area in the image: dropped"
                problems.append(f"{record.source}: the {label.name} box [{corners}] of {record.image.name} {fault}.")
            if not usable:
                continue
            box = inside
        boxes.append(box)
        kept.append(label)
    areas = [
        x.area if x.area and 0 < x.area < math.inf else (b[2] - b[0]) * (b[3] - b[1])
        for x, b in zip(kept, boxes, strict=True)
    ]
    return Sample(
        record.image,
        size,
        np.array(boxes, np.float64).reshape(-1, 4),
        np.array([classes[label.name] for label in kept], np.int64),
        np.array([label.crowd for label in kept], bool),
        np.array(areas, float),
        record.image_id,
    )


def _rare_classes(names: list[str], splits: dict[str, list[Sample]]) -> list[str]:
    counts = [np.bincount(np.concatenate([x.labels for x in own]), minlength=len(names)) for own in splits.values()]
    training, total = counts[0], counts[0].sum()
    rare = (np.sum(counts, 0) > 0) & (training < RARE_BOXES) & (training.clip(1) * RARE_RATIO <= total)
    return [
        f"The class '{names[label]}' has {training[label]} of the {total} boxes to train on, which is too few to "
        "learn it. If it is a misspelling, rename it; or else label more."
        for label in np.flatnonzero(rare)
    ]
