"""One function a command. Paths may be strings. PyTorch loads only where it is needed."""

from deploy_rcnn.workflows.benchmarking import bench
from deploy_rcnn.workflows.building import build
from deploy_rcnn.workflows.comparing import parity, read_stages
from deploy_rcnn.workflows.diagnosing import doctor
from deploy_rcnn.workflows.exporting import export
from deploy_rcnn.workflows.inference import evaluate, predict
from deploy_rcnn.workflows.inspecting import inspect_data
from deploy_rcnn.workflows.training import demo, train

__all__ = [
    "bench",
    "build",
    "demo",
    "doctor",
    "evaluate",
    "export",
    "inspect_data",
    "parity",
    "predict",
    "read_stages",
    "train",
]
