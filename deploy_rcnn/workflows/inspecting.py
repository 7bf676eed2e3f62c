"""`data`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from deploy_rcnn.data import Dataset, Sample, read_dataset
from deploy_rcnn.detections import Detections
from deploy_rcnn.drawing import contact_sheet, image_bytes
from deploy_rcnn.files import PathLike, optional_path, write_files
from deploy_rcnn.folders import spread
from deploy_rcnn.outputs import MARK, check_output, check_replaceable
from deploy_rcnn.preprocess import decoding_problems
from deploy_rcnn.progress import Progress, silent, tracked

SHEET_IMAGES = 20


@dataclass(frozen=True)
class SplitSummary:
    images: int
    boxes: int
    background: int  # images with no box


@dataclass(frozen=True)
class ClassSummary:
    boxes: int
    sides: list[int]  # the root of the area, in pixels: the 5th, 50th and 95th percentile


@dataclass(frozen=True)
class DataSummary:
    format: str
    classes: tuple[str, ...]
    splits: dict[str, SplitSummary]
    per_class: dict[str, ClassSummary]
    problems: list[str]


def inspect_data(
    data: PathLike,
    *,
    images: PathLike | None = None,
    sheet: PathLike | None = None,
    force: bool = False,
    progress: Progress = silent,
) -> DataSummary:
    """What a data set holds, as training would see it. `sheet` is a .jpg or .png file for some labelled images."""
    if sheet:
        check_output(Path(sheet), ".jpg", ".jpeg", ".png", force=force)
    dataset = read_dataset(Path(data), optional_path(images))
    samples = dataset.samples
    check_replaceable([Path(sheet)] if sheet else [], (sample.image for sample in samples), force)
    faults = list(tracked(decoding_problems(x.image for x in samples), len(samples), "Decoding", progress))
    if sheet:
        shown = spread(
            [x for x, fault in zip(samples, faults, strict=True) if len(x.boxes) and not fault], SHEET_IMAGES
        )
        pictures = contact_sheet([(x.image, _as_found(x, dataset)) for x in shown], scores=False)
        write_files({Path(sheet): image_bytes(pictures, Path(sheet)) + MARK})
    splits = {
        name: SplitSummary(len(own), sum(len(x.boxes) for x in own), sum(not len(x.boxes) for x in own))
        for name, own in dataset.splits.items()
    }
    return DataSummary(
        dataset.format, dataset.classes, splits, _per_class(dataset), [*dataset.problems, *filter(None, faults)]
    )


def _as_found(sample: Sample, dataset: Dataset) -> Detections:
    scores = np.ones(len(sample.boxes), np.float32)
    return Detections(sample.boxes.astype(np.float32), scores, sample.labels.astype(np.int32), dataset.classes)


def _per_class(dataset: Dataset) -> dict[str, ClassSummary]:
    boxes, labels = (np.concatenate([getattr(x, name) for x in dataset.samples]) for name in ("boxes", "labels"))
    sides = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1))[labels.argsort()]
    groups = np.split(sides, np.bincount(labels, minlength=len(dataset.classes)).cumsum()[:-1])
    return {
        name: ClassSummary(len(own), np.percentile(own, [5, 50, 95]).round().astype(int).tolist() if len(own) else [])
        for name, own in zip(dataset.classes, groups, strict=True)
    }
