"""From files, folders and globs to pictures."""

import glob
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from deploy_rcnn.decoding import Encoded, count_pages, decode_pages, name_of
from deploy_rcnn.errors import UserError
from deploy_rcnn.files import PathLike
from deploy_rcnn.folders import IMAGE_SUFFIXES, visible_files, warn_of_unread_pictures
from deploy_rcnn.preprocess import ImageSource
from deploy_rcnn.video import VIDEO_SUFFIXES, length_and_rate, timed_frames

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Picture:
    file: Path
    frame: int | None  # in a video or a file of several pages, from 0
    content: ImageSource | UserError
    time: float | None = None  # in a video, in seconds


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def find_inputs(given: Iterable[PathLike]) -> list[Path]:
    """A name that matches nothing is a mistake, and is refused before any work."""
    found = []
    for path in map(Path, given):
        if path.exists():
            found += _in_folder(path) if path.is_dir() else [path]
            continue
        matches = list(map(Path, sorted(glob.glob(str(path), recursive=True))))  # noqa: PTH207 (it may be absolute)
        warn_of_unread_pictures(matches)
        files = [x for x in matches if x.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES and not x.is_dir()]
        if not files:
            is_glob = glob.has_magic(str(path))
            raise UserError(f"No image or video matches {path}." if is_glob else f"{path} does not exist.")
        found += files
    return found


def _in_folder(folder: Path) -> list[Path]:
    """One video can hold more frames than all the images round it, so it is taken only if it is named, or alone."""
    files = visible_files(folder)
    warn_of_unread_pictures(files)
    images = [x for x in files if x.suffix.lower() in IMAGE_SUFFIXES]
    videos = list(filter(is_video, files))
    if not images and not videos:
        raise UserError(f"There are no images in {folder}.")
    if images and videos:
        log.info("The %d videos in %s are passed over. Name them, or give a glob.", len(videos), folder)
    return images or videos


def count_pictures(files: Iterable[Path]) -> int:
    return sum(max(1, length_and_rate(file)[0]) if is_video(file) else count_pages(file) for file in files)


def pictures_in(files: Iterable[Path]) -> Iterator[Picture]:
    """A file that is damaged gives what it has, and then its error."""
    for file in files:
        try:
            if is_video(file):
                yield from (Picture(file, n, frame.pixels, frame.time) for n, frame in enumerate(timed_frames(file)))
            elif count_pages(file) > 1:
                yield from (Picture(file, n, page) for n, page in enumerate(decode_pages(file)))
            else:
                yield Picture(file, None, file)
        except UserError as error:
            yield Picture(file, None, error)


def images_to_stream(given: Encoded | Iterable[ImageSource]) -> Iterable[ImageSource | UserError]:
    """All the pictures of one file, folder or glob; or one for each item of a collection."""
    if isinstance(given, PathLike):
        return (picture.content for picture in pictures_in(find_inputs([given])))
    if isinstance(given, Encoded):
        return decode_pages(given) if count_pages(given) > 1 else [given]
    # A list tells the pipeline that it need not copy the images. The headers of many files are not read in advance.
    whole = isinstance(given, list | tuple) and sum(isinstance(x, PathLike) for x in given) <= 1
    return list(map(_single, given)) if whole else map(_single, given)


def _single(source: ImageSource) -> ImageSource | UserError:
    """Results are paired with the items by their order, so an item cannot give several."""
    remedy = "Give it alone to `Detector.stream`, which has a result for each."
    if isinstance(source, PathLike) and is_video(Path(source)):
        return UserError(f"{source} is a video of many frames. {remedy}")
    if isinstance(source, Encoded) and (count := count_pages(source)) > 1:
        return UserError(f"The image {name_of(source)} has {count} pages. {remedy}")
    return source
