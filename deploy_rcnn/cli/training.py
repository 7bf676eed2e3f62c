"""The commands from data to a model."""

import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from deploy_rcnn import workflows
from deploy_rcnn.cli import reports
from deploy_rcnn.cli.options import (
    DATA_HELP,
    EXIT_STATUS,
    Data,
    Force,
    Images,
    InputSize,
    Json,
    parse_size,
    with_import_options,
)
from deploy_rcnn.cli.terminal import progress_bars
from deploy_rcnn.import_hints import ImportHints
from deploy_rcnn.presets import PRESETS


def demo(out: Annotated[Path, Option(metavar="DIR", help="Nothing in it is overwritten.")] = Path("demo")) -> None:
    """Go the whole road on drawn images, with no download."""
    with progress_bars() as progress:
        result = workflows.demo(out, progress=progress)
    reports.show_demo(result)
    raise Exit(EXIT_STATUS[result.run.parity.verdict])


def data(
    data: Data,
    images: Images = None,
    sheet: Annotated[Path | None, Option(metavar="S.jpg", help="Draw some labelled images there.")] = None,
    json: Json = False,
    force: Force = False,
) -> None:
    """List a data set's classes, splits, box sizes and problems."""
    with progress_bars() as progress:
        summary = workflows.inspect_data(data, images=images, sheet=sheet, force=force, progress=progress)
    (reports.show_json if json else reports.show_data)(summary)


@with_import_options
def train(
    hints: ImportHints,
    out: Annotated[Path, Option(metavar="RUN", help="A new folder for the checkpoint, ONNX file and engine.")],
    data: Annotated[Path | None, Argument(metavar="DATA", help=DATA_HELP)] = None,
    images: Images = None,
    model: Annotated[str | None, Option(metavar="|".join(PRESETS), help="By default, one for this hardware.")] = None,
    backbone: Annotated[str | None, Option(metavar="NAME", help="A timm model, in place of the preset's.")] = None,
    init: Annotated[Path | None, Option(metavar="MODEL", help="A checkpoint to fine-tune, from any framework.")] = None,
    pooling: Annotated[str | None, Option(metavar="align|max", help="ROIAlign, the default, or RoIPool.")] = None,
    epochs: Annotated[int | None, Option(metavar="N", help="By default 12 to 100, the more for less data.")] = None,
    minutes: Annotated[float | None, Option(metavar="M", help="Time from launch to the best checkpoint.")] = None,
    size: InputSize = None,
    seed: Annotated[int | None, Option(metavar="N", help="By default 0.")] = None,
    device: Annotated[str | None, Option(metavar="cpu|cuda|mps", help="By default, CUDA if it is usable.")] = None,
    settings: Annotated[
        Path | None, Option(metavar="S.yaml", help="Any settings, as in a run's settings.yaml.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in --out.")] = False,
    force: Annotated[bool, Option("--force", help="Replace the run in --out.")] = False,
) -> None:
    """Train, then export, build an engine and check parity."""
    started = time.monotonic()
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
            settings=settings,
            resume=resume,
            hints=hints,
            force=force,
            progress=progress,
            started=started,
        )
    reports.show_training(run, data, images)
    raise Exit(EXIT_STATUS[run.parity.verdict])
