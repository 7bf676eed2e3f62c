"""The four losses: cross-entropy and smooth L1, in each of the two stages."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deploy_rcnn.model.box_head import HeadOutputs
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.ops.boxes import UNIT_WEIGHTS, encode
from deploy_rcnn.train.sparse_rpn import rpn_at
from deploy_rcnn.train.targets import Samples, Truth, sample_anchors, sample_proposals

SMOOTH_L1_BETA = 1 / 9


class Losses(nn.Module):
    def __init__(self, model: FasterRCNN, box_samples: int) -> None:
        super().__init__()
        self.model, self.box_samples = model, box_samples

    def forward(self, images: Tensor, image_sizes: Tensor, truth: Truth) -> Tensor:
        """[4]: objectness, proposal box, class and detection box."""
        model = self.model
        pyramid = model.features(images, image_sizes)
        sparse = model.description.config.rpn_convolutions == 1
        with torch.set_grad_enabled(not sparse):
            rpn = model.rpn(pyramid, images.shape[1:3], image_sizes)
        torch.clear_autocast_cache()  # the weights that it has just cast have no gradient
        anchors = sample_anchors(rpn.anchors.boxes, truth)
        if sparse:
            logits, deltas = rpn_at(model.rpn, pyramid, anchors.index)
        else:
            logits, deltas = (
                rpn.objectness.gather(1, anchors.index),
                rpn.deltas.take_along_dim(anchors.index[..., None], 1),
            )
        proposals = sample_proposals(rpn.proposals, truth, self.box_samples)
        second = head_losses(
            model.box_head(pyramid, proposals.boxes), proposals, model.description.config.delta_weights
        )
        return torch.stack([*rpn_losses(logits, deltas, anchors), *second])


def rpn_losses(logits: Tensor, deltas: Tensor, samples: Samples) -> tuple[Tensor, Tensor]:
    objectness = F.binary_cross_entropy_with_logits(logits.float(), samples.positive.float(), reduction="none")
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
