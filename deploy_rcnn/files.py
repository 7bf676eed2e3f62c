"""Writing files so that a final name never holds half of one."""

import hashlib
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from deploy_rcnn.errors import UserError

PathLike = str | os.PathLike


@contextmanager
def drafts_of(*paths: Path) -> Iterator[list[Path]]:
    """Hidden names to write to. They get the final names when the block ends well, and else are removed."""
    drafts = [path.with_name(f".{uuid.uuid4().hex}.partial{path.suffix}") for path in paths]
    try:
        for path in paths:
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
        yield drafts
        for path, draft in zip(paths, drafts, strict=True):
            with writing(path), draft.open("rb+") as file:
                os.fsync(file.fileno())
        for path, draft in zip(paths, drafts, strict=True):
            with writing(path):
                draft.replace(path)
    finally:
        for draft in filter(os.path.exists, drafts):
            draft.unlink()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error


def write_files(contents: Mapping[Path, bytes]) -> None:
    """No file gets its name until all are whole."""
    with drafts_of(*contents) as drafts:
        for (path, content), draft in zip(contents.items(), drafts, strict=True):
            with writing(path):
                draft.write_bytes(content)


def cache_file(name: str) -> Path | None:
    """Where to keep something that only saves time; None with no home to write in."""
    with suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "deploy-rcnn")
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder / re.sub(r"[\s/]+", "-", name)
    return None


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)


def as_text(name: object) -> str:
    """A file's name for a document. Bytes in it that are not UTF-8 are shown as escapes."""
    return str(name).encode(errors="backslashreplace").decode()
