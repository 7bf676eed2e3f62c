"""Finding the image that an annotation means. Its stated path is often dead, so the search is by name."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from deploy_rcnn.data.splits import UNSPLIT, Folder, folder_splits
from deploy_rcnn.errors import UserError
from deploy_rcnn.folders import IMAGE_SUFFIXES

_MASK_FOLDERS = {"SegmentationClass", "SegmentationObject"}  # Pascal VOC keeps masks there, named as the images are
_ABSOLUTE = re.compile(r"/|\w+:/")  # also a drive or a URL


def stem_of(name: str) -> str:
    """Of a path with either kind of slash. Only an image's suffix is taken off."""
    name = name.replace("\\", "/").rpartition("/")[2]
    stem, suffix = os.path.splitext(name)  # noqa: PTH122 (a Path costs ten times as much)
    return stem if suffix.lower() in IMAGE_SUFFIXES else name


class AmbiguousName(UserError):
    """Several images fit an annotation equally well."""


class Fit(NamedTuple):
    """How well an image's place agrees with an annotation. Of two, the greater is the better."""

    in_stated_folder: bool
    named_as_source: bool  # as `a.jpg` is, for `a.xml`
    parallel: int  # how many last folder names it shares with the annotation file
    split: int  # 1 if the two are in the same split, -1 if in different ones, and 0 if either is in none
    nearness: int  # how many first folder names it shares with the annotation file


class Match(NamedTuple):
    image: Path
    source: Path  # the annotation file
    name: str  # as stated
    fit: Fit
    peers: Hashable  # equal for annotations whose images can be expected in one place


class _Place(NamedTuple):
    """A folder that holds images."""

    parts: Folder  # absolute, and folded
    split: str


class _Namesakes:
    """Images with one stem. Each way to tell them apart is worked out once, so a search does not go through them."""

    __slots__ = ("_groups", "images")

    def __init__(self) -> None:
        self.images: list[tuple[Path, _Place]] = []
        self._groups: dict[Hashable, dict[Hashable, _Namesakes]] = {}

    def preferring(self, key: Hashable, of: Callable[[Path, _Place], Hashable], value: Hashable) -> "_Namesakes":
        """Those for which `of` gives `value`, or all if there is none. `key` names `of`."""
        if len(self.images) == 1:
            return self
        if key not in self._groups:
            self._groups[key] = defaultdict(_Namesakes)
            for entry in self.images:
                self._groups[key][of(*entry)].images.append(entry)
        return self._groups[key].get(value, self)

    def closest(self, folder: Folder, from_end: bool) -> "_Namesakes":
        """Those whose folder shares the longest ending with `folder`, or the longest beginning."""
        found = self
        for count in range(1, len(folder) + 1) if len(self.images) > 1 else ():
            part = slice(-count, None) if from_end else slice(count)
            closer = found.preferring((from_end, count), lambda _, x, part=part: x.parts[part], folder[part])  # type: ignore[misc]
            if closer is found:
                break
            found = closer
        return found


