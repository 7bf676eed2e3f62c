"""Train a Faster R-CNN, export it to ONNX, build a TensorRT engine, and prove that they agree.

`Detector` runs a model. Every command is a function in `deploy_rcnn.workflows`.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from deploy_rcnn.errors import CheckFailed, UserError
from deploy_rcnn.import_hints import ImportHints
from deploy_rcnn.threads import limit_threads

if TYPE_CHECKING:
    from deploy_rcnn.detections import Detections
    from deploy_rcnn.detector import Detector
    from deploy_rcnn.two_stages import FastRCNN, ProposalGenerator

__all__ = [
    "CheckFailed",
    "Detections",
    "Detector",
    "FastRCNN",
    "ImportHints",
    "ProposalGenerator",
    "UserError",
    "limit_threads",
]

# ONNX Runtime would report its use, with a device identifier, to its makers. It reads this when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# So that `--help` does not wait for NumPy, and `Detector` does not need PyTorch.
_LAZY = {
    "Detections": "detections",
    "Detector": "detector",
    "FastRCNN": "two_stages",
    "ProposalGenerator": "two_stages",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'deploy_rcnn' has no attribute '{name}'")
    return getattr(importlib.import_module(f"deploy_rcnn.{_LAZY[name]}"), name)
