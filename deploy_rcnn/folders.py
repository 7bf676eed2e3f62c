"""Finding the images in a folder, and choosing some of them."""

import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from deploy_rcnn.errors import UserError, require_file

log = logging.getLogger(__name__)

T = TypeVar("T")

IMAGE_SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
UNREAD_SUFFIXES = {
    *(".heic", ".heif", ".hif", ".jxl", ".jp2", ".exr", ".hdr", ".dcm", ".fits", ".psd", ".tga"),
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"),  # cameras' raw files
}
NAMED_FILES = 5


def visible_files(folder: Path) -> list[Path]:
    """Every file below a folder, sorted, but for hidden ones and the litter of macOS archives."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [
            name for name in folders if not name.startswith((".", "__MACOSX")) and not _leads_back(parent, name)
        ]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(found, key=lambda path: path.parts)


def _leads_back(parent: str, name: str) -> bool:
    """Whether it is a link to a folder that it lies in."""
    path = Path(parent, name)
    return path.is_symlink() and path.resolve() in {each.resolve() for each in path.absolute().parents}


def find_images(path: Path) -> list[Path]:
    """The file itself, or the images below a folder."""
    if not path.is_dir():
        require_file(path)
        return [path]
    files = visible_files(path)
    warn_of_unread_pictures(files)
    if images := [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]:
        return images
    raise UserError(f"There are no images in {path}.")


def warn_of_unread_pictures(files: Iterable[Path]) -> None:
    """For the files of a folder or a glob, where those of other formats are passed over."""
    if unread := [str(file) for file in files if file.suffix.lower() in UNREAD_SUFFIXES]:
        more = f" and {len(unread) - NAMED_FILES} more" if len(unread) > NAMED_FILES else ""
        log.warning(
            "Pictures in a format that is not read are passed over: %s%s. Convert them to JPEG, PNG or TIFF.",
            ", ".join(unread[:NAMED_FILES]),
            more,
        )


def spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count` of them, at even steps."""
    count = min(count, len(items))
    return [items[step * len(items) // count] for step in range(count)]