class ImageIndex:
    def __init__(self, root: Path, files: Iterable[Path]) -> None:
        self.root = root
        by_folder: dict[Path, list[Path]] = defaultdict(list)
        for file in dict.fromkeys(files):
            if file.suffix.lower() in IMAGE_SUFFIXES and _MASK_FOLDERS.isdisjoint(file.parts[-2:-1]):
                by_folder[file.parent].append(file)
        inner = {x: x.relative_to(root).parts if x.is_relative_to(root) else x.parts[-2:] for x in by_folder}
        splits = folder_splits(inner.values())
        self._places = {folder: _Place(_folded_parts(folder), splits[inner[folder]]) for folder in by_folder}
        self._splits = {place.split for place in self._places.values()} - {UNSPLIT}
        self._endings = {x.parts[start:] for x in self._places.values() for start in range(len(x.parts))}
        self._by_stem: dict[str, _Namesakes] = defaultdict(_Namesakes)
        for folder, images in by_folder.items():
            place = self._places[folder]
            for image in images:
                self._by_stem[_folded(image.stem)].images.append((image, place))
        self._images = sorted((x for images in by_folder.values() for x in images), key=lambda image: image.parts)
        self._stated: dict[tuple[Path, str], tuple[Folder, Folder, bool]] = {}

    def __iter__(self) -> Iterator[Path]:
        return iter(self._images)

    @property
    def stems(self) -> Iterable[str]:
        """In lower case."""
        return self._by_stem.keys()

    def split_of(self, image: Path) -> str:
        return self._places[image.parent].split

    def find(self, names: Sequence[str], source: Path, split: str = UNSPLIT) -> Match:
        """The image of the first of `names` that has one. `source` is the annotation file."""
        errors = []
        for name in names:
            if namesakes := self._by_stem.get(_folded(stem_of(name))):
                try:
                    return self._choose(namesakes, name.replace("\\", "/"), source, split)
                except UserError as error:
                    errors.append(error)
        missing = f"{source} names {names[0]}, which is not in {self.root} (see --images)."
        raise errors[0] if errors else UserError(missing)

    def _choose(self, found: _Namesakes, name: str, source: Path, split: str) -> Match:
        folder, _, last = name.rpartition("/")
        home, stated, whole = self._folders(source, folder)
        own = _folded(stem_of(last)) == _folded(stem_of(source.stem))
        found = found.closest(stated, from_end=True)
        if split != UNSPLIT:
            found = found.preferring("split", lambda _, place: place.split, split)
        found = found.preferring("name", lambda image, _: image.name, last)
        found = found.closest(home if own else (), from_end=True).closest(home, from_end=False)
        found = found.preferring("folder", lambda _, place: place.parts, home)
        image, place = found.images[0]
        in_stated = bool(stated) and place.parts[-len(stated) :] == stated
        beside = own and place.parts == home  # the two were moved together, and the stated path is stale
        other_split = split in self._splits and place.split not in (split, UNSPLIT) and not (in_stated and whole)
        if ((stated and not in_stated) or other_split) and not beside:
            raise UserError(not_its_image(source, name, image))
        if len(found.images) > 1:
            raise AmbiguousName(f"{source} names {name}, which could be {image} or {found.images[1][0]}.")
        parallel = _shared(place.parts[::-1], home[::-1]) if own else 0
        agreement = 0 if UNSPLIT in (split, place.split) else 1 if split == place.split else -1
        fit = Fit(in_stated and whole and not beside, own, parallel, agreement, _shared(place.parts, home))
        # Relative paths describe one layout. Each absolute folder is another machine's, and may have moved on its own.
        style = folder if _ABSOLUTE.match(name) else bool(folder.strip("./"))
        return Match(image, source, name, fit, (home, split) if own else (source, split, style))

    def _folders(self, source: Path, stated: str) -> tuple[Folder, Folder, bool]:
        """The folder of `source`; the longest end of `stated` that holds images here; and whether that is all of it."""
        if (key := (source.parent, stated)) not in self._stated:
            parts = tuple(_folded(part) for part in stated.split("/") if part not in ("", ".", ".."))
            bases = (source.parent, self.root, source.parent / "..") if parts else ()
            anchored = [_folded_parts(base / stated) for base in bases]
            endings = [*anchored, *(parts[start:] for start in range(len(parts)))]
            known = next((ending for ending in endings if ending in self._endings), ())
            self._stated[key] = _folded_parts(source.parent), known, known == parts or known in anchored
        return self._stated[key]


def not_its_image(source: Path, name: str, namesake: Path) -> str:
    return f"{source} names {name}, which is missing: {namesake} is in another folder, and may be another picture."


def _folded(name: str) -> str:
    """macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name).casefold()


def _folded_parts(folder: Path) -> Folder:
    return tuple(_folded(os.path.abspath(folder)).split(os.sep))  # noqa: PTH100, PTH206 (links are not followed)


def _shared(first: Sequence[str], second: Sequence[str]) -> int:
    """How many leading parts the two have in common."""
    return len(list(takewhile(bool, map(str.__eq__, first, second))))
