"""The PyTorch model behind the backend interface."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from deploy_rcnn.errors import UserError
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.runtime.backend import Arrays, Backend


def find_device(name: str | None) -> torch.device:
    """The device asked for, or else CUDA where it works."""
    usable = {"cpu": True, "cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    name = name or ("cuda" if usable["cuda"] else "cpu")
    if not usable.get(name):
        raise UserError(f"PyTorch cannot use the device '{name}' here. Use --device cpu, or run `deploy-rcnn doctor`.")
    return torch.device(name)


@contextmanager
def without_tf32() -> Iterator[None]:
    """By default cuDNN keeps 10 bits of each FP32 input, which is too few for a reference."""
    allowed, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = allowed


class TorchBackend(Backend):
    def __init__(self, model: FasterRCNN, device: str | None = None, stages: bool = False) -> None:
        self.device = find_device(device)
        super().__init__(model.description, stages, batch_size=1 if self.device.type == "cpu" else 4)
        self.model = model.eval().to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def infer(self, images: np.ndarray, image_sizes: np.ndarray) -> Arrays:
        with torch.no_grad(), without_tf32():
            tensors = self.model(*(torch.as_tensor(x, device=self.device) for x in (images, image_sizes))).named()
        return {name: tensors[name].cpu().numpy() for name in self.output_names}

    def close(self) -> None:
        self.model = None
