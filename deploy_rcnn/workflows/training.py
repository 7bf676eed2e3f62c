"""`train` and `demo`."""

import json
import logging
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path

from deploy_rcnn.config import Size
from deploy_rcnn.data import Sample, log_problems, read_dataset
from deploy_rcnn.data.shapes import write_shapes
from deploy_rcnn.engine.checked_build import Built
from deploy_rcnn.engine.toolchain import NoTensorRT
from deploy_rcnn.errors import UserError, require_torch
from deploy_rcnn.files import PathLike, optional_path, write_files
from deploy_rcnn.import_hints import NO_HINTS, ImportHints
from deploy_rcnn.model_files import check_hints, load_model
from deploy_rcnn.preprocess import spread
from deploy_rcnn.presets import Preset, find_preset, recipe_for
from deploy_rcnn.progress import Progress, silent
from deploy_rcnn.validate.metrics import Metrics
from deploy_rcnn.workflows.building import build
from deploy_rcnn.workflows.comparing import Parity, parity
from deploy_rcnn.workflows.exporting import export
from deploy_rcnn.workflows.inference import Evaluation, evaluate, predict

log = logging.getLogger(__name__)

PARITY_IMAGES = 32
DEMO_IMAGES = {"train": 480, "val": 32, "test": 48}
DEMO_EPOCHS = 6


@dataclass(frozen=True)
class Run:
    checkpoint: Path
    validation: Metrics
    onnx: Path
    engine: Built | None  # None where there is no TensorRT
    parity: Parity

    @property
    def model(self) -> Path:
        """What to run on this machine: the engine if it has run here, and else the ONNX file."""
        return self.engine.path if self.engine and self.engine.check else self.onnx


@dataclass(frozen=True)
class Demo:
    run: Run
    test: Evaluation
    drawings: Path


def train(
    data: PathLike,
    out: PathLike,
    *,
    images: PathLike | None = None,
    model: str | None = None,
    backbone: str | None = None,
    init: PathLike | None = None,
    pooling: str | None = None,
    epochs: int | None = None,
    minutes: float | None = None,
    size: Size | None = None,
    seed: int = 0,
    device: str | None = None,
    hints: ImportHints = NO_HINTS,
    progress: Progress = silent,
    started: float | None = None,
) -> Run:
    """Train, export, build an engine where TensorRT is installed, and check the parity of all that can run here.

    Args:
        model: a preset. By default `r50-fpn` with CUDA, and else `mobile`.
        backbone: a timm model, in place of the preset's.
        init: a checkpoint, ours or another framework's, to fine-tune in place of a preset.
        pooling: "align" for ROIAlign, or "max" for RoIPool.
        minutes: the time from `started` (by default now, on `time.monotonic`'s clock) to the best checkpoint.
    """
    deadline = (started or time.monotonic()) + 60 * (minutes or math.inf)
    checkpoint = Path(out) / "best.safetensors"
    _check_request(checkpoint, model, epochs, minutes, seed)
    if init and (model or backbone):
        raise UserError("--init brings its own architecture, so it does not go with --model or --backbone.")
    if pooling not in (None, "align", "max"):
        raise UserError(f"The pooling is align or max, not '{pooling}'.")
    check_hints(hints, *[Path(init)] if init else [])
    dataset = read_dataset(Path(data), optional_path(images))
    log_problems(dataset)

    require_torch("Training")
    import torch

    from deploy_rcnn.model.backbone import with_backbone
    from deploy_rcnn.model.backend import find_device
    from deploy_rcnn.model.faster_rcnn import FasterRCNN
    from deploy_rcnn.train import setup
    from deploy_rcnn.train.loop import Learner, fit
    from deploy_rcnn.train.schedule import Schedule

    hardware = find_device(device)
    trained = load_model(Path(init), hints) if init else None
    if trained:
        name, config = f"from {init}", trained.description.config
        preset = Preset(replace(config, resize=replace(config.resize, method="pillow")), recipe_for(config))
    else:
        suited = "r50-fpn" if hardware.type == "cuda" else "mobile"
        name, preset = model or f"{suited} (chosen for this hardware; see --model)", find_preset(model or suited)
    config = (with_backbone(preset.config, backbone) if backbone else preset.config).adjusted(size=size)
    config = replace(config, pooling=pooling or config.pooling)  # type: ignore[arg-type]
    training, validation = setup.split(dataset, seed)
    description = setup.describe(config, dataset, training)
    steps = math.ceil(len(training) / preset.recipe.batch_size)
    epochs = epochs or setup.default_epochs(steps)
    log.info(
        "Training %s on the %s for %s: %d classes, %d images and %d to validate on, mostly at %dx%d.",
        name,
        hardware.type.upper(),
        f"{minutes:g} minutes" if minutes else f"{epochs} epochs",
        len(dataset.classes),
        len(training),
        len(validation),
        *description.usual_size or (),
    )
    torch.manual_seed(seed)
    network = FasterRCNN(description, pretrained=preset.recipe.pretrained and not trained)
    if trained:
        setup.inherit(network, trained)
    learner = Learner(network, preset.recipe, hardware)
    _save_split(Path(out) / "split.json", Path(data), training, validation)
    schedule = Schedule(None if minutes else epochs * steps, deadline)
    metrics = fit(learner, schedule, training, validation, checkpoint, seed, progress)
    del learner, network
    torch.cuda.empty_cache()  # TensorRT needs the memory next
    return _deploy(checkpoint, metrics, [sample.image for sample in validation], progress)


def _check_request(checkpoint: Path, model: str | None, epochs: int | None, minutes: float | None, seed: int) -> None:
    if model:
        find_preset(model)
    if epochs is not None and minutes is not None:
        raise UserError("Give --epochs or --minutes, not both.")
    if any(length is not None and not 0 < length < math.inf for length in (epochs, minutes)):
        raise UserError("--epochs and --minutes must be above 0.")
    if not 0 <= seed < 2**32:
        raise UserError(f"The seed must be from 0 to {2**32 - 1}, not {seed}.")
    for path in (checkpoint, checkpoint.with_name("model.onnx"), checkpoint.with_name("model.engine")):
        if path.exists():
            raise UserError(f"{path} exists, and a run is never overwritten. Choose another --out, or remove it.")


def _save_split(path: Path, data: Path, training: Sequence[Sample], validation: Sequence[Sample]) -> None:
    root = data if data.is_dir() else data.parent
    parts = {"train": training, "val": validation}
    names = {name: [os.path.relpath(sample.image, root) for sample in samples] for name, samples in parts.items()}
    write_files({path: json.dumps(names, indent=1).encode()})


def _deploy(checkpoint: Path, metrics: Metrics, images: list[Path], progress: Progress) -> Run:
    log.info("The best weights are in %s.", checkpoint)
    onnx = export(checkpoint, checkpoint.with_name("model.onnx"), progress=progress)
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
