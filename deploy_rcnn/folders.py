"""Finding the images in a folder, and choosing some of them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from deploy_rcnn.errors import UserError, require_file

T = TypeVar("T")

IMAGE_SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}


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
    if images := [file for file in visible_files(path) if file.suffix.lower() in IMAGE_SUFFIXES]:
        return images
    raise UserError(f"There are no images in {path}.")


def spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count` of them, at even steps."""
    count = min(count, len(items))
    return [items[step * len(items) // count] for step in range(count)]
