"""The commands. Each imports its workflow when it runs, so that `--help` starts at once."""

import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from deploy_rcnn.cli import reports
from deploy_rcnn.cli.options import (
    Data,
    Device,
    Images,
    InputSize,
    Json,
    Model,
    RunPrecision,
    parse_size,
    with_import_options,
)
from deploy_rcnn.cli.terminal import progress_bars
from deploy_rcnn.import_hints import ImportHints
from deploy_rcnn.presets import PRESETS

app = Typer(
    help="Train a Faster R-CNN, export it to ONNX, build a TensorRT engine, and prove that they agree.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}


@app.command()
def demo(out: Annotated[Path, Option(metavar="DIR", help="Nothing in it is overwritten.")] = Path("demo")) -> None:
    """Go the whole road on drawn images, with no download."""
    from deploy_rcnn import workflows

    with progress_bars() as progress:
        result = workflows.demo(out, progress=progress)
    reports.show_demo(result)
    raise Exit(_EXIT_STATUS[result.run.parity.verdict])


@app.command()
def data(data: Data, images: Images = None, json: Json = False) -> None:
    """List a data set's classes, splits and problems."""
    from deploy_rcnn import workflows

    (reports.show_json if json else reports.show_data)(workflows.inspect_data(data, images=images))


@app.command()
@with_import_options
def train(
    hints: ImportHints,
    data: Data,
    out: Annotated[Path, Option(metavar="RUN", help="A new folder for the checkpoint, ONNX file and engine.")],
    images: Images = None,
    model: Annotated[str | None, Option(metavar="|".join(PRESETS), help="By default, one for this hardware.")] = None,
    backbone: Annotated[str | None, Option(metavar="NAME", help="A timm model, in place of the preset's.")] = None,
    init: Annotated[Path | None, Option(metavar="MODEL", help="A checkpoint to fine-tune, from any framework.")] = None,
    pooling: Annotated[str | None, Option(metavar="align|max", help="ROIAlign, the default, or RoIPool.")] = None,
    epochs: Annotated[int | None, Option(metavar="N", help="By default 12 to 100, the more for less data.")] = None,
    minutes: Annotated[float | None, Option(metavar="M", help="Time from launch to the best checkpoint.")] = None,
    size: InputSize = None,
    seed: Annotated[int, Option(metavar="N")] = 0,
    device: Annotated[str | None, Option(metavar="cpu|cuda|mps", help="By default, CUDA if it is usable.")] = None,
) -> None:
    """Train, then export, build an engine and check parity."""
    started = time.monotonic()
    from deploy_rcnn import workflows

    with progress_bars() as progress:
        run = workflows.train(
            data,
            out,
            images=images,
            model=model,
            backbone=backbone,
            init=init,
            pooling=pooling,
            epochs=epochs,
            minutes=minutes,
            size=parse_size(size),
            seed=seed,
            device=device,
            hints=hints,
            progress=progress,
            started=started,
        )
    reports.show_training(run, data, images)
    raise Exit(_EXIT_STATUS[run.parity.verdict])


@app.command()
@with_import_options
def export(
    hints: ImportHints,
    model: Annotated[
        Path, Argument(metavar="CHECKPOINT", help="Ours, or torchvision's, detectron2's or MMDetection's.")
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="M.onnx")],
    size: InputSize = None,
    max_detections: Annotated[int | None, Option(metavar="K", help="The most detections an image.")] = None,
    proposals: Annotated[int | None, Option(metavar="R", help="Proposals an image for the box head.")] = None,
    nms_iou: Annotated[float | None, Option(metavar="T", help="The final NMS's IoU threshold.")] = None,
) -> None:
    """Write a checkpoint as one ONNX file."""
    from deploy_rcnn import workflows

    with progress_bars() as progress:
        path = workflows.export(
            model,
            output,
            size=parse_size(size),
            max_detections=max_detections,
            proposals=proposals,
            nms_iou=nms_iou,
            hints=hints,
            progress=progress,
        )
    reports.show_export(model, path, hints)


