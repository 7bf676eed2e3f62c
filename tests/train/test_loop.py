from pathlib import Path

import pytest
import torch

from deploy_rcnn.description import Description
from deploy_rcnn.errors import CheckFailed
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.presets import PRESETS
from deploy_rcnn.train.batches import Batch
from deploy_rcnn.train.loop import Learner
from deploy_rcnn.train.schedule import Schedule
from deploy_rcnn.train.targets import Truth
from tests.support.pictures import network_input


def learner_of(name):
    torch.manual_seed(0)
    preset = PRESETS[name]
    model = FasterRCNN(Description(preset.config.adjusted(proposals=4), ("a",), (1,)))
    return Learner(model, preset.recipe, torch.device("cpu"))


def batch():
    truth = Truth(torch.tensor([[[10.0, 20, 70, 80]]]), torch.tensor([[0]]))
    return Batch(*map(torch.from_numpy, network_input((96, 96), 1)), truth, [Path("one.jpg")])


@pytest.mark.parametrize("name", PRESETS)
def test_a_warm_up_step_lowers_every_presets_loss_on_the_same_samples(name):
    learner, losses = learner_of(name), []
    for _ in range(2):
        torch.manual_seed(0)
        losses.append(learner.step(batch(), Schedule().learning_rate_factor))
    assert losses[1] < losses[0]


def test_a_loss_that_is_not_finite_stops_and_names_the_files():
    learner = learner_of("tiny")
    learner.model.box_head.logits.bias.data[0] = torch.nan
    with pytest.raises(CheckFailed, match=r"nan at step 1, on one\.jpg"):
        learner.step(batch(), 1)
