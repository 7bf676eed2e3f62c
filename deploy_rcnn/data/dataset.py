"""A data set."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from deploy_rcnn.config import Size
from deploy_rcnn.data.splits import SPLIT_WORDS, UNSPLIT
from deploy_rcnn.errors import UserError


@dataclass(frozen=True, eq=False)
class Sample:
    image: Path
    size: Size
    boxes: NDArray[np.float64]  # [N, 4], on the upright picture
    labels: NDArray[np.int64]  # [N]
    crowd: NDArray[np.bool_]  # [N]: regions of many objects, which are neither learnt nor scored
    areas: NDArray[np.float64]  # [N]
    image_id: int | str = ""  # the data's own, by which a results file refers to it


@dataclass(frozen=True)
class Dataset:
    path: Path
    classes: tuple[str, ...]
    category_ids: tuple[int, ...]
    splits: dict[str, list[Sample]]  # in the order train, val, test; no image is in two
    problems: list[str]
    format: str = ""
    split_ids: dict[str, dict[str, int]] = field(default_factory=dict)  # each COCO file's own id for each class name

    @property
    def samples(self) -> list[Sample]:
        return [sample for samples in self.splits.values() for sample in samples]

    @property
    def for_training(self) -> list[Sample]:
        """With no training split, the first that there is: a file's name may happen to say val or test."""
        return next(iter(self.splits.values()))

    def split_to_score(self, name: str | None) -> tuple[str, list[Sample]]:
        """The split asked for; or else test, validation or everything, whichever first has labels."""
        if name is None:
            labelled = (n for n in ("test", "val") if any(len(sample.boxes) for sample in self.splits.get(n, [])))
            name = next(labelled, UNSPLIT)
        if name == UNSPLIT:
            return name, self.samples
        name = SPLIT_WORDS.get(name.lower(), name)
        if name not in self.splits:
            raise UserError(f"{self.path} has no split '{name}'. It has: {', '.join(self.splits)}.")
        return name, self.splits[name]
