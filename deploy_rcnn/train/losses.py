"""The four losses: cross-entropy and a box loss, in each of the two stages."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deploy_rcnn.model.box_head import HeadOutputs
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.ops.boxes import UNIT_WEIGHTS, decode, encode, pairwise_iou
from deploy_rcnn.train.sparse_rpn import rpn_at
from deploy_rcnn.train.targets import Samples, Truth, sample_anchors, sample_proposals

SMOOTH_L1_BETA = 1 / 9
PROPOSAL_BOX_WEIGHT = 2


class Losses(nn.Module):
    def __init__(self, model: FasterRCNN, box_samples: int, generator: torch.Generator | None = None) -> None:
        super().__init__()
        self.model, self.box_samples = model, box_samples
        self.generator = generator

    def forward(self, images: Tensor, image_sizes: Tensor, truth: Truth) -> Tensor:
        """[4]: objectness, proposal box, class and detection box."""
        model = self.model
        pyramid = model.features(images, image_sizes)
        sparse = model.description.config.rpn_convolutions == 1
        with torch.set_grad_enabled(not sparse):
            rpn = model.rpn(pyramid, images.shape[1:3], image_sizes)
        torch.clear_autocast_cache()  # the weights that it has just cast have no gradient
        anchors = sample_anchors(rpn.anchors.boxes, truth, self.generator)
        if sparse:
            logits, deltas = rpn_at(model.rpn, pyramid, anchors.index)
        else:
            logits = rpn.objectness.gather(1, anchors.index)
            deltas = rpn.deltas.take_along_dim(anchors.index[..., None], 1)
        classes = len(model.description.classes)
        proposals = sample_proposals(rpn.proposals, truth, self.box_samples, classes, self.generator)
        head = model.box_head(pyramid, proposals.boxes)
        second = head_losses(head, proposals, model.description.config.delta_weights)
        return torch.stack([*rpn_losses(logits, deltas, anchors), *second])


def rpn_losses(logits: Tensor, deltas: Tensor, samples: Samples) -> tuple[Tensor, Tensor]:
    objectness = F.binary_cross_entropy_with_logits(logits.float(), samples.positive.float(), reduction="none")
    misses = _misses(deltas, samples, UNIT_WEIGHTS)
    return _mean(objectness, samples), PROPOSAL_BOX_WEIGHT * _mean(misses.abs().sum(-1), samples)


def head_losses(head: HeadOutputs, samples: Samples, weights: Sequence[float]) -> tuple[Tensor, Tensor]:
    """A positive's class is to score its refined box's IoU, and the background the rest: so the best box wins NMS."""
    labels = samples.true_labels.clamp(min=0)[..., None]
    deltas = head.deltas.take_along_dim(labels[..., None], 2)[:, :, 0]
    refined = decode(deltas.detach(), samples.boxes, weights)
    iou = pairwise_iou(refined[..., None, :], samples.true_boxes[..., None, :])[..., 0, 0].where(samples.positive, 0)
    logarithms = head.logits.float().log_softmax(-1)
    classes = -iou * logarithms.gather(2, labels)[..., 0] - (1 - iou) * logarithms[..., -1]
    misses = _misses(deltas, samples, weights)
    boxes = F.smooth_l1_loss(misses, torch.zeros_like(misses), reduction="none", beta=SMOOTH_L1_BETA).sum(-1)
    return _mean(classes, samples), _mean(boxes, samples)


def _misses(deltas: Tensor, samples: Samples, weights: Sequence[float]) -> Tensor:
    # The others' targets can be NaN, which would survive a multiplication by zero.
    positive = samples.positive[..., None]
    return (deltas.float() - encode(samples.true_boxes, samples.boxes, weights).where(positive, 0)) * positive


def _mean(losses: Tensor, samples: Samples) -> Tensor:
    return (losses * samples.real).sum() / samples.real.sum().clamp(min=1)
