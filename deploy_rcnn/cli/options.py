"""The arguments that several commands share, and how their text is read."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from deploy_rcnn.config import Size
from deploy_rcnn.errors import UserError

Model = Annotated[Path, Argument(metavar="MODEL", help="A .safetensors checkpoint, an .onnx file or an .engine.")]
Data = Annotated[Path, Argument(metavar="DATA", help="A COCO or Pascal VOC folder, or a COCO file.")]
Images = Annotated[Path | None, Option(metavar="DIR", help="Where the images are, if not with the annotations.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
Device = Annotated[str | None, Option(metavar="cpu|cuda", help="By default, a GPU if one is usable.")]
InputSize = Annotated[str | None, Option(metavar="HxW", help="Fix the input size, and scale images to fit it.")]


def parse_size(text: str | None) -> Size | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"(\d{1,9})x(\d{1,9})", text.strip().lower())):
        raise UserError(f"--size is height x width, as in 800x1344, not '{text}'.")
    return int(found[1]), int(found[2])


def parse_classes(text: str | None) -> list[str] | None:
    """Names between commas, or a file with one a line."""
    if text is None:
        return None
    if "," in text or not (Path(text).is_file() or text.endswith((".txt", ".names"))):
        return [name.strip() for name in text.split(",")]
    try:
        return [line.strip() for line in Path(text).read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    except (UnicodeError, OSError) as error:
        raise UserError(f"Cannot read the class names in {text}: {error}") from error
