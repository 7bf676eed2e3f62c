"""`train` and `demo`."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deploy_rcnn import run_files
from deploy_rcnn.data import log_problems, read_dataset
from deploy_rcnn.data.shapes import write_shapes
from deploy_rcnn.engine.checked_build import Built
from deploy_rcnn.engine.toolchain import NoTensorRT
from deploy_rcnn.errors import UserError, require_torch
from deploy_rcnn.files import PathLike, optional_path
from deploy_rcnn.folders import spread
from deploy_rcnn.import_hints import LIVE, NO_HINTS, ImportHints
from deploy_rcnn.model_files import check_hints, is_live, load_model
from deploy_rcnn.progress import Progress, silent
from deploy_rcnn.train.folder import check_unused, claimed
from deploy_rcnn.train.settings import PATHS, Settings, as_settings, read_settings
from deploy_rcnn.validate.metrics import Metrics
from deploy_rcnn.workflows.building import build
from deploy_rcnn.workflows.comparing import Parity, parity
from deploy_rcnn.workflows.evaluating import Evaluation, evaluate
from deploy_rcnn.workflows.exporting import export
from deploy_rcnn.workflows.predicting import predict

if TYPE_CHECKING:
    from deploy_rcnn.train.run import Learnt

log = logging.getLogger(__name__)

PARITY_IMAGES = 32
USABLE_AP50 = 0.2
ENOUGH_EPOCHS = 30  # after as many, a low AP is not for want of time
DEMO_IMAGES = {"train": 480, "val": 32, "test": 48}
DEMO_EPOCHS = 6


@dataclass(frozen=True)
class Run:
    checkpoint: Path
    validation: Metrics
    onnx: Path
    engine: Built | None  # None where there is no TensorRT
    parity: Parity
    advice: str | None = None  # for a model that finds too little to be used

    @property
    def model(self) -> Path:
        """What to run on this machine: the engine if it has run here, and else the ONNX file."""
        return self.engine.path if self.engine and self.engine.check else self.onnx


@dataclass(frozen=True)
class Demo:
    run: Run
    test: Evaluation
    drawings: Path


def train(data: PathLike | None = None, out: PathLike = "run", *, progress: Progress = silent, **options: Any) -> Run:
    """Train, export, build an engine where TensorRT is installed, and check the parity of all that can run here.

    `options` are those of `learn_only`.
    """
    learnt = learn_only(data, out, progress=progress, **options)
    run = _deploy(Path(out) / run_files.BEST, learnt.metrics, [sample.image for sample in learnt.validation], progress)
    if advice := _advice(learnt):
        log.warning("%s", advice)
    return replace(run, advice=advice)


def _advice(learnt: Learnt) -> str | None:
    if learnt.metrics.ap50 >= USABLE_AP50:
        return None
    reached = f"validation AP50 is {learnt.metrics.ap50:.3f} after {learnt.epochs:.1f} epochs"
    if learnt.epochs < ENOUGH_EPOCHS:
        return (
            f"The model is undertrained: {reached}. Train for longer with --minutes or --epochs, or take a smaller "
            "--model or --size. Parity says only that its forms agree."
        )
    return (
        f"The model has learnt little: {reached}. See with `deploy-rcnn data --sheet` whether the labels are right, "
        "and else try more images, a larger --size or a pretrained --model."
    )


def learn_only(
    data: PathLike | None = None,
    out: PathLike = "run",
    *,
    settings: PathLike | None = None,
    resume: bool = False,
    force: bool = False,
    hints: ImportHints = NO_HINTS,
    progress: Progress = silent,
    started: float | None = None,
    **options: Any,
) -> Learnt:
    """The training alone, up to the best checkpoint and the plots.

    Under `torchrun`, every process but the first exits when the training is done.

    Args:
        settings: a YAML file of `options`, which those given here override.
        resume: go on with the run in `out`, under the settings that it saved.
        force: replace the run that `out` holds.
        started: what `minutes` count from, on `time.monotonic`'s clock. By default, now.
        options: the fields of `train.settings.Settings`, such as `model`, `init`, `epochs`, `minutes` and `size`.
    """
    started = started or time.monotonic()
    folder = Path(out)
    live = None
    if options.get("init") is not None and is_live(options["init"]):
        live, options["init"] = options["init"], LIVE
    paths = {name: Path(x) for name, x in {"data": data, **options}.items() if name in PATHS and x is not None}
    given = as_settings(options | paths)
    given = given.over(read_settings(Path(settings))) if settings else given
    given.check()
    given = _resumed(folder, given) if resume else given
    if resume and force:
        raise UserError("--resume goes on with a run, and --force replaces it. Give one of them.")
    if not resume and not force:
        check_unused(folder)
    if given.data is None:
        raise UserError("Name the data to train on.")
    init = Path(given.init) if given.init and not (resume and (folder / run_files.LAST).exists()) else None
    if not resume:
        check_hints(hints, *[live or init] if init else [])
    dataset = read_dataset(Path(given.data), optional_path(given.images))
    log_problems(dataset)

    require_torch("Training")
    from deploy_rcnn.train.run import learn

    trained = load_model(live or init, hints) if init else None
    with claimed(folder, resume, force, [Path(x) for x in (given.data, init, settings) if x]):
        learnt = learn(folder, dataset, given.with_whole_paths(), trained, started, progress)
    if learnt is None:
        raise SystemExit(0)
    return learnt


def _resumed(folder: Path, given: Settings) -> Settings:
    """The data may have moved, and the device may be another. All else is as the run saved it."""
    if not (folder / run_files.SETTINGS).is_file():
        raise UserError(f"{folder} holds no run to resume. --init starts a new one from a checkpoint.")
    saved = read_settings(folder / run_files.SETTINGS)
    if (folder / run_files.ONNX_FILE).exists() and not (folder / run_files.LAST).exists():
        raise UserError(f"{folder} is finished, and its {run_files.LAST} is gone. --init starts a new run from it.")
    for name, value in given.given().items():
        if name not in (*PATHS, "device") and value != getattr(saved, name):
            raise UserError(f"{folder} has {name} {getattr(saved, name)}, and a resumed run keeps its settings.")
    return given.over(saved)


def _deploy(checkpoint: Path, metrics: Metrics, images: list[Path], progress: Progress) -> Run:
    log.info("The best weights are in %s.", checkpoint)
    onnx = export(checkpoint, checkpoint.with_name(run_files.ONNX_FILE), progress=progress)
    try:
        engine = build(onnx, onnx.with_suffix(".engine"), data=images, progress=progress)
    except NoTensorRT as cause:
        log.info("Skipped the engine. %s", cause)
        engine = None
    runnable = [onnx, *([engine.path] if engine and engine.check else [])]
    some = spread(images, PARITY_IMAGES)
    return Run(checkpoint, metrics, onnx, engine, parity(checkpoint, *runnable, data=some, progress=progress))


def demo(out: PathLike = "demo", *, progress: Progress = silent) -> Demo:
    """Draw a data set, take `tiny` down the whole road, and draw what it finds in images that it has not seen.

    If `out` already holds anything, it works in a new numbered folder there.
    """
    places = chain([Path(out)], (Path(out, str(number)) for number in count(2)))
    folder = next(path for path in places if not any(path.glob("*")))
    write_shapes(folder / "data", DEMO_IMAGES)
    run = train(folder / "data", folder / "run", model="tiny", epochs=DEMO_EPOCHS, progress=progress)
    predict(run.model, folder / "data" / "test", draw=folder / "detections", progress=progress)
    return Demo(run, evaluate(run.model, folder / "data", progress=progress), folder / "detections")
