"""Finding the image that an annotation means. Its stated path is often dead, so the search is by name."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, takewhile
from pathlib import Path

from deploy_rcnn.data.splits import UNSPLIT, split_named_in
from deploy_rcnn.errors import UserError
from deploy_rcnn.folders import IMAGE_SUFFIXES

_MASK_FOLDERS = {"SegmentationClass", "SegmentationObject"}  # Pascal VOC keeps masks there, named as the images are


def stem_of(name: str) -> str:
    """Of a path with either kind of slash. Only an image's suffix is taken off."""
    name = _last(name)
    stem, suffix = os.path.splitext(name)  # noqa: PTH122 (a Path costs ten times as much)
    return stem if suffix.lower() in IMAGE_SUFFIXES else name


class ImageIndex:
    def __init__(self, root: Path, files: Iterable[Path]) -> None:
        self.root = root
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for file in dict.fromkeys(files):
            if file.suffix.lower() in IMAGE_SUFFIXES and _MASK_FOLDERS.isdisjoint(file.parts[-2:-1]):
                self._by_stem[_folded(file.stem)].append(file)

    def __iter__(self) -> Iterator[Path]:
        return iter(sorted(chain.from_iterable(self._by_stem.values())))

    def split_of(self, image: Path) -> str:
        inner = image.relative_to(self.root) if image.is_relative_to(self.root) else Path(*image.parts[-3:])
        return split_named_in(*inner.parent.parts[::-1])

    def find(self, names: Sequence[str], source: Path, split: str = UNSPLIT) -> Path:
        """The image of the first of `names` that has one. `source` is the annotation file."""
        for name in names:
            found = self._by_stem.get(_folded(stem_of(name)), [])
            if len(found) > 1:
                fits = {file: self._fit(file, name.replace("\\", "/").split("/"), source, split) for file in found}
                best = max(fits.values())
                found = [file for file, fit in fits.items() if fit == best]
            if len(found) > 1:
                raise UserError(f"{source} names {_last(name)}, which could be {found[0]} or {found[1]}.")
            if found:
                return found[0]
        raise UserError(f"{source} names {_last(names[0])}, which is not in {self.root} (see --images).")

    def _fit(self, file: Path, stated: list[str], source: Path, split: str) -> tuple[int, ...]:
        """The longest shared ending wins, then the folder of the same split, then the nearest."""
        ending = _shared(file.parts[-2::-1], stated[-2::-1])
        nearness = _shared(file.absolute().parent.parts, source.absolute().parent.parts)
        return file.name == stated[-1], ending, self.split_of(file) == split, nearness, file.parent == source.parent


def _folded(stem: str) -> str:
    """macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", stem).casefold()


def _last(name: str) -> str:
    return name.replace("\\", "/").rpartition("/")[2]


def _shared(first: Sequence[str], second: Sequence[str]) -> int:
    """How many leading parts the two have in common."""
    return len(list(takewhile(bool, map(str.__eq__, first, second))))
