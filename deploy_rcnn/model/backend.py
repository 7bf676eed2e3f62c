"""The PyTorch model behind the backend interface."""

import gc
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deploy_rcnn.description import Description
from deploy_rcnn.errors import CheckFailed, UserError
from deploy_rcnn.model import overflow
from deploy_rcnn.model.acceleration import DTYPES, for_inference
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.model.fp32 import without_tf32
from deploy_rcnn.model.openmp import cpu_threads
from deploy_rcnn.model.probing import probe
from deploy_rcnn.ops.anchors import Anchors
from deploy_rcnn.process import ForkSafeLock
from deploy_rcnn.runtime.backend import Arrays, Backend
from deploy_rcnn.runtime.feeder import CAPTURE_LOCK

_PEAK = "peak"


def find_device(name: str | None) -> torch.device:
    """The device asked for, or else CUDA where it works."""
    usable = {"cpu": True, "cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    name = name or ("cuda" if usable["cuda"] else "cpu")
    if not usable.get(name):
        raise UserError(f"PyTorch cannot use the device '{name}' here. Use --device cpu, or run `deploy-rcnn doctor`.")
    return torch.device(name)


def require_finite(outputs: Arrays, description: Description) -> Arrays:
    """A layer that overflows would otherwise just find nothing."""
    if not np.isfinite(outputs.pop(_PEAK, 0)):
        raise CheckFailed(f"This model overflows in {description.precision}. Run it in fp32, or in bf16.")
    return outputs


def _free_unused_models() -> None:
    """Traced modules are in reference cycles, and the garbage collector does not know that the GPU is filling up."""
    with CAPTURE_LOCK:
        gc.collect()
        torch.cuda.empty_cache()


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


class TorchBackend(Backend):
    """It runs a copy of the model, one kernel at a time."""

    def __init__(
        self, model: FasterRCNN, device: str | None = None, stages: bool = False, precision: str = "fp32"
    ) -> None:
        if precision not in DTYPES:
            raise UserError(f"A checkpoint runs in {', '.join(DTYPES)}, not '{precision}'. `export` makes int8.")
        self.device = find_device(device)
        description = replace(model.description, precision=precision)  # type: ignore[arg-type]
        super().__init__(description, stages, batch_size=1 if self.device.type == "cpu" else 4)
        self.gpu = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else None
        if self.gpu:
            _free_unused_models()
        with cpu_threads(self.threads):
            self.model: Any = for_inference(model, self.device, precision)
        self._lock: Any = ForkSafeLock()

    @property
    def survives_fork(self) -> bool:
        return self.device.type == "cpu"

    def forward(self, images: Tensor, image_sizes: Tensor) -> tuple[dict[str, Tensor], Anchors]:
        """The outputs, on the device; and the anchors, which a recording of this call goes on reading."""
        if self.model is None:
            raise UserError("This model is closed.")
        with torch.no_grad(), without_tf32(), overflow.watching() as watch:
            outputs = self.model(images, image_sizes)
        named = outputs.named()
        tensors = {name: _widened(named[name]) for name in self.output_names}
        if self.description.precision != "fp32":
            watch.add(outputs.rpn.objectness)
            watch.add(outputs.head.logits)
            tensors[_PEAK] = watch.peak()
        return {name: tensor.contiguous() for name, tensor in tensors.items()}, outputs.rpn.anchors

    def infer(self, images: np.ndarray, image_sizes: np.ndarray) -> Arrays:
        with self._lock, cpu_threads(self.threads):
            tensors, _ = self.forward(*(torch.as_tensor(x, device=self.device) for x in (images, image_sizes)))
            return require_finite({name: x.cpu().numpy() for name, x in tensors.items()}, self.description)

    def probe(self, inputs: Arrays) -> Arrays:
        with self._lock, cpu_threads(self.threads), torch.no_grad(), without_tf32():
            tensors = probe(self.model, {name: torch.as_tensor(x, device=self.device) for name, x in inputs.items()})
        return {name: _widened(x).cpu().numpy() for name, x in tensors.items()}

    def close(self) -> None:
        with self._lock:
            self.model = None
        if self.gpu:
            _free_unused_models()
