"""Finding files with the same bytes, while reading few of them."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from pathlib import Path

_PIECE = 4096  # bytes


def find_copies(files: Iterable[Path], originals: Iterable[Path]) -> dict[Path, Path]:
    """Each of `files` that is one of `originals` or has the same bytes, with that original."""
    groups = [(list(files), list(originals))]
    for key in (os.path.getsize, _middle, _digest):  # uncompressed images all have one size
        groups = [group for own, others in groups if own and others for group in _alike(own, others, key)]
    return {file: others[0] for own, others in groups for file in own}


def _alike(
    files: list[Path], originals: list[Path], key: Callable[[Path], Hashable]
) -> list[tuple[list[Path], list[Path]]]:
    groups: dict[Hashable, tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
    for side, paths in enumerate((files, originals)):
        for path in paths:
            with suppress(OSError):  # a file that cannot be read is named when it is decoded
                groups[key(path)][side].append(path)
    return [group for group in groups.values() if all(group)]


def _middle(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(file.seek(0, os.SEEK_END) // 2)
        return hashlib.sha256(file.read(_PIECE)).digest()


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()
