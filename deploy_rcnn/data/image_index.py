"""Finding the image that an annotation means. Its stated path is often dead, so the search is by name."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path, PureWindowsPath

from deploy_rcnn.data.dataset import UNSPLIT, split_named_in
from deploy_rcnn.errors import UserError
from deploy_rcnn.preprocess import IMAGE_SUFFIXES

_MASK_FOLDERS = {"SegmentationClass", "SegmentationObject"}  # Pascal VOC keeps masks there, named as the images are


class ImageIndex:
    def __init__(self, root: Path, files: Iterable[Path]) -> None:
        self.root = root
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for file in files:
            if file.suffix.lower() in IMAGE_SUFFIXES and file.parent.name not in _MASK_FOLDERS:
                self._by_stem[file.stem.casefold()].append(file)

    def find(self, names: Iterable[str], source: Path, split: str = UNSPLIT) -> Path:
        """The image of the first of `names` that has one. `source` is the annotation file."""
        stated = [PureWindowsPath(name) for name in names]  # which takes both kinds of slash
        for path in stated:
            stem = path.stem if path.suffix.lower() in IMAGE_SUFFIXES else path.name
            found = self._by_stem.get(stem.casefold(), [])
            if len(found) > 1:
                fits = {file: self._fit(file, path, source, split) for file in found}
                best = max(fits.values())
                found = [file for file, fit in fits.items() if fit == best]
            if len(found) > 1:
                raise UserError(f"{source} names {path.name}, which could be {found[0]} or {found[1]}.")
            if found:
                return found[0]
        raise UserError(f"{source} names {stated[0].name}, which is not in {self.root} (see --images).")

    def _fit(self, file: Path, stated: PureWindowsPath, source: Path, split: str) -> tuple[int, ...]:
        """The longest shared ending wins, then the folder of the same split, then the nearest."""
        ending = _shared(file.parts[::-1], stated.parts[::-1])
        same_split = split_named_in(*file.relative_to(self.root).parent.parts[::-1]) == split
        nearness = _shared(file.absolute().parent.parts, source.absolute().parent.parts)
        return ending, same_split, nearness, file.parent == source.parent


def _shared(first: Sequence[str], second: Sequence[str]) -> int:
    """How many leading parts the two have in common."""
    return len(list(takewhile(bool, map(str.__eq__, first, second))))
