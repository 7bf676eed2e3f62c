"""A training step beside torchvision's, with the same architecture, weights, input and batch.

python -m tools.training_speed
"""

from collections.abc import Callable
from copy import deepcopy
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from deploy_rcnn.config import Size
from deploy_rcnn.data.shapes import draw_shapes
from deploy_rcnn.import_hints import NO_HINTS
from deploy_rcnn.importers import import_model
from deploy_rcnn.model.acceleration import DTYPES
from deploy_rcnn.preprocess import pad_batch
from deploy_rcnn.train.allocator import keeping_freed_memory
from deploy_rcnn.train.batches import Batch
from deploy_rcnn.train.learner import Learner, fastest_precision
from deploy_rcnn.train.settings import Settings
from deploy_rcnn.train.targets import Truth
from deploy_rcnn.train.team import Team
from tools.cpu_speed import side_by_side
from tools.liven import liven

RATE = 1e-6  # so that both see the same work in every step


def steps(device: str, backbone: str, size: Size, batch: int, proposals: int = 1000) -> dict[str, Callable[[], None]]:
    """Both freeze the stem, the first stage and the norms, and use fused AdamW and the machine's fastest precision."""
    torch.manual_seed(0)
    drawn = [draw_shapes(np.random.default_rng(seed), size) for seed in range(batch)]
    pixels = [np.array(image) for image, _ in drawn]
    boxes = torch.tensor([[box for _, box in (shapes * 5)[:5]] for _, shapes in drawn]).float()
    floats = [torch.tensor(image, device=device).permute(2, 0, 1) / 255 for image in pixels]
    limits = product(("pre", "post"), ("train", "test"))
    counts: dict[str, Any] = {f"rpn_{when}_nms_top_n_{mode}": proposals for when, mode in limits}
    peer = detection.FasterRCNN(resnet_fpn_backbone(backbone_name=backbone, weights=None), 81, *size, **counts)
    liven(peer.eval().to(device), lambda: peer(floats[:1]))
    ours = import_model(peer.cpu(), NO_HINTS)
    precision = fastest_precision(torch.device(device))

    rates: dict[str, Any] = {"learning_rate": RATE, "backbone_learning_rate": RATE, "weight_decay": 0.05}
    settings = Settings(precision=precision, box_samples=512, averaging=0.1, **rates)  # type: ignore[arg-type]
    learner = Learner(ours, settings, True, Team(torch.device(device)))
    inputs = [torch.tensor(x, device=device) for x in pad_batch(pixels, ours.description.config.resize.padded(size))]
    labels = torch.ones(batch, 5, dtype=torch.int64, device=device)
    given = Batch(inputs[0], inputs[1], Truth(boxes.to(device), labels), [Path("drawn")])
    targets = [{"boxes": own, "labels": row} for own, row in zip(given.truth.boxes, labels, strict=True)]

    def peer_step(layout: torch.memory_format) -> Callable[[], None]:
        model = deepcopy(peer).to(device, memory_format=layout).train()
        optimiser = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], RATE, fused=True)

        def step() -> None:
            with torch.autocast(device, DTYPES[precision], precision != "fp32"):
                loss = torch.stack(list(model(floats, targets).values())).sum()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()

        return step

    return {
        "ours": lambda: learner.step(given, 1),
        "torchvision": peer_step(torch.contiguous_format),
        "torchvision, channel-last": peer_step(torch.channels_last),
    }


if __name__ == "__main__":
    for name, input_size in (("resnet50", (480, 640)), ("resnet18", (256, 352))):
        with keeping_freed_memory():  # as in our training; the peer gains from it too
            times: Any = side_by_side(dict(steps("cpu", name, input_size, 2)), 3)
        cells = ", ".join(f"{who} {seconds:.2f} s" for who, seconds in times.items())
        print(
            name, "FPN, 2 x {}x{}:".format(*input_size), cells, f"- {1 / times.pop('ours') * min(times.values()):.2f}x"
        )
