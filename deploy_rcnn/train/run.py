"""From a data set and settings to a run's best checkpoint."""

import json
import logging
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from deploy_rcnn.data import Dataset, Sample
from deploy_rcnn.data.holdout import split_json, training_split
from deploy_rcnn.description import Description
from deploy_rcnn.errors import UserError
from deploy_rcnn.files import sha256, write_files
from deploy_rcnn.model.backbone import exports_at_one_size, with_backbone
from deploy_rcnn.model.backend import TorchBackend, find_device
from deploy_rcnn.model.checkpoint import load_checkpoint
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.model.seeding import OwnGenerator
from deploy_rcnn.presets import Preset, find_preset, recipe_for
from deploy_rcnn.progress import Progress
from deploy_rcnn.run_files import BEST, LAST, SETTINGS, SPLIT
from deploy_rcnn.train import fitting, setup
from deploy_rcnn.train.allocator import keeping_freed_memory
from deploy_rcnn.train.batches import Loader
from deploy_rcnn.train.journal import write_plots
from deploy_rcnn.train.learner import Learner, fastest_precision
from deploy_rcnn.train.loop import Loop
from deploy_rcnn.train.schedule import Schedule
from deploy_rcnn.train.settings import Settings
from deploy_rcnn.train.state import Standing, load_state
from deploy_rcnn.train.team import Team, joined
from deploy_rcnn.validate.metrics import Metrics

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Learnt:
    metrics: Metrics
    validation: list[Sample]
    epochs: float


def learn(
    folder: Path, dataset: Dataset, settings: Settings, trained: FasterRCNN | None, started: float, progress: Progress
) -> Learnt | None:
    """Start a run, or go on from the state in `folder`. Of a team of processes, all but the first return None."""
    training, validation = training_split(dataset, settings.seed or 0, folder / SPLIT)
    fingerprint = sha256(b"".join(os.fsencode(x.image.name) + x.boxes.tobytes() + x.labels.tobytes() for x in training))
    with joined(find_device(settings.device)) as team:
        if (folder / LAST).exists():
            model, tensors, standing = load_state(folder / LAST)
            if (standing.data_sha256, standing.model.classes) != (fingerprint, dataset.classes):
                raise UserError(f"{dataset.path} is not the data that {folder} trained on. Use --init in a new run.")
            learner = Learner(model, settings, standing.pretrained, team)
            learner.restore(tensors, standing.step)
            log.info("Going on from step %d, at %.0f%% of the run.", standing.step, 100 * standing.done)
        else:
            settings, model, pretrained = _begin(dataset, settings, trained, training, len(validation), team)
            learner = Learner(model, settings, pretrained, team)
            standing = Standing(model.description, pretrained, fingerprint)
            if team.leads:
                write_files(
                    {folder / SETTINGS: settings.to_yaml(), folder / SPLIT: split_json(dataset, training, validation)}
                )
        loader = Loader(training, model.description.config.resize, settings, team.rank, team.size)
        started = started - standing.seconds
        schedule = Schedule(
            steps=settings.epochs and settings.epochs * loader.steps_an_epoch,
            deadline=started + 60 * (settings.minutes or math.inf),
            validation_steps=len(validation) / (settings.batch_size or 1) / 2,  # inference costs half of training
            last_validated=standing.last_validated,
            step=standing.step,
            done=standing.done,
        )
        with keeping_freed_memory():
            Loop(folder, learner, loader, validation, schedule, standing, started, progress).run()
    if not team.leads:
        return None
    assert standing.best
    with TorchBackend(load_checkpoint(folder / BEST), team.device.type) as backend:
        write_plots(folder, standing.history, standing.best, backend, validation)
    return Learnt(standing.best, validation, standing.history[-1].epoch)


def _begin(
    dataset: Dataset, given: Settings, trained: FasterRCNN | None, training: list[Sample], validating: int, team: Team
) -> tuple[Settings, FasterRCNN, bool]:
    device = team.device
    if trained:
        name = f"from {given.init}"
        preset = Preset(trained.description.config, recipe_for(trained.description.config))
    else:
        suited = "r50-fpn" if device.type == "cuda" else "mobile"
        name = given.model or f"{suited} (chosen for this hardware; see --model)"
        preset = find_preset(given.model or suited)
        given = replace(given, model=given.model or suited)
        preset = replace(preset, config=with_backbone(preset.config, given.backbone)) if given.backbone else preset
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    memory = -int(team.greatest(-memory)[0])  # all must fit alike
    machine = fitting.Machine(device.type, fastest_precision(device), memory, team.size)
    settings = fitting.fit(given, preset, training, machine)
    resize = fitting.resize_of(settings, preset.config)
    if not resize.fixed and exports_at_one_size(preset.config):
        size = resize.usual_input_size(sample.size for sample in training)
        log.info("This backbone exports at one input size, so it is fixed at %dx%d. --size chooses another.", *size)
        settings = fitting.fit(replace(given, size=size), preset, training, machine)
    config = fitting.config_of(settings, preset.config)
    usual = config.resize.usual_input_size(sample.size for sample in training)
    if team.leads:
        log.info(
            "Training %s on %s for %s: %d classes, %d images and %d to validate on, mostly at %dx%d.",
            name,
            f"{team.size} x {device.type.upper()}" if team.size > 1 else f"the {device.type.upper()}",
            f"{settings.minutes:g} minutes" if settings.minutes else f"{settings.epochs} epochs",
            *(len(dataset.classes), len(training), validating, *usual),
        )
        fitted = {name: value for name, value in settings.given().items() if getattr(given, name) is None}
        log.info("Fitted: %s.", ", ".join(f"{name} {json.dumps(value)}" for name, value in fitted.items()))
    description = Description(config, dataset.classes, dataset.category_ids, usual)
    with OwnGenerator(settings.seed or 0):
        model = FasterRCNN(description, pretrained=preset.recipe.pretrained and not trained)
    if trained:
        setup.inherit(model, trained)
    return settings, model, preset.recipe.pretrained
