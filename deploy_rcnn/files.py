"""Writing files so that a final name never holds half of one."""

import hashlib
import os
import uuid
from collections.abc import Mapping
from pathlib import Path

from deploy_rcnn.errors import UserError

PathLike = str | os.PathLike


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Write every file under a temporary name, and rename them only when all are whole."""
    drafts = {path: path.with_name(f".{uuid.uuid4().hex}.partial") for path in contents}
    try:
        for path, draft in drafts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:
                file.write(contents[path])
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        for draft in filter(Path.exists, drafts.values()):
            draft.unlink()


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
