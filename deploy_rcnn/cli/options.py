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
DATA_HELP = "A folder or file of COCO, Pascal VOC, YOLO, CVAT, labelme, Label Studio, VIA, Create ML or CSV."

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


def _numbers(text: str, option: str, above: float = 0) -> tuple[float, ...]:
    with suppress(ValueError):
        if all(above < number < math.inf for number in map(float, text.split(","))):
            return tuple(map(float, text.split(",")))
    raise UserError(f"{option} takes {'positive ' if above == 0 else ''}numbers between commas, not '{text}'.")


def _built_with(metavar: str, meaning: str) -> Any:
    return Option(metavar=metavar, help=meaning, rich_help_panel="What a torchvision state dict does not show")


def _hints(
    classes: Annotated[str | None, Option(metavar="NAMES", help="Class names: a,b,c or a file of lines.")] = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="Import: detectron2's or MMDetection's config.")] = None,
    boxes_only: Annotated[bool, Option("--boxes-only", help="Import: leave out a mask or keypoint head.")] = False,
    variant: Annotated[
        str | None, Option(metavar="800|320|pytorch|caffe", help="Import: which MobileNet or ResNet style.")
    ] = None,
    min_size: Annotated[
        int | None, Option(metavar="N", min=0, help="Import: the short side after resizing; 0 for no resizing.")
    ] = None,
    max_size: Annotated[int | None, Option(metavar="N", min=1, help="Import: the limit on the long side.")] = None,
    weights: Annotated[str | None, Option(metavar="KEY", help="Import: which set of weights, as model_ema.")] = None,
    anchor_sizes: Annotated[str | None, _built_with("16,32/64,128", "The anchors' sizes, by level.")] = None,
    anchor_ratios: Annotated[str | None, _built_with("0.5,1,2", "The anchors' aspect ratios.")] = None,
    image_mean: Annotated[str | None, _built_with("R,G,B", "The mean of pixels from 0 to 1.")] = None,
    image_std: Annotated[str | None, _built_with("R,G,B", "Their standard deviation.")] = None,
    output_stride: Annotated[int | None, _built_with("16|8", "Dilation in the ResNet's last stage, or two.")] = None,
    norm_eps: Annotated[float | None, _built_with("X", "The batch norms' eps.")] = None,
    rpn_pre_nms_top_n: Annotated[int | None, _built_with("N", "Proposals a level, before NMS.")] = None,
    rpn_post_nms_top_n: Annotated[int | None, _built_with("N", "Proposals after NMS.")] = None,
    rpn_nms_thresh: Annotated[float | None, _built_with("IOU", "Of the proposals' NMS.")] = None,
    rpn_score_thresh: Annotated[float | None, _built_with("X", "The lowest score of a proposal.")] = None,
    box_score_thresh: Annotated[float | None, _built_with("X", "The lowest score of a detection.")] = None,
    box_nms_thresh: Annotated[float | None, _built_with("IOU", "Of the detections' NMS.")] = None,
    box_detections_per_img: Annotated[int | None, _built_with("N", "The most detections an image.")] = None,
    bbox_reg_weights: Annotated[str | None, _built_with("10,10,5,5", "The weights of the box head's deltas.")] = None,
    sampling_ratio: Annotated[int | None, _built_with("N", "ROIAlign's samples a bin side.")] = None,
    canonical_scale: Annotated[
        float | None, _built_with("N", "The side of a box that is cropped at stride 16.")
    ] = None,
) -> ImportHints:
    values = dict(locals())
    for name in ("anchor_ratios", "image_mean", "image_std", "bbox_reg_weights"):
        if values[name] is not None:
            values[name] = _numbers(
                values[name], f"--{name.replace('_', '-')}", -math.inf if name == "image_mean" else 0
            )
    if anchor_sizes is not None:
        values["anchor_sizes"] = tuple(_numbers(row, "--anchor-sizes") for row in anchor_sizes.split("/"))
    values["classes"] = parse_classes(classes)
    return ImportHints(**values)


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