@app.command()
def build(
    model: Annotated[Path, Argument(metavar="M.onnx")],
    output: Annotated[Path, Option("--output", "-o", metavar="M.engine")],
    size: InputSize = None,
    batch: Annotated[int, Option(metavar="N", help="Images a call.")] = 1,
    lowering: Annotated[str | None, Option(metavar="plugins|plugin-free", help="By default, what works here.")] = None,
    data: Annotated[Path | None, Option("--data", metavar="DATA", help="Images to size and check it by.")] = None,
    lower_only: Annotated[bool, Option("--lower-only", help="Write TensorRT's input, as .onnx, for trtexec.")] = False,
) -> None:
    """Build a TensorRT engine, and check it where there is a GPU."""
    from deploy_rcnn import workflows

    with progress_bars() as progress:
        built = workflows.build(
            model,
            output,
            size=parse_size(size),
            batch=batch,
            lowering=lowering,
            data=data,
            lower_only=lower_only,
            progress=progress,
        )
    reports.show_build(built)
    raise Exit(_EXIT_STATUS[built.check.verdict] if built.check else 0)


@app.command()
@with_import_options
def predict(
    hints: ImportHints,
    model: Model,
    inputs: Annotated[list[Path], Argument(metavar="INPUT...", help="Image files and folders.")],
    json: Json = False,
    draw: Annotated[Path | None, Option(metavar="DIR", help="Write the images there, with their boxes.")] = None,
    threshold: Annotated[float, Option(metavar="T", help="The lowest score to show.")] = 0.5,
    device: Device = None,
    precision: RunPrecision = None,
) -> None:
    """Find the objects in images."""
    from deploy_rcnn import workflows

    with progress_bars() as progress:
        found = workflows.predict(
            model,
            inputs,
            threshold=threshold,
            draw=draw,
            device=device,
            precision=precision,
            hints=hints,
            progress=progress,
        )
    reports.show_predictions(found, json)


@app.command("eval")
@with_import_options
def evaluate(
    hints: ImportHints,
    model: Model,
    data: Data,
    split: Annotated[str | None, Option(metavar="NAME", help="By default test, else val, else all.")] = None,
    images: Images = None,
    json: Json = False,
    device: Device = None,
    precision: RunPrecision = None,
) -> None:
    """Score a model on labelled images, with COCO's AP."""
    from deploy_rcnn import workflows

    with progress_bars() as progress:
        result = workflows.evaluate(
            model, data, split=split, images=images, device=device, precision=precision, hints=hints, progress=progress
        )
    reports.show_evaluation(result, json)


@app.command()
@with_import_options
def parity(
    hints: ImportHints,
    reference: Annotated[Path, Argument(metavar="REFERENCE", help="A model, or a COCO results file.")],
    candidates: Annotated[list[Path], Argument(metavar="CANDIDATE...")],
    data: Annotated[Path, Option("--data", metavar="DATA", help="A data set, or a folder of images.")],
    images: Images = None,
    stages: Annotated[bool, Option("--stages", help="Show each stage's error even on a pass.")] = False,
    json: Json = False,
    device: Device = None,
) -> None:
    """Check that forms of a model find the same objects."""
    from deploy_rcnn import workflows

    with progress_bars() as progress:
        result = workflows.parity(
            reference,
            *candidates,
            data=data,
            images=images,
            stages=stages,
            device=device,
            hints=hints,
            progress=progress,
        )
    (reports.show_json if json else reports.show_parity)(result)
    raise Exit(_EXIT_STATUS[result.verdict])


@app.command()
@with_import_options
def bench(
    hints: ImportHints,
    models: Annotated[list[Path], Argument(metavar="MODEL...", help="Checkpoints, ONNX files and engines.")],
    data: Annotated[Path | None, Option("--data", metavar="DATA", help="Images. By default, drawn ones.")] = None,
    batch: Annotated[int | None, Option(metavar="N", help="Images a call. By default 1, or an engine's own.")] = None,
    seconds: Annotated[float, Option(metavar="S", help="How long to time each model's latency.")] = 3.0,
    json: Json = False,
    device: Device = None,
    precision: RunPrecision = None,
) -> None:
    """Time models, from image files to detections."""
    from deploy_rcnn import workflows

    with progress_bars() as progress:
        results = workflows.bench(
            *models,
            data=data,
            batch=batch,
            seconds=seconds,
            device=device,
            precision=precision,
            hints=hints,
            progress=progress,
        )
    (reports.show_json if json else reports.show_benchmarks)(results)


@app.command()
def doctor(json: Json = False) -> None:
    """Say what is installed, and what each missing part would allow."""
    from deploy_rcnn import workflows

    (reports.show_json if json else reports.show_doctor)(workflows.doctor())
