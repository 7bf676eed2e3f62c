"""`data`."""

from dataclasses import dataclass
from pathlib import Path

from deploy_rcnn.data import read_dataset
from deploy_rcnn.files import PathLike, optional_path


@dataclass(frozen=True)
class SplitSummary:
    images: int
    boxes: int


@dataclass(frozen=True)
class DataSummary:
    classes: tuple[str, ...]
    splits: dict[str, SplitSummary]
    problems: list[str]


def inspect_data(data: PathLike, *, images: PathLike | None = None) -> DataSummary:
    """What a data set holds, as training would see it."""
    dataset = read_dataset(Path(data), optional_path(images))
    splits = {
        name: SplitSummary(len(samples), sum(len(sample.boxes) for sample in samples))
        for name, samples in dataset.splits.items()
    }
    return DataSummary(dataset.classes, splits, dataset.problems)
