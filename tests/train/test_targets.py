import numpy as np
import pytest
import torch
import torchvision
from torchvision.models.detection._utils import BoxCoder, Matcher
from torchvision.models.detection.roi_heads import fastrcnn_loss

from deploy_rcnn.description import Description
from deploy_rcnn.model.box_head import HeadOutputs
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.model.rpn import Proposals, RegionProposalNetwork
from deploy_rcnn.ops.boxes import encode
from deploy_rcnn.presets import PRESETS
from deploy_rcnn.train.losses import Losses, head_losses
from deploy_rcnn.train.sparse_rpn import rpn_at
from deploy_rcnn.train.targets import Truth, sample_anchors, sample_proposals
from tests.support.op_backends import random_boxes
from tests.support.pictures import network_input


def boxes(*shape, seed=0, **options):
    return torch.from_numpy(random_boxes(np.random.default_rng(seed), shape, **options))


def truth_of(*counts):
    real = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
    return Truth(boxes(*real.shape, seed=1) * real[..., None], (torch.arange(max(counts)) % 3).where(real, -1))


def test_anchors_are_labelled_as_torchvision_labels_them():
    anchors, counts = boxes(20000), (70, 3)
    samples = sample_anchors(anchors, truth := truth_of(*counts))
    for image, count in enumerate(counts):
        theirs = Matcher(0.55, 0.3, True)(torchvision.ops.box_iou(truth.boxes[image, :count], anchors))
        chosen, positive = theirs[samples.index[image]], samples.positive[image]
        assert samples.real[image].sum() == len(set(samples.index[image].tolist())) == 256
        assert positive.sum() == min(128, (theirs >= 0).sum())
        assert (chosen[~positive] == Matcher.BELOW_LOW_THRESHOLD).all()
        assert torch.equal(samples.true_boxes[image, positive], truth.boxes[image, chosen[positive]])
    assert samples.positive[0].sum() == 128 > samples.positive[1].sum() > 0


def test_proposals_are_half_positive_at_most_and_never_padding():
    truth = truth_of(60, 2)
    samples = sample_proposals(Proposals(torch.tensor([[500], [10]]), boxes(2, 500)), truth, 64, 3)
    assert samples.real.sum(1).tolist() == [64, 10 + 2 * 5]
    assert samples.positive.sum(1).tolist() == [32, pytest.approx(9, abs=1)]
    best = torchvision.ops.box_iou(samples.boxes[0], truth.boxes[0]).amax(1)
    assert torch.equal(samples.positive[0], best >= 0.5)


def test_the_box_heads_losses_are_torchvisions_with_the_iou_as_a_soft_label():
    torch.manual_seed(0)
    samples = sample_proposals(Proposals(torch.tensor([[500], [10]]), boxes(2, 500)), truth_of(60, 2), 64, 3)
    head, real, weights = (
        HeadOutputs(None, torch.randn(2, 64, 4), torch.randn(2, 64, 3, 4)),
        samples.real,
        (10, 10, 5, 5),
    )
    theirs = fastrcnn_loss(
        head.logits[real].roll(1, 1),
        torch.cat([torch.zeros(real.sum(), 4), head.deltas[real].flatten(1)], 1),
        [((samples.true_labels + 1) * samples.positive)[real]],
        [encode(samples.true_boxes, samples.boxes, weights)[real]],
    )
    labels, soft = samples.true_labels[real], torch.zeros(real.sum(), 4)
    refined = BoxCoder(weights).decode_single(head.deltas[real][range(len(labels)), labels], samples.boxes[real])
    soft[range(len(labels)), labels] = (
        torchvision.ops.box_iou(refined, samples.true_boxes[real]).diag() * samples.positive[real]
    )
    soft[:, -1] = 1 - soft.sum(1)
    classes = torch.nn.functional.cross_entropy(head.logits[real], soft)
    torch.testing.assert_close(head_losses(head, samples, weights), (classes, theirs[1]))


def test_one_rare_object_in_a_crowd_gets_its_positives():
    torch.manual_seed(0)
    truth = Truth(boxes(1, 200, extent=5000), torch.tensor([[1] + [0] * 199]))
    samples = sample_proposals(Proposals(torch.tensor([[1]]), boxes(1, 1)), truth, 64, 2)
    assert (samples.true_labels[samples.positive] == 1).sum() >= 4  # by chance it would be 0.16


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_batch_with_no_boxes_trains_as_background(device):
    model = FasterRCNN(Description(PRESETS["tiny"].config, ("a", "b"), (1, 2))).to(device)
    images, sizes = (torch.from_numpy(x).to(device) for x in network_input((96, 96), 2))
    losses = Losses(model, 32)(images, sizes, Truth(torch.zeros(2, 1, 4).to(device), torch.full((2, 1), -1).to(device)))
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([np.log(2), 0, np.log(3), 0], abs=0.1)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert model.box_head.logits.bias.grad[-1] < 0 < model.rpn.objectness.bias.grad.sum()


def test_the_rpn_at_a_few_anchors_has_the_outputs_and_gradients_of_the_whole():
    torch.manual_seed(0)
    rpn = RegionProposalNetwork(PRESETS["mobile"].config)
    pyramid = [torch.randn(2, 64, *grid, requires_grad=True) for grid in ((5, 7), (3, 4), (1, 2))]
    whole = rpn(pyramid, (40, 56), torch.tensor([[40, 56]] * 2))
    index = torch.stack([torch.randperm(whole.objectness.shape[1]) for _ in range(2)])[:, :200]  # borders among them
    results = []
    for outputs in (
        rpn_at(rpn, pyramid, index),
        (whole.objectness.gather(1, index), whole.deltas.take_along_dim(index[..., None], 1)),
    ):
        loss = sum((x * torch.arange(x.numel()).view(x.shape).sin()).sum() for x in outputs)
        results.append((outputs, torch.autograd.grad(loss, [*pyramid, *rpn.parameters()])))
    torch.testing.assert_close(*results)
