"""A model with its optimiser, and the moving average of its weights that is validated and saved."""

import math
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from timm.layers import DropPath
from torch import Tensor, nn

from deploy_rcnn.errors import CheckFailed
from deploy_rcnn.model.acceleration import DTYPES, accelerated
from deploy_rcnn.model.backbone import prepare_fine_tuning
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.model.openmp import cpu_threads
from deploy_rcnn.train.batches import Batch
from deploy_rcnn.train.losses import Losses
from deploy_rcnn.train.settings import Settings
from deploy_rcnn.train.targets import Truth
from deploy_rcnn.train.team import Team

MAX_GRADIENT_NORM = 5.0


def fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return "bf16"
        return "fp16" if torch.cuda.get_device_capability(device) >= (7, 0) else "fp32"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


class Learner:
    @cpu_threads()
    def __init__(self, model: FasterRCNN, settings: Settings, pretrained: bool, team: Team) -> None:
        self.model = model.to(team.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.averaged = deepcopy(self.model).eval()
        self.settings = settings
        self.team = team
        self.steps = 0
        self._unread: list[tuple[Tensor, list[Path]]] = []
        if pretrained:
            prepare_fine_tuning(model.backbone, model.box_head.convolutions)
        for layer in model.modules():
            if isinstance(layer, DropPath | nn.Dropout):  # they can draw only from the whole process's generator
                layer.eval()
        self._generator = torch.Generator(team.device)
        self.losses: nn.Module = Losses(accelerated(model), settings.box_samples or 0, self._generator)

        running = {id(x) for x in self.losses.parameters() if x.requires_grad}
        self.learnt = {name: x for name, x in model.named_parameters() if id(x) in running}
        groups: dict[tuple[Any, Any], list[nn.Parameter]] = {}
        for name, parameter in self.learnt.items():
            rate = settings.backbone_learning_rate if name.startswith("backbone.") else settings.learning_rate
            groups.setdefault((rate, settings.weight_decay if parameter.ndim > 1 else 0), []).append(parameter)
        self.optimiser = torch.optim.AdamW(
            [{"params": members, "peak": rate, "weight_decay": decay} for (rate, decay), members in groups.items()],
            betas=(0.9, 0.99),
            fused=True,
        )
        self.scaler = torch.amp.GradScaler(team.device.type, enabled=settings.precision == "fp16")
        statistics = [] if pretrained else [name for name, x in model.named_buffers() if ".running_" in name]
        states = [each.state_dict() for each in (self.averaged, model)]
        self._averaged_pairs = [[state[name] for name in (*self.learnt, *statistics)] for state in states]
        if team.size > 1:  # a timm backbone that cannot be traced may hold layers that it never runs
            unused = not isinstance(self.losses.model.backbone, torch.fx.GraphModule)
            self.losses = nn.parallel.DistributedDataParallel(
                self.losses, broadcast_buffers=False, find_unused_parameters=unused, gradient_as_bucket_view=True
            )

    @cpu_threads()
    def step(self, batch: Batch, learning_rate_factor: float) -> None:
        """Learn from one batch. Nothing here waits for a GPU: `read_losses` does."""
        settings = self.settings
        device = self.team.device
        seed = hash((settings.seed or 0, self.steps, self.team.rank))  # so that a resume needs no random state
        self._generator.manual_seed(seed)
        inputs = (batch.images, batch.image_sizes, *batch.truth)
        images, image_sizes, *truth = (x.to(device, non_blocking=device.type == "cuda") for x in inputs)
        with torch.autocast(device.type, DTYPES[settings.precision or "fp32"], settings.precision != "fp32"):
            losses = self.losses(images, image_sizes, Truth(*truth))
        self.optimiser.zero_grad()
        self.scaler.scale(losses.sum()).backward()
        self.scaler.unscale_(self.optimiser)
        norm = nn.utils.clip_grad_norm_(list(self.learnt.values()), MAX_GRADIENT_NORM, foreach=True)
        for group in self.optimiser.param_groups:
            group["lr"] = group["peak"] * learning_rate_factor
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.steps += 1
        torch._foreach_lerp_(*self._averaged_pairs, 1 / max(1, (settings.averaging or 0) * self.steps))  # type: ignore[call-overload]
        # In FP16 a gradient that overflows is expected, and its step is skipped.
        checked = losses.detach() if self.scaler.is_enabled() else torch.cat([losses.detach(), norm[None]])
        self._unread.append((checked, batch.files))

    def read_losses(self) -> list[list[float]]:
        """The four losses of each step since the last call. Call it before weights are saved: it stops on a NaN."""
        unread = self._unread
        self._unread = []
        rows = torch.stack([values for values, _ in unread]).tolist() if unread else []
        for step, (row, (_, files)) in enumerate(zip(rows, unread, strict=True), start=self.steps - len(rows) + 1):
            if not math.isfinite(sum(row)):
                loss = sum(row[:4])
                what = "The gradient is not finite" if math.isfinite(loss) else f"The loss is {loss}"
                raise CheckFailed(f"{what} at step {step}, on {', '.join(map(str, files))}. Try a lower learning_rate.")
        return [row[:4] for row in rows]

    def state(self) -> dict[str, Tensor]:
        """All but the model's own weights."""
        tensors = {f"averaged {name}": x for name, x in self.averaged.state_dict().items()}
        for name, parameter in self.learnt.items():
            tensors |= {f"{key} {name}": x for key, x in self.optimiser.state.get(parameter, {}).items()}
        return tensors | {f"scaler {key}": torch.tensor(x) for key, x in self.scaler.state_dict().items()}

    def restore(self, tensors: dict[str, Tensor], steps: int) -> None:
        parts: dict[str, dict[str, Tensor]] = {}
        for label, tensor in tensors.items():
            key, _, name = label.partition(" ")
            parts.setdefault(key, {})[name] = tensor
        self.averaged.load_state_dict(parts["averaged"])
        for name, parameter in self.learnt.items():
            if name in parts.get("step", {}):
                moments = {
                    key: torch.empty_like(parameter).copy_(parts[key][name]) for key in ("exp_avg", "exp_avg_sq")
                }
                self.optimiser.state[parameter] = {"step": parts["step"][name].to(parameter.device), **moments}
        if "scaler" in parts:
            self.scaler.load_state_dict({key: x.item() for key, x in parts["scaler"].items()})
        self.steps = steps
