"""One function a command. Paths may be strings. Each loads on first use, and PyTorch only where it is needed."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from deploy_rcnn.workflows.benchmarking import bench as bench
    from deploy_rcnn.workflows.building import build as build
    from deploy_rcnn.workflows.bundling import bundle as bundle
    from deploy_rcnn.workflows.checking_gpu import check_gpu as check_gpu
    from deploy_rcnn.workflows.comparing import parity as parity
    from deploy_rcnn.workflows.comparing import read_stages as read_stages
    from deploy_rcnn.workflows.diagnosing import doctor as doctor
    from deploy_rcnn.workflows.evaluating import evaluate as evaluate
    from deploy_rcnn.workflows.exporting import export as export
    from deploy_rcnn.workflows.inspecting import inspect_data as inspect_data
    from deploy_rcnn.workflows.optimizing import optimize as optimize
    from deploy_rcnn.workflows.predicting import predict as predict
    from deploy_rcnn.workflows.predicting import stream_predictions as stream_predictions
    from deploy_rcnn.workflows.training import demo as demo
    from deploy_rcnn.workflows.training import train as train

_MODULES = {
    "benchmarking": ["bench"],
    "building": ["build"],
    "bundling": ["bundle"],
    "checking_gpu": ["check_gpu"],
    "comparing": ["parity", "read_stages"],
    "diagnosing": ["doctor"],
    "evaluating": ["evaluate"],
    "exporting": ["export"],
    "inspecting": ["inspect_data"],
    "optimizing": ["optimize"],
    "predicting": ["predict", "stream_predictions"],
    "training": ["demo", "train"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
