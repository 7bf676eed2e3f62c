"""Reading text within limits, and writing files so that a final name never holds half of one."""

import hashlib
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from deploy_rcnn.errors import UserError, require_file

PathLike = str | os.PathLike

MAX_JSON_BYTES, MAX_XML_BYTES, MAX_TEXT_BYTES, MAX_YAML_BYTES = 2 * 10**9, 5 * 10**8, 2 * 10**8, 2 * 10**6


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


def require_size(path: Path, limit: int) -> None:
    require_file(path)
    if (size := path.stat().st_size) > limit:
        raise UserError(f"{path} has {size / 1e6:.0f} MB, and the limit for such a file is {limit / 1e6:.0f} MB.")


def read_lines(path: Path) -> list[str]:
    """Those that are not blank, stripped."""
    require_size(path, MAX_TEXT_BYTES)
    try:
        return list(filter(None, map(str.strip, path.read_text(encoding="utf-8-sig").splitlines())))
    except (UnicodeError, OSError) as error:
        raise UserError(f"Cannot read {path} as UTF-8 text: {error}") from error


def read_yaml(path: Path) -> Any:
    """Every value is text, so that a class called `no` or `010` keeps its name."""
    import yaml

    require_size(path, MAX_YAML_BYTES)
    try:
        return yaml.load(path.read_bytes(), yaml.BaseLoader)
    except (yaml.YAMLError, OSError, RecursionError) as error:
        raise UserError(f"{path} is not readable YAML: {' '.join(str(error).split())}") from error


def check_output(path: Path, suffix: str) -> None:
    """Refuse an output name before the work that would fill it. Models are told apart by their suffix."""
    if path.suffix.lower() != suffix:
        raise UserError(f"The output's name must end in {suffix}, and {path} does not.")
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file to write.")


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)


def as_text(name: object) -> str:
    """A file's name for a document. Bytes in it that are not UTF-8 are shown as escapes."""
    return str(name).encode(errors="backslashreplace").decode()
