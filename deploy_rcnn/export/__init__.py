"""From the PyTorch model to one ONNX file."""

from deploy_rcnn.export.to_onnx import to_onnx

__all__ = ["to_onnx"]
