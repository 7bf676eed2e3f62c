"""What any reader finds, and the checks that turn it into a data set."""

import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from deploy_rcnn.config import MAX_CLASSES, Size
from deploy_rcnn.data.dataset import Dataset, Sample
from deploy_rcnn.data.image_index import ImageIndex, stem_of
from deploy_rcnn.errors import UserError
from deploy_rcnn.preprocess import upright_size

MAX_BOXES = 50_000  # an image
ROUNDING = 0.5  # pixels: a box that sticks out by less is clipped without a word


class Label(NamedTuple):
    name: str
    box: tuple[float, ...]  # x1, y1, x2, y2
    crowd: bool = False
    area: float | None = None  # of the object's outline, where the file gives it


class Record(NamedTuple):
    """What an annotation file says of one image, not yet checked."""

    source: Path
    image: Path
    split: str
    stated_size: Size  # zeros where the file does not say
    labels: list[Label]
    image_id: int | str
    in_shares: bool = False  # of the image's size, and not in pixels


def names_for(file: Path, stated: str) -> list[str]:
    """For the image of a file that labels only one. Renaming the two leaves `stated` stale, so it comes second."""
    own = [file.with_suffix("").as_posix(), stated.strip()]
    return own[::-1] if stem_of(own[1]) == file.stem else own


@dataclass
class Annotations:
    categories: dict[str, int] = field(default_factory=dict)  # class name to the data's own id, in class order
    records: list[Record] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    skipped: Counter[tuple[Path, str]] = field(default_factory=Counter)
    split_ids: dict[str, dict[str, int]] = field(default_factory=dict)

    def add(
        self,
        images: ImageIndex,
        names: Sequence[str],
        source: Path,
        split: str,
        size: Size,
        labels: list[Label],
        image_id: int | str | None = None,
    ) -> Record | None:
        """A record, if an image has one of `names`; and else a problem."""
        try:
            image = images.find(names, source, split)
        except UserError as error:
            self.problems.append(f"{error} The image is left out.")
            return None
        self.records.append(Record(source, image, split, size, labels, image.stem if image_id is None else image_id))
        return self.records[-1]

    def skip(self, source: Path, kind: str) -> None:
        """Note a shape that gives no box."""
        self.skipped[source, kind] += 1

    def number_classes(self, listed: Sequence[str] = ()) -> None:
        """Those that the data lists, and then the others by name: never in the order in which files came."""
        names = [*listed, *sorted({label.name for record in self.records for label in record.labels})]
        self.categories = {name: number for number, name in enumerate(dict.fromkeys(names), start=1)}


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
    for record in annotations.records:
        try:
            sample = _checked(record, classes, problems)
        except UserError as error:
            problems.append(f"{error} The image is left out.")
        else:
            splits[record.split].append(sample)
    samples = [sample for own in splits.values() for sample in own]
    if not any(len(sample.boxes) for sample in samples):
        cause = f" The first of {len(problems)} problems: {problems[0]}" if problems else ""
        raise UserError(f"{path} has no image with a usable box.{cause}")
    if all(sample.crowd.all() for sample in samples):
        raise UserError(
            f"Every annotation in {path} has iscrowd 1, which marks a region to ignore. CVAT writes that for masks. "
            "Set iscrowd to 0."
        )
    ids = tuple(annotations.categories[name] for name in names)
    return Dataset(path, tuple(names), ids, dict(splits), problems, format_name, annotations.split_ids)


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
