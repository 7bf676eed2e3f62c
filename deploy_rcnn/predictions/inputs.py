"""From files, folders and globs to pictures."""

import glob
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from deploy_rcnn.errors import UserError
from deploy_rcnn.files import PathLike
from deploy_rcnn.folders import IMAGE_SUFFIXES, visible_files
from deploy_rcnn.preprocess import ImageSource
from deploy_rcnn.video import VIDEO_SUFFIXES, length_and_rate, read_frames

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Picture:
    file: Path
    frame: int | None  # in a video, from 0
    content: ImageSource | UserError


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def find_inputs(given: Iterable[PathLike]) -> list[Path]:
    """A name that matches nothing is a mistake, and is refused before any work."""
    found = []
    for path in map(Path, given):
        if path.exists():
            found += _in_folder(path) if path.is_dir() else [path]
            continue
        matches = map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207 (it may be absolute)
        files = [x for x in matches if x.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES and not x.is_dir()]
        if not files:
            is_glob = glob.has_magic(str(path))
            raise UserError(f"No image or video matches {path}." if is_glob else f"{path} does not exist.")
        found += files
    return found


def _in_folder(folder: Path) -> list[Path]:
    """One video can hold more frames than all the images round it, so it is taken only if it is named, or alone."""
    files = visible_files(folder)
    images = [x for x in files if x.suffix.lower() in IMAGE_SUFFIXES]
    videos = list(filter(is_video, files))
    if not images and not videos:
        raise UserError(f"There are no images in {folder}.")
    if images and videos:
        log.info("The %d videos in %s are passed over. Name them, or give a glob.", len(videos), folder)
    return images or videos


def count_pictures(files: Iterable[Path]) -> int:
    return sum(max(1, length_and_rate(file)[0]) if is_video(file) else 1 for file in files)


def pictures_in(files: Iterable[Path]) -> Iterator[Picture]:
    for file in files:
        if not is_video(file):
            yield Picture(file, None, file)
            continue
        try:
            yield from (Picture(file, number, frame) for number, frame in enumerate(read_frames(file)))
        except UserError as error:
            yield Picture(file, None, error)
