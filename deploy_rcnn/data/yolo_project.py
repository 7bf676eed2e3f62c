"""What a YOLO data set says of itself: its class names, and the images of each split."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from deploy_rcnn.data.documents import Documents
from deploy_rcnn.data.image_index import ImageIndex
from deploy_rcnn.data.namesakes import find_strays
from deploy_rcnn.data.splits import SPLIT_WORDS, SPLITS
from deploy_rcnn.errors import UserError
from deploy_rcnn.folders import IMAGE_SUFFIXES, visible_files
from deploy_rcnn.text_files import read_lines, read_yaml

NAME_LISTS = ("classes.txt", "_darknet.labels")
PROJECT_SUFFIXES = (".yaml", ".yml", ".names", ".data", *NAME_LISTS)


@dataclass(frozen=True)
class Project:
    documents: Documents  # with the folders that it points to elsewhere
    names: dict[int, str]
    splits: dict[Path, str]  # empty if only the names of folders tell
    lists: list[Path]  # the text files that name images
    keypoints: bool = False


def read_project(documents: Documents, problems: list[str]) -> Project:
    configs = {file: read_yaml(file) for file in documents.named(".yaml", ".yml")}
    configs = {file: config for file, config in configs.items() if isinstance(config, dict) and "names" in config}
    if len(configs) > 1:
        raise UserError(f"{' and '.join(map(str, list(configs)[:2]))} each describe a YOLO data set. Give one of them.")
    listed = {file: read_lines(file) for file in documents.named(".names", *NAME_LISTS)}
    lists = [file for file in documents.named(".txt") if file.stem.lower() in SPLIT_WORDS and _names_images(file)]
    places = [(SPLIT_WORDS[file.stem.lower()], file) for file in lists]
    if not configs:
        first, names = next(iter(listed.items()), (documents.root, []))
        if other := next((file for file in listed if listed[file] != names), None):
            raise UserError(f"{first} and {other} name different classes. Give the folder of one data set.")
        return Project(documents, _numbered(names, first), _splits(documents, places, problems), lists)

    ((file, config),) = configs.items()
    places = list(_places(file, config, problems)) or places
    documents = _reaching(documents, [place for _, place in places])
    lists += [place for _, place in places if place.is_file()]
    splits = _splits(documents, places, problems)
    return Project(documents, _numbered(config["names"], file), splits, lists, "kpt_shape" in config)


def _names_images(file: Path) -> bool:
    return any(line.lower().endswith(tuple(IMAGE_SUFFIXES)) for line in read_lines(file)[:1])


def _numbered(names: Any, file: Path) -> dict[int, str]:
    pairs: list[tuple[Any, Any]] = list(
        names.items() if isinstance(names, dict) else enumerate(names) if isinstance(names, list) else [("", 0)]
    )
    if not all(str(key).isdecimal() and len(str(key)) < 10 and isinstance(x, str) and x.strip() for key, x in pairs):
        raise UserError(f"{file}: `names` must be a list of class names, or map numbers to them.")
    numbered = dict(sorted((int(number), name.strip()) for number, name in pairs))
    if len(set(numbered.values())) < len(pairs):
        raise UserError(f"{file} gives two classes one name or one number.")
    return numbered


def _places(file: Path, config: dict[str, Any], problems: list[str]) -> Iterator[tuple[str, Path]]:
    for key, entries in config.items():
        for entry in (entries if isinstance(entries, list) else [entries]) if key in SPLIT_WORDS else ():
            if not isinstance(entry, str) or entry in ("", "null", "~"):
                continue
            if place := next(filter(os.path.exists, _guesses(file.parent, config.get("path"), entry)), None):
                yield SPLIT_WORDS[key], place
            else:
                problems.append(f"{file}: the {key} images are said to be in {entry}, and there is no such place.")


def _guesses(folder: Path, base: Any, entry: str) -> Iterator[Path]:
    """Paths in these files are often another machine's, so ever shorter ends of one are tried beside the file."""
    whole = PureWindowsPath(base if isinstance(base, str) else "", entry)
    parts = [part for part in whole.parts[bool(whole.anchor) :] if part != ".."]
    ends = [parts[start:] for start in range(len(parts))]
    telling = [end for end in ends if end != ["images"]]
    yield from (folder.joinpath(*end) for end in telling)
    yield Path(os.path.abspath(folder / whole.as_posix())) if parts else folder  # noqa: PTH100 (no file is touched)
    for end in telling:  # Roboflow's `valid`, in a folder that has been renamed `val`
        for word, split in SPLIT_WORDS.items():
            yield folder.joinpath(*(word if SPLIT_WORDS.get(part.lower()) == split else part for part in end))
    yield from (folder.joinpath(*end) for end in ends)


def _reaching(documents: Documents, places: list[Path]) -> Documents:
    outside = [place for place in places if place.is_dir() and not place.is_relative_to(documents.root)]
    if not outside:
        return documents
    labels = [Path(*("labels" if part == "images" else part for part in place.parts)) for place in outside]
    more = [file for folder in dict.fromkeys(outside + labels) for file in visible_files(folder)]
    images = ImageIndex(documents.images.root, [*documents.images, *more])
    return Documents(documents.root, [*documents.files, *more], images)


def _splits(documents: Documents, places: list[tuple[str, Path]], problems: list[str]) -> dict[Path, str]:
    splits: dict[Path, str] = {}
    for split, place in sorted(places, key=lambda pair: SPLITS.index(pair[0])):
        images = [image for image in documents.images if image.is_relative_to(place)] if place.is_dir() else []
        matches = []
        for line in read_lines(place) if place.is_file() else ():
            try:
                matches.append(documents.images.find([line], place, split))
            except UserError as error:
                problems.append(f"{error} The image is left out.")
        strays = find_strays(matches)
        problems += [f"{reason} The image is left out." for reason in strays.values()]
        images += [match.image for match in matches if match not in strays]
        if repeated := [image for image in images if splits.setdefault(image, split) != split]:
            problems.append(
                f"{len(repeated)} images of the {split} split, such as {repeated[0]}, are in an earlier one too, and "
                "count only there."
            )
    return splits
