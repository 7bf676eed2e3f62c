"""Cheaper models with the same weights."""

import re
from dataclasses import replace

from deploy_rcnn.config import TORCHVISION_MOBILENET, ModelConfig
from deploy_rcnn.model.faster_rcnn import FasterRCNN, redescribed

PROPOSALS = (20, 35, 50, 75, 100, 150, 200, 300, 500)
CANDIDATES_A_PROPOSAL = 8  # on each level, before NMS


def with_config(model: FasterRCNN, config: ModelConfig) -> FasterRCNN:
    return redescribed(model, replace(model.description, config=config))


def with_proposals(model: FasterRCNN, count: int) -> FasterRCNN:
    config = model.description.config
    per_level = min(config.proposals_per_level, CANDIDATES_A_PROPOSAL * count)
    return with_config(model, replace(config, proposals=count, proposals_per_level=per_level))


def without_finest_level(model: FasterRCNN) -> FasterRCNN | None:
    """The pyramid flows from coarse to fine, so the other levels stay as they are. The finest is the dearest by far."""
    config = model.description.config
    if len(config.crop_strides) < 2 or config.backbone == TORCHVISION_MOBILENET:
        return None
    config = replace(config, strides=config.strides[1:], anchor_sizes=config.anchor_sizes[1:])
    smaller = FasterRCNN(replace(model.description, config=config))
    state = model.state_dict()

    def source(name: str) -> str:
        return re.sub(r"^(pyramid\.\w+\.)(\d+)", lambda found: f"{found[1]}{int(found[2]) + 1}", name)

    smaller.load_state_dict({name: state[source(name)] for name in smaller.state_dict()})
    return smaller.eval()


def without_coarsest_level(model: FasterRCNN) -> FasterRCNN | None:
    """Only a level that the RPN alone reads can go."""
    config = model.description.config
    if len(config.anchor_sizes) <= len(config.strides):
        return None
    return with_config(model, replace(config, anchor_sizes=config.anchor_sizes[:-1]))
