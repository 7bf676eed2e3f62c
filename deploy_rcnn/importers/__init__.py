"""Models that were trained in torchvision, detectron2 or MMDetection. No code from a file is ever run."""

from deploy_rcnn.importers.recognise import import_model

__all__ = ["import_model"]
