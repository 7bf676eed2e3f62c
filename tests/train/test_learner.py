from pathlib import Path

import pytest
import torch

from deploy_rcnn.description import Description
from deploy_rcnn.errors import CheckFailed
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.presets import PRESETS
from deploy_rcnn.train.batches import Batch
from deploy_rcnn.train.learner import Learner
from deploy_rcnn.train.schedule import Schedule
from deploy_rcnn.train.settings import Settings
from deploy_rcnn.train.targets import Truth
from deploy_rcnn.train.team import Team
from tests.support.pictures import network_input
from tests.support.waits import no_waits


def learner_of(name, device="cpu", precision="fp32"):
    torch.manual_seed(0)
    config, recipe = PRESETS[name].config.adjusted(proposals=4), PRESETS[name].recipe
    rates = {"learning_rate": recipe.learning_rate, "backbone_learning_rate": recipe.backbone_learning_rate}
    settings = Settings(precision=precision, weight_decay=0.05, box_samples=recipe.box_samples, averaging=0.1, **rates)
    return Learner(
        FasterRCNN(Description(config, ("a",), (1,))), settings, recipe.pretrained, Team(torch.device(device))
    )


def batch(name="one.jpg"):
    truth = Truth(torch.tensor([[[10.0, 20, 70, 80]]]), torch.tensor([[0]]))
    return Batch(*map(torch.from_numpy, network_input((96, 96), 1)), truth, [Path(name)])


@pytest.mark.parametrize("name", PRESETS)
def test_a_warm_up_step_lowers_every_presets_loss_on_the_same_samples(name):
    learner = learner_of(name)
    for _ in range(2):
        learner.steps = 0
        learner.step(batch(), Schedule().learning_rate_factor)
    first, second = learner.read_losses()
    assert sum(second) < sum(first)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_mixed_precision_trains_every_layer(device, precision):
    learner = learner_of("tiny", device, precision)
    for _ in range(12):
        learner.step(batch(), 0.3)
    first, *_, last = learner.read_losses()
    assert last[0] + last[2] < 0.7 * (first[0] + first[2])  # the two cross-entropies
    assert all(x.grad.any() for name, x in learner.learnt.items() if name.startswith(("rpn", "pyramid.outputs.0")))


@pytest.mark.parametrize("op_device", [pytest.param("kernels", marks=pytest.mark.kernels)], indirect=True)
def test_on_the_kernels_a_step_never_waits_for_the_host(op_device):
    learner, given = learner_of("tiny", op_device), batch()
    learner.step(given, 0.1)  # anchors and the optimiser's state are made once
    with no_waits():
        learner.step(given, 0.1)
    assert len(learner.read_losses()) == 2


def test_a_loss_that_is_not_finite_stops_and_names_its_own_batch():
    learner = learner_of("tiny")
    learner.step(batch("good.jpg"), 1)
    learner.model.box_head.logits.bias.data[0] = torch.nan
    for name in ("bad.jpg", "later.jpg"):
        learner.step(batch(name), 1)
    with pytest.raises(CheckFailed, match=r"nan at step 2, on bad\.jpg\."):
        learner.read_losses()
