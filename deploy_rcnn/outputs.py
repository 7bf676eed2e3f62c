"""Which existing files a command may replace: empty ones, and earlier outputs of ours.

Ours are known by their content, so that it holds on any machine and after a copy. Pictures and videos could be
anyone's, so those that we draw end with `MARK`.
"""

import json
import mmap
import os
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from deploy_rcnn.description import METADATA_KEY
from deploy_rcnn.errors import UserError
from deploy_rcnn.files import PathLike, sha256

_SIGNATURE = b"drawn by deploy-rcnn"
MARK = (8 + len(_SIGNATURE)).to_bytes(4, "big") + b"free" + _SIGNATURE
"""In an MP4 file it is a box that players skip. Image decoders stop before it, and an editor drops it when it saves."""

CSV_HEADER = b"image,frame,label,score,x1,y1,x2,y2"
LONGEST_LINE = 2**24


def check_output(path: Path, *suffixes: str, inputs: Iterable[object] = (), force: bool = False) -> None:
    """Refuse an output before the work that would fill it. Models are told apart by their suffix."""
    if path.suffix.lower() not in suffixes:
        raise UserError(f"The output's name must end in {' or '.join(suffixes)}, and {path} does not.")
    check_replaceable([path], inputs, force)


def check_replaceable(paths: Iterable[Path], inputs: Iterable[object], force: bool) -> None:
    """`inputs` are the files and data folders that the command reads; any that is no path is passed over."""
    if not (existing := _existing(paths)):
        return
    read = _existing(Path(x) for x in inputs if isinstance(x, PathLike))
    files = set(map(_identity, read))
    folders = {x.resolve() for x in read if x.is_dir()}
    for path in existing:
        if not path.is_file():
            raise UserError(f"{path} is a folder. Name a file to write.")
        ours = is_ours(path)
        if _identity(path) in files or not (ours or folders.isdisjoint(path.resolve().parents)):
            raise UserError(f"{path} is an input of this command, which would replace it. Choose another name.")
        if not ours and not force:
            raise UserError(f"{path} exists, and deploy-rcnn did not write it. Choose another name, or give --force.")


def _existing(paths: Iterable[Path]) -> list[Path]:
    """An engine comes with its description."""
    pairs = ((path, Path(f"{path}.json")) if path.suffix.lower() == ".engine" else (path,) for path in paths)
    return [path for pair in pairs for path in pair if path.exists()]


def _identity(path: Path) -> tuple[int, int]:
    """The same through links, and under any spelling of the name."""
    status = path.stat()
    return status.st_dev, status.st_ino


def is_ours(path: Path) -> bool:
    """Whether a file is empty, or one that some command of ours wrote."""
    with suppress(OSError, ValueError, KeyError, TypeError, zipfile.BadZipFile):
        return not path.stat().st_size or _BY_SUFFIX.get(path.suffix.lower(), _is_drawing)(path)
    return False


def _first_line(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.readline(LONGEST_LINE)


def _is_drawing(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(-len(MARK), os.SEEK_END)
        return file.read() == MARK


def _is_onnx(path: Path) -> bool:
    """Its description comes after the weights, so this reads little of one of ours."""
    entry = bytes([0x0A, len(METADATA_KEY)]) + METADATA_KEY.encode() + b"\x12"  # a key and a value, in protobuf
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.rfind(entry) >= 0


def _is_engine(path: Path) -> bool:
    return json.loads(Path(f"{path}.json").read_bytes())["plan_sha256"] == sha256(path.read_bytes())


def _is_json(path: Path) -> bool:
    """Our lists have an item a line, with no spaces. Labels and other programs' results are laid out otherwise."""
    if path.name.lower().endswith(".engine.json"):
        return "plan_sha256" in json.loads(path.read_bytes())
    line = _first_line(path)
    if line == b"[]\n":
        return True
    if not line.startswith(b'[{"image') or not line.endswith((b",\n", b"]\n")) or b'": ' in line[:16]:
        return False
    keys = set(json.loads(line[1:-2]))
    return keys >= {"image", "detections", "full"} or keys == {"image_id", "category_id", "bbox", "score"}


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b">\n<title>Parity: " in file.read(512)


def _is_reference(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive, archive.open("index.npy") as index:
        return b'{"model":' in index.read(512)


_BY_SUFFIX: dict[str, Callable[[Path], bool]] = {
    ".onnx": _is_onnx,
    ".engine": _is_engine,
    ".json": _is_json,
    ".csv": lambda path: _first_line(path) == CSV_HEADER + b"\r\n",
    ".html": _is_report,
    ".npz": _is_reference,
}
