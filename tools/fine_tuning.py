"""torchvision's own detectors, fine-tuned from ImageNet weights by torchvision's own losses: the peers' weights."""

import random

import timm
import torch
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.transforms.functional import to_tensor

from deploy_rcnn.data import Dataset
from deploy_rcnn.preprocess import load_image

BOX_SAMPLES = 64


def resnet_detector(weights: str, classes: int, min_size: int, max_size: int) -> detection.FasterRCNN:
    """`weights` is a timm name, such as `resnet18.tv_in1k`."""
    backbone = resnet_fpn_backbone(backbone_name=weights.partition(".")[0], weights=None, trainable_layers=2)
    backbone.body.load_state_dict(timm.create_model(weights, True, num_classes=0).state_dict())
    return detection.FasterRCNN(backbone, classes + 1, min_size, max_size, box_batch_size_per_image=BOX_SAMPLES)


def mobilenet_detector(classes: int) -> detection.FasterRCNN:
    """`fasterrcnn_mobilenet_v3_large_fpn`. timm's MobileNetV3 has the same tensors in the same order."""
    model = detection.fasterrcnn_mobilenet_v3_large_fpn(
        weights_backbone=None, num_classes=classes + 1, box_batch_size_per_image=BOX_SAMPLES
    )
    body = model.backbone.body
    weights = timm.create_model("mobilenetv3_large_100.ra_in1k", True).state_dict()
    body.load_state_dict(dict(zip(body.state_dict(), weights.values(), strict=False)))
    for stage in list(body.values())[:7]:
        stage.requires_grad_(False)
    return model


def fine_tune(model: detection.FasterRCNN, dataset: Dataset, steps: int, rate: float = 2e-4) -> detection.FasterRCNN:
    """One image a step."""
    model.train().backbone.eval()
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, steps, pct_start=0.1)
    for sample in random.choices(dataset.splits["train"], k=steps):
        target = {"boxes": torch.tensor(sample.boxes).float(), "labels": torch.tensor(sample.labels) + 1}
        optimiser.zero_grad()
        losses = model([to_tensor(load_image(sample.image))], [target])
        torch.stack(list(losses.values())).sum().backward()
        optimiser.step()
        schedule.step()
    return model.eval()
