"""torchvision's detectors with lively random weights, and what they find."""

import numpy as np
import torch
from torchvision.models import detection, resnet
from torchvision.models.detection.backbone_utils import BackboneWithFPN, resnet_fpn_backbone
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNPredictor
from torchvision.ops import FrozenBatchNorm2d

from deploy_rcnn.detections import Detections
from tests.frameworks.oracle import keep_blocks
from tools.liven import liven


def as_input(pixels):
    return torch.tensor(np.array(pixels)).permute(2, 0, 1) / 255


def make(name, pixels, blocks=None, **options):
    """`name` is that of a detector, or of a ResNet to put under one. `blocks` makes the ResNet shallower."""
    torch.manual_seed(0)
    if name.startswith("fasterrcnn"):
        model = getattr(detection, name)(weights=None, weights_backbone=None, num_classes=5, **options)
    else:
        backbone = resnet_fpn_backbone(backbone_name=name, weights=None, trainable_layers=5)
        model = detection.FasterRCNN(backbone, 5, **options)
    keep_blocks(model, blocks)
    return liven(model.eval(), lambda: model([as_input(pixels)]))


def make_small(pixels, kind=detection.FasterRCNN, **options):
    """A shallow ResNet under a narrow pyramid and box head, for tests of what the architecture plays no part in."""
    torch.manual_seed(0)
    body = resnet.ResNet(resnet.BasicBlock, [1, 2, 1, 1], norm_layer=FrozenBatchNorm2d)
    backbone = BackboneWithFPN(body, {f"layer{level + 1}": str(level) for level in range(4)}, [64, 128, 256, 512], 32)
    if kind is detection.MaskRCNN:
        options["mask_predictor"] = MaskRCNNPredictor(256, 8, 5)
    model = kind(backbone, box_head=TwoMLPHead(32 * 7 * 7, 64), box_predictor=FastRCNNPredictor(64, 5), **options)
    return liven(model.eval(), lambda: model([as_input(pixels)]))


def found_by(model, pixels, resize=True):
    if not resize:
        model.transform.resize = lambda image, target: (image, target)
    with torch.no_grad():
        (result,) = model([as_input(pixels)])
    vars(model.transform).pop("resize", None)
    return Detections(result["boxes"].numpy(), result["scores"].numpy(), result["labels"].numpy() - 1, ())
