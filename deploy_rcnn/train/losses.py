"""The four losses: cross-entropy and smooth L1, in each of the two stages."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from deploy_rcnn.model.box_head import HeadOutputs
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.model.rpn import Proposals, RpnOutputs
from deploy_rcnn.ops.boxes import UNIT_WEIGHTS, encode
from deploy_rcnn.train.targets import Samples, Truth, sample_anchors, sample_proposals

SMOOTH_L1_BETA = 1 / 9


def compute_losses(model: FasterRCNN, images: Tensor, image_sizes: Tensor, truth: Truth, box_samples: int) -> Tensor:
    """[4]: objectness, proposal box, class and detection box."""
    chosen: list[Samples] = []

    def sample(proposals: Proposals) -> Tensor:
        chosen.append(sample_proposals(proposals, truth, box_samples))
        return chosen[0].boxes

    outputs = model(images, image_sizes, sample)
    first = rpn_losses(outputs.rpn, sample_anchors(outputs.rpn.anchors.boxes, truth))
    return torch.stack([*first, *head_losses(outputs.head, chosen[0], model.description.config.delta_weights)])


def rpn_losses(rpn: RpnOutputs, samples: Samples) -> tuple[Tensor, Tensor]:
    logits = rpn.objectness.gather(1, samples.index).float()
    objectness = F.binary_cross_entropy_with_logits(logits, samples.positive.float(), reduction="none")
    deltas = rpn.deltas.take_along_dim(samples.index[..., None], 1)
    return _mean(objectness, samples), _box_loss(deltas, samples, UNIT_WEIGHTS)


def head_losses(head: HeadOutputs, samples: Samples, weights: Sequence[float]) -> tuple[Tensor, Tensor]:
    background = head.logits.shape[-1] - 1
    labels = samples.true_labels.where(samples.positive, background)
    classes = F.cross_entropy(head.logits.float().transpose(1, 2), labels, reduction="none")
    deltas = head.deltas.take_along_dim(samples.true_labels.clamp(min=0)[..., None, None], 2)[:, :, 0]
    return _mean(classes, samples), _box_loss(deltas, samples, weights)


def _box_loss(deltas: Tensor, samples: Samples, weights: Sequence[float]) -> Tensor:
    # The others' targets can be NaN, which would survive a multiplication by zero.
    targets = encode(samples.true_boxes, samples.boxes, weights).where(samples.positive[..., None], 0)
    losses = F.smooth_l1_loss(deltas.float(), targets, reduction="none", beta=SMOOTH_L1_BETA)
    return _mean(losses.sum(-1) * samples.positive, samples)


def _mean(losses: Tensor, samples: Samples) -> Tensor:
    return (losses * samples.real).sum() / samples.real.sum().clamp(min=1)
