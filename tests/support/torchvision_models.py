"""torchvision's detectors with lively random weights, and what they find."""

import numpy as np
import torch
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from deploy_rcnn.detections import Detections
from tools.liven import liven


def as_input(pixels):
    return torch.tensor(np.array(pixels)).permute(2, 0, 1) / 255


def make(name, pixels, kind=detection.FasterRCNN, **options):
    """`name` is that of a detector, or of a ResNet to put under one."""
    torch.manual_seed(0)
    if name.startswith("fasterrcnn"):
        model = getattr(detection, name)(weights=None, weights_backbone=None, num_classes=5, **options)
    else:
        model = kind(resnet_fpn_backbone(backbone_name=name, weights=None, trainable_layers=5), 5, **options)
    return liven(model.eval(), lambda: model([as_input(pixels)]))


def found_by(model, pixels, resize=True):
    if not resize:
        model.transform.resize = lambda image, target: (image, target)
    with torch.no_grad():
        (result,) = model([as_input(pixels)])
    vars(model.transform).pop("resize", None)
    return Detections(result["boxes"].numpy(), result["scores"].numpy(), result["labels"].numpy() - 1, ())
