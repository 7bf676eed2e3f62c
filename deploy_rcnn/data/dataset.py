"""A data set, and the checks that turn any reader's records into one."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from deploy_rcnn.config import Size
from deploy_rcnn.errors import UserError
from deploy_rcnn.preprocess import upright_size

UNSPLIT = "all"
_SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


def split_named_in(*names: str) -> str:
    """The split that the first telling name speaks of, as in `instances_val2017`."""
    words = (word for name in names for word in re.findall("[a-z]+", name.lower()))
    return next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), UNSPLIT)


@dataclass(frozen=True)
class Label:
    name: str
    box: tuple[float, ...]  # x1, y1, x2, y2
    crowd: bool = False
    area: float | None = None  # of the object's outline, where the file gives it


@dataclass(frozen=True)
class Record:
    """What an annotation file says of one image, not yet checked."""

    source: Path
    image: Path
    split: str
    stated_size: Size  # zeros where the file does not say
    labels: list[Label]
    image_id: str  # the data's own, by which a results file refers to it


@dataclass
class Annotations:
    """What a reader found."""

    categories: dict[str, int] = field(default_factory=dict)  # class name to the data's own id, in class order
    records: list[Record] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Sample:
    image: Path
    size: Size
    boxes: NDArray[np.float64]  # [N, 4], on the upright picture
    labels: NDArray[np.int64]  # [N]
    crowd: NDArray[np.bool_]  # [N]: regions of many objects, which are neither learnt nor scored
    areas: NDArray[np.float64]  # [N]
    image_id: str = ""


@dataclass(frozen=True)
class Dataset:
    path: Path
    classes: tuple[str, ...]
    category_ids: tuple[int, ...]
    splits: dict[str, list[Sample]]
    problems: list[str]

    @property
    def samples(self) -> list[Sample]:
        return list({sample.image: sample for samples in self.splits.values() for sample in samples}.values())

    def split_to_score(self, name: str | None) -> tuple[str, list[Sample]]:
        """The split asked for; or else test, validation or everything, whichever first has labels."""
        if name is None:
            labelled = (n for n in ("test", "val") if any(len(sample.boxes) for sample in self.splits.get(n, [])))
            name = next(labelled, UNSPLIT)
        if name == UNSPLIT:
            return name, self.samples
        name = _SPLIT_WORDS.get(name.lower(), name)
        if name not in self.splits:
            raise UserError(f"{self.path} has no split '{name}'. It has: {', '.join(self.splits)}.")
        return name, self.splits[name]


def assemble(path: Path, annotations: Annotations) -> Dataset:
    classes = {name: index for index, name in enumerate(annotations.categories)}
    splits, problems = defaultdict(list), list(annotations.problems)
    for record in annotations.records:
        try:
            splits[record.split].append(_checked(record, classes, problems))
        except UserError as error:
            problems.append(f"{error} The image is left out.")
    crowd = [flag for samples in splits.values() for sample in samples for flag in sample.crowd]
    if not crowd:
        cause = f" The first of {len(problems)} problems: {problems[0]}" if problems else ""
        raise UserError(f"{path} has no image with a usable box.{cause}")
    if all(crowd):
        raise UserError(
            f"Every annotation in {path} has iscrowd 1, which marks a region to ignore. CVAT writes that for masks. "
            "Set iscrowd to 0."
        )
    splits_found = {name: samples for name, samples in splits.items() if samples}
    return Dataset(path, tuple(classes), tuple(annotations.categories.values()), splits_found, problems)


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
        (x1, x2), (y1, y2) = sorted(label.box[::2]), sorted(label.box[1::2])
        box = (max(x1, 0), max(y1, 0), min(x2, width), min(y2, height))
        usable = math.isfinite(sum(label.box)) and box[0] < box[2] and box[1] < box[3]
        if not usable or box != (x1, y1, x2, y2):
            fault = "reaches outside the image: clipped" if usable else "has no area in the image: dropped"
            corners = ", ".join(f"{value:g}" for value in label.box)
            problems.append(f"{record.source}: the {label.name} box [{corners}] of {record.image.name} {fault}.")
        if usable:
            boxes.append(box)
            kept.append(label)
    return Sample(
        record.image,
        size,
        np.array(boxes, np.float64).reshape(-1, 4),
        np.array([classes[label.name] for label in kept], np.int64),
        np.array([label.crowd for label in kept], bool),
        np.array([label.area or (b[2] - b[0]) * (b[3] - b[1]) for label, b in zip(kept, boxes, strict=True)], float),
        record.image_id,
    )
