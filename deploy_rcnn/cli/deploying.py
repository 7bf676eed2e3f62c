"""The commands from one form of a model to the next."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from deploy_rcnn import workflows
from deploy_rcnn.cli import reports
from deploy_rcnn.cli.options import (
    DATA_HELP,
    EXIT_STATUS,
    Device,
    Force,
    Images,
    InputSize,
    Json,
    parse_batches,
    parse_size,
    parse_sizes,
    with_import_options,
)
from deploy_rcnn.cli.terminal import progress_bars
from deploy_rcnn.errors import UserError
from deploy_rcnn.import_hints import ImportHints

Checkpoint = Annotated[
    Path, Argument(metavar="CHECKPOINT", help="Ours, or torchvision's, detectron2's or MMDetection's.")
]
MaxApDrop = Annotated[float, Option(metavar="POINTS", help="The AP, in points of 100, that may be lost against FP32.")]
Examples = Annotated[
    Path | None, Option("--data", metavar="DATA", help="Images like those to come; labels are optional.")
]


def _parse_value_range(text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        raise UserError(f"--value-range is two numbers, as in 0,4095, not '{text}'.") from None
    return low, high


@with_import_options
def export(
    hints: ImportHints,
    model: Checkpoint,
    output: Annotated[Path, Option("--output", "-o", metavar="M.onnx")],
    size: InputSize = None,
    precision: Annotated[str, Option(metavar="fp32|fp16|int8", help="int8 needs --data.")] = "fp32",
    data: Examples = None,
    max_ap_drop: MaxApDrop = 1.0,
    max_detections: Annotated[int | None, Option(metavar="K", help="The most detections an image.")] = None,
    proposals: Annotated[int | None, Option(metavar="R", help="Proposals an image for the box head.")] = None,
    nms_iou: Annotated[float | None, Option(metavar="T", help="The final NMS's IoU threshold.")] = None,
    value_range: Annotated[
        str | None, Option(metavar="LOW,HIGH", help="Black and white, in pictures of more than 8 bits.")
    ] = None,
    force: Force = False,
) -> None:
    """Write a checkpoint as one ONNX file."""
    with progress_bars() as progress:
        path = workflows.export(
            model,
            output,
            size=parse_size(size),
            precision=precision,
            data=data,
            max_ap_drop=max_ap_drop,
            max_detections=max_detections,
            proposals=proposals,
            nms_iou=nms_iou,
            value_range=_parse_value_range(value_range),
            hints=hints,
            force=force,
            progress=progress,
        )
    reports.show_export(model, path, hints)


def build(
    model: Annotated[Path, Argument(metavar="M.onnx")],
    output: Annotated[Path, Option("--output", "-o", metavar="M.engine")],
    size: Annotated[
        str | None, Option(metavar="HxW[-HxW]", help="One size to scale images to fit, or a range.")
    ] = None,
    batch: Annotated[str, Option(metavar="N[-N]", help="Images a call, or a range.")] = "1",
    precision: Annotated[str | None, Option(metavar="fp32|fp16|int8", help="By default, the file's own.")] = None,
    lowering: Annotated[str | None, Option(metavar="plugins|plugin-free", help="By default, the faster here.")] = None,
    data: Examples = None,
    max_ap_drop: MaxApDrop = 1.0,
    for_gpu: Annotated[float | None, Option(metavar="8.9", help="Build for another compute capability.")] = None,
    version_compatible: Annotated[bool, Option("--version-compatible", help="Let later TensorRTs load it.")] = False,
    lower_only: Annotated[bool, Option("--lower-only", help="Write TensorRT's input, as .onnx, for trtexec.")] = False,
    force: Force = False,
) -> None:
    """Build a TensorRT engine. With a GPU, keep the fastest one that agrees."""
    with progress_bars() as progress:
        built = workflows.build(
            model,
            output,
            size=parse_sizes(size),
            batch=parse_batches(batch),
            precision=precision,
            lowering=lowering,
            data=data,
            max_ap_drop=max_ap_drop,
            for_gpu=for_gpu,
            version_compatible=version_compatible,
            lower_only=lower_only,
            force=force,
            progress=progress,
        )
    reports.show_build(built)
    raise Exit(EXIT_STATUS[built.check.verdict] if built.check else 0)


@with_import_options
def optimize(
    hints: ImportHints,
    model: Checkpoint,
    output: Annotated[Path, Option("--output", "-o", metavar="OUT", help="An .onnx or an .engine file.")],
    data: Annotated[Path, Option("--data", metavar="DATA", help=f"{DATA_HELP} Labels are optional.")],
    max_ap_drop: MaxApDrop = 1.0,
    images: Images = None,
    json: Json = False,
    device: Device = None,
    force: Force = False,
) -> None:
    """Find the fastest model within a loss of accuracy."""
    with progress_bars() as progress:
        result = workflows.optimize(
            model,
            output,
            data=data,
            max_ap_drop=max_ap_drop,
            images=images,
            device=device,
            hints=hints,
            force=force,
            progress=progress,
        )
    (reports.show_json if json else reports.show_optimized)(result)


@with_import_options
def bundle(
    hints: ImportHints,
    model: Annotated[Path, Argument(metavar="MODEL", help="A checkpoint or an ONNX file.")],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="A folder of its own.")],
    server: Annotated[str, Option("--for", metavar="triton")] = "triton",
    name: Annotated[str, Option("--name", metavar="NAME", help="The model's name on the server.")] = "detector",
    batch: Annotated[int, Option(metavar="N", help="The most requests that share a call.")] = 8,
    force: Force = False,
) -> None:
    """Write a model repository for Triton Inference Server."""
    with progress_bars() as progress:
        result = workflows.bundle(
            model, output, server=server, name=name, batch=batch, hints=hints, force=force, progress=progress
        )
    reports.show_bundle(result)
