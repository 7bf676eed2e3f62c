"""The training loop."""

import logging
import math
import time
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

import torch
from torch import nn

from deploy_rcnn.data import Sample
from deploy_rcnn.errors import CheckFailed
from deploy_rcnn.model.backbone import prepare_fine_tuning
from deploy_rcnn.model.backend import TorchBackend
from deploy_rcnn.model.checkpoint import save_checkpoint
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.presets import Recipe
from deploy_rcnn.progress import Progress
from deploy_rcnn.train.batches import Batch, endless_batches
from deploy_rcnn.train.losses import compute_losses
from deploy_rcnn.train.schedule import Schedule
from deploy_rcnn.train.targets import Truth
from deploy_rcnn.validate.metrics import Metrics, measure

log = logging.getLogger(__name__)

WEIGHT_DECAY = 0.05
MAX_GRADIENT_NORM = 5.0
AVERAGED_SHARE = 0.1  # the averaged weights remember about this much of the steps so far


class Learner:
    """A model with its optimiser, and the moving average of its weights that is validated and saved."""

    def __init__(self, model: FasterRCNN, recipe: Recipe, device: torch.device) -> None:
        self.model = model.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.averaged = deepcopy(self.model).eval()
        if recipe.pretrained:
            prepare_fine_tuning(model.backbone)
            model.box_head.convolutions.eval()  # in C4, that is a stage of the backbone
        self.recipe, self.device, self.steps = recipe, device, 0
        self.bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for name, parameter in model.named_parameters():
            rate = recipe.backbone_learning_rate if name.startswith("backbone.") else recipe.learning_rate
            groups.setdefault((rate, WEIGHT_DECAY if parameter.ndim > 1 else 0), []).append(parameter)
        self.optimiser = torch.optim.AdamW(
            [{"params": members, "peak": rate, "weight_decay": decay} for (rate, decay), members in groups.items()],
            fused=True,
        )

    def step(self, batch: Batch, learning_rate_factor: float) -> float:
        """Learn from one batch, and return its loss."""
        images, image_sizes, *truth = (x.to(self.device) for x in (batch.images, batch.image_sizes, *batch.truth))
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16):
            loss = compute_losses(self.model, images, image_sizes, Truth(*truth), self.recipe.box_samples).sum()
        if not math.isfinite(value := loss.item()):
            raise CheckFailed(f"The loss is {value} at step {self.steps + 1}, on {', '.join(map(str, batch.files))}.")
        self.optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRADIENT_NORM, foreach=True)
        for group in self.optimiser.param_groups:
            group["lr"] = group["peak"] * learning_rate_factor
        self.optimiser.step()
        self.steps += 1
        with torch.no_grad():
            weight = 1 / max(1, AVERAGED_SHARE * self.steps)
            torch._foreach_lerp_(_float_state(self.averaged), _float_state(self.model), weight)
        return value


def _float_state(model: nn.Module) -> list[torch.Tensor]:
    return [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_floating_point()]


def fit(
    learner: Learner,
    schedule: Schedule,
    training: Sequence[Sample],
    validation: Sequence[Sample],
    checkpoint: Path,
    seed: int,
    progress: Progress,
) -> Metrics:
    """Train, keeping the weights with the best validation AP in `checkpoint`. Returns their metrics."""
    description, batch_size = learner.model.description, learner.recipe.batch_size
    batches = endless_batches(training, description.config.resize, batch_size, seed)
    schedule.validation_steps = len(validation) / batch_size / 3  # inference costs about a third of training
    best, losses = None, []
    while schedule.done < 1:
        started = time.monotonic()
        losses.append(learner.step(next(batches), schedule.learning_rate_factor))
        schedule.advance(time.monotonic() - started)
        progress("Training", schedule.done)
        if schedule.validation_is_due:
            started = time.monotonic()
            with TorchBackend(learner.averaged, learner.device.type) as backend:
                metrics = measure(backend, validation, description.classes, progress)
            if best is None or metrics.ap >= best.ap:
                best = metrics
                save_checkpoint(learner.averaged, checkpoint)
            log.info(
                "epoch %5.1f   loss %.3f   validation AP %.3f   AP50 %.3f%s",
                schedule.step / math.ceil(len(training) / batch_size),
                sum(losses) / len(losses),
                metrics.ap,
                metrics.ap50,
                "   saved" if best is metrics else "",
            )
            schedule.validated(time.monotonic() - started)
            losses = []
    assert best is not None
    return best
