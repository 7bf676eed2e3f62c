"""What the parts share: the device, the sizes, the models, and a clock."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from deploy_rcnn.config import Size
from deploy_rcnn.data.shapes import draw_shapes
from deploy_rcnn.import_hints import NO_HINTS
from deploy_rcnn.importers import import_model
from deploy_rcnn.model.backend import TorchBackend
from deploy_rcnn.model.cuda_graphs import Recorder
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.ops import kernels
from deploy_rcnn.preprocess import pad_batch
from deploy_rcnn.runtime.cuda import find_gpu
from tools.liven import liven

Row = dict[str, Any]


class CannotRun(Exception):
    """This machine lacks what a part needs."""


@dataclass(frozen=True)
class Setting:
    device: str = "cuda"
    backbone: str = "resnet50"
    size: Size = (800, 1333)
    proposals: int = 1000
    classes: int = 80
    batch: int = 8
    seconds: float = 1.0  # for each timing

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    def pixels(self, size: Size | None = None, seed: int = 0) -> np.ndarray:
        rng = np.random.default_rng(seed)
        drawing = np.asarray(draw_shapes(rng, size or self.size)[0])
        return drawing ^ rng.integers(0, 32, drawing.shape, np.uint8)

    def as_floats(self, pixels: np.ndarray) -> Tensor:
        return torch.tensor(pixels, device=self.device).permute(2, 0, 1) / 255

    def as_inputs(self, backend: TorchBackend, batch: int = 1, size: Size | None = None) -> list[Tensor]:
        images = [self.pixels(size, seed) for seed in range(batch)]
        padded = pad_batch(images, backend.description.config.resize.padded(size or self.size))
        return [torch.tensor(x, device=self.device) for x in padded]

    def models(self) -> tuple[Any, FasterRCNN]:
        """torchvision's detector with weights that give thousands of candidates, and ours with the same."""
        torch.manual_seed(0)
        peer = detection.FasterRCNN(
            resnet_fpn_backbone(backbone_name=self.backbone, weights=None, trainable_layers=5),
            self.classes + 1,
            *self.size,
            rpn_pre_nms_top_n_test=self.proposals,
            rpn_post_nms_top_n_test=self.proposals,
        )
        liven(peer.eval().to(self.device), lambda: peer([self.as_floats(self.pixels())]))
        ours = import_model(peer.cpu(), NO_HINTS)
        return peer.to(self.device, memory_format=torch.channels_last), ours

    def milliseconds(self, work: Callable[[], object], repeats: int = 1) -> float:
        """The median, on the host's clock, from an idle GPU to an idle GPU."""
        wait = torch.cuda.synchronize if self.on_gpu else lambda: None
        for _ in range(3 * self.on_gpu):
            work()
        times: list[float] = []
        while not times or sum(times) < self.seconds:
            wait()
            started = time.perf_counter()
            for _ in range(repeats):
                work()
            wait()
            times.append(time.perf_counter() - started)
        return round(1000 * statistics.median(times) / repeats, 4)

    def graph_milliseconds(self, work: Callable[[], object], repeats: int = 1) -> float:
        """The same for `work` as a CUDA graph. A small one is repeated, to leave out the wait's own cost."""
        if not self.on_gpu:
            return self.milliseconds(work)
        _outputs, replay = Recorder(torch.device(self.device)).record(work)
        return self.milliseconds(replay, repeats)

    def against(self, what: str, ours: float, peer: float, target: float | None = None, **more: Any) -> Row:
        row = {"what": what, "ms": ours, "peer_ms": peer, "speedup": round(peer / ours, 2), **more}
        return row | (self.judged(f"{target}x", peer / ours >= target) if target else {})

    def judged(self, target: str, met: bool) -> Row:
        return {"target": target, "met": bool(met)} if self.on_gpu else {}


@contextmanager
def this_machine() -> Iterator[Setting]:
    if find_gpu():
        torch.backends.cudnn.benchmark = True  # for the peer and for us
        yield Setting()
    else:
        with kernels.chosen("cpu", True):
            yield Setting("cpu", "resnet18", (64, 90), proposals=6, classes=3, batch=2, seconds=0)
