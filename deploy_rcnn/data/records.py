"""What any reader finds."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from deploy_rcnn.config import Size
from deploy_rcnn.data.image_index import ImageIndex, Match, stem_of
from deploy_rcnn.errors import UserError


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
    match: Match | None = None  # how the image was found, if it was looked for


def names_for(file: Path, stated: str) -> list[str]:
    """For the image of a file that labels only one. Renaming the two leaves `stated` stale, so it comes second."""
    return [stated.strip()] if stem_of(stated.strip()) == file.stem else [file.stem, stated.strip()]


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
            match = images.find(names, source, split)
        except UserError as error:
            self.problems.append(f"{error} The image is left out.")
            return None
        image_id = match.image.stem if image_id is None else image_id
        self.records.append(Record(source, match.image, split, size, labels, image_id, match=match))
        return self.records[-1]

    def skip(self, source: Path, kind: str) -> None:
        """Note a shape that gives no box."""
        self.skipped[source, kind] += 1

    def number_classes(self, listed: Sequence[str] = ()) -> None:
        """Those that the data lists, and then the others by name: never in the order in which files came."""
        names = [*listed, *sorted({label.name for record in self.records for label in record.labels})]
        self.categories = {name: number for number, name in enumerate(dict.fromkeys(names), start=1)}
