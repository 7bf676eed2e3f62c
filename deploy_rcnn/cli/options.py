"""The arguments that several commands share, and how their text is read."""

import inspect
import math
import re
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from deploy_rcnn.config import Size
from deploy_rcnn.errors import UserError
from deploy_rcnn.import_hints import ImportHints
from deploy_rcnn.text_files import read_lines

EXIT_STATUS = {"pass": 0, "saved": 0, "fail": 1, "inconclusive": 3}
DATA_HELP = "A folder or file of COCO, Pascal VOC, YOLO, CVAT, labelme or Label Studio."

Model = Annotated[Path, Argument(metavar="MODEL", help="A checkpoint (ours or another framework's), .onnx or .engine.")]
Data = Annotated[Path, Argument(metavar="DATA", help=DATA_HELP)]
Images = Annotated[Path | None, Option(metavar="DIR", help="Where the images are, if not with the annotations.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
Force = Annotated[bool, Option("--force", help="Replace a file that deploy-rcnn did not write.")]
Device = Annotated[str | None, Option(metavar="cpu|cuda", help="By default, a GPU if one is usable.")]
RunPrecision = Annotated[str | None, Option(metavar="fp32|fp16|bf16", help="For a checkpoint. By default fp32.")]
InputSize = Annotated[str | None, Option(metavar="HxW", help="Fix the input size, and scale images to fit it.")]


def parse_size(text: str | None) -> Size | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"(\d{1,9})x(\d{1,9})", text.strip().lower())):
        raise UserError(f"--size is height x width, as in 800x1344, not '{text}'.")
    return int(found[1]), int(found[2])


def parse_sizes(text: str | None) -> Any:
    """One size, or the two ends of a range."""
    return tuple(map(parse_size, text.split("-", 1))) if text and "-" in text else parse_size(text)


def parse_batches(text: str) -> int | tuple[int, int]:
    if not (found := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", text.strip())):
        raise UserError(f"--batch is a number, or a range such as 1-8, not '{text}'.")
    return (int(found[1]), int(found[2])) if found[2] else int(found[1])


def parse_classes(text: str | None) -> tuple[str, ...] | None:
    """Names between commas, or a file with one a line."""
    if text is None:
        return None
    if "," in text or not (Path(text).is_file() or text.endswith((".txt", ".names"))):
        return tuple(name.strip() for name in text.split(","))
    return tuple(read_lines(Path(text)))


def _numbers(text: str, option: str) -> tuple[float, ...]:
    with suppress(ValueError):
        if all(0 < number < math.inf for number in map(float, text.split(","))):
            return tuple(map(float, text.split(",")))
    raise UserError(f"{option} takes positive numbers between commas, not '{text}'.")


def _hints(
    classes: Annotated[str | None, Option(metavar="NAMES", help="Class names: a,b,c or a file of lines.")] = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="Import: detectron2's or MMDetection's config.")] = None,
    boxes_only: Annotated[bool, Option("--boxes-only", help="Import: leave out a mask or keypoint head.")] = False,
    variant: Annotated[
        str | None, Option(metavar="800|320|pytorch|caffe", help="Import: which MobileNet or ResNet style.")
    ] = None,
    anchor_sizes: Annotated[str | None, Option(metavar="16,32/64,128", help="Import: torchvision's, by level.")] = None,
    anchor_ratios: Annotated[str | None, Option(metavar="0.5,1,2", help="Import: torchvision's.")] = None,
    min_size: Annotated[int | None, Option(metavar="N", min=1, help="Import: the short side after resizing.")] = None,
    max_size: Annotated[int | None, Option(metavar="N", min=1, help="Import: the limit on the long side.")] = None,
) -> ImportHints:
    sizes = tuple(_numbers(row, "--anchor-sizes") for row in anchor_sizes.split("/")) if anchor_sizes else None
    ratios = _numbers(anchor_ratios, "--anchor-ratios") if anchor_ratios else None
    return ImportHints(config, parse_classes(classes), boxes_only, variant, sizes, ratios, min_size, max_size)


def with_import_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options of `_hints`, which reach it as its one argument `hints`."""
    shared = inspect.signature(_hints).parameters
    own = inspect.signature(command).parameters

    @wraps(command)
    def run(**arguments: Any) -> None:
        hints = _hints(**{name: arguments.pop(name) for name in shared})
        command(hints=hints, **arguments)

    parameters = [parameter for name, parameter in {**own, **shared}.items() if name != "hints"]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
