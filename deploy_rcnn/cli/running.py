"""The commands that run a model, and judge it."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from deploy_rcnn import workflows
from deploy_rcnn.cli import reports
from deploy_rcnn.cli.options import (
    EXIT_STATUS,
    Data,
    Device,
    Force,
    Images,
    Json,
    Model,
    RunPrecision,
    with_import_options,
)
from deploy_rcnn.cli.terminal import progress_bars
from deploy_rcnn.import_hints import ImportHints

Coco = Annotated[Path | None, Option(metavar="R.json", help="Write COCO results there, with every score.")]


@with_import_options
def predict(
    hints: ImportHints,
    model: Model,
    inputs: Annotated[list[Path], Argument(metavar="INPUT...", help="Images, videos, folders and globs.")],
    json: Json = False,
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Write a .json or .csv file.")] = None,
    coco: Coco = None,
    draw: Annotated[Path | None, Option(metavar="DIR", help="Write images and videos there, with their boxes.")] = None,
    threshold: Annotated[float, Option(metavar="T", help="The lowest score to show.")] = 0.5,
    device: Device = None,
    precision: RunPrecision = None,
    force: Force = False,
) -> None:
    """Find the objects in images and videos."""
    with progress_bars() as progress:
        found = workflows.stream_predictions(
            model,
            inputs,
            threshold=threshold,
            output=output,
            coco=coco,
            draw=draw,
            device=device,
            precision=precision,
            hints=hints,
            force=force,
            progress=progress,
        )
        reports.show_predictions(found, json, written=[path for path in (output, coco) if path])


@with_import_options
def evaluate(
    hints: ImportHints,
    model: Model,
    data: Data,
    split: Annotated[str | None, Option(metavar="NAME", help="By default test, else val, else all.")] = None,
    images: Images = None,
    coco: Coco = None,
    json: Json = False,
    device: Device = None,
    precision: RunPrecision = None,
    force: Force = False,
) -> None:
    """Score a model on labelled images, with COCO's AP."""
    with progress_bars() as progress:
        result = workflows.evaluate(
            model,
            data,
            split=split,
            images=images,
            coco=coco,
            device=device,
            precision=precision,
            hints=hints,
            force=force,
            progress=progress,
        )
    reports.show_evaluation(result, json)


@with_import_options
def parity(
    hints: ImportHints,
    reference: Annotated[Path, Argument(metavar="REFERENCE", help="A model, a file from --save, or COCO results.")],
    candidates: Annotated[list[Path] | None, Argument(metavar="CANDIDATE...")] = None,
    data: Annotated[Path | None, Option("--data", metavar="DATA", help="A data set, or a folder of images.")] = None,
    images: Images = None,
    stages: Annotated[bool, Option("--stages", help="Show each stage's error even on a pass.")] = False,
    report: Annotated[Path | None, Option(metavar="R.html", help="Write a page with pictures and plots.")] = None,
    save: Annotated[Path | None, Option(metavar="R.npz", help="Store the reference, for another machine.")] = None,
    json: Json = False,
    device: Device = None,
    force: Force = False,
) -> None:
    """Check that forms of a model find the same objects."""
    with progress_bars() as progress:
        result = workflows.parity(
            reference,
            *candidates or (),
            data=data,
            images=images,
            stages=stages,
            report=report,
            save=save,
            device=device,
            hints=hints,
            force=force,
            progress=progress,
        )
    (reports.show_json if json else reports.show_parity)(result)
    raise Exit(EXIT_STATUS[result.verdict])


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


def doctor(
    gpu: Annotated[bool, Option("--gpu", help="Also build and run each detection op; about two minutes.")] = False,
    json: Json = False,
) -> None:
    """Say what is installed, whether it fits the GPU's driver, and what each missing part would allow."""
    parts = workflows.doctor()
    if not json:
        reports.show_doctor(parts)
    elif not gpu:
        reports.show_json(parts)
    if not gpu:
        return
    with progress_bars() as progress:
        check = workflows.check_gpu(progress)
    if json:
        reports.show_json({"parts": parts, "gpu": check})
    else:
        reports.show_gpu_check(check)
    raise Exit(EXIT_STATUS[check.verdict])
