"""The whole detector. Shape letters are in `contract`."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from deploy_rcnn import contract
from deploy_rcnn.description import Description
from deploy_rcnn.errors import UserError
from deploy_rcnn.model.backbone import make_backbone
from deploy_rcnn.model.box_head import BoxHead, HeadOutputs
from deploy_rcnn.model.pyramid import FeaturePyramid
from deploy_rcnn.model.rpn import RegionProposalNetwork, RpnOutputs
from deploy_rcnn.model.seeding import OwnGenerator


class Outputs(NamedTuple):
    pyramid: list[Tensor]
    rpn: RpnOutputs
    head: HeadOutputs
    detections: tuple[Tensor, ...]  # in the order of `contract.OUTPUTS`

    def named(self) -> dict[str, Tensor]:
        """The outputs and the stages, under their names in the graph contract."""
        return {
            **dict(zip(contract.OUTPUTS, self.detections, strict=True)),
            **dict(zip(contract.pyramid_names(len(self.pyramid)), self.pyramid, strict=True)),
            contract.OBJECTNESS: self.rpn.objectness,
            contract.DELTAS: self.rpn.deltas,
            contract.PROPOSAL_COUNT: self.rpn.proposals.count,
            contract.PROPOSALS: self.rpn.proposals.boxes,
            contract.CROPS: self.head.crops,
            contract.CLASS_LOGITS: self.head.logits,
            contract.BOX_DELTAS: self.head.deltas,
        }


class FasterRCNN(nn.Module):
    """No shape in it depends on the data: an image always has R proposals and K detections, and a count of each."""

    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, description: Description, pretrained: bool = False) -> None:
        super().__init__()
        self.description = description
        config = description.config
        self.backbone, channels = make_backbone(config, pretrained)
        if not config.pyramid and channels != [config.pyramid_width]:
            raise UserError(
                f"'{config.backbone}' gives {channels} channels, and this model needs {config.pyramid_width}."
            )
        self.pyramid = FeaturePyramid(channels, config) if config.pyramid else nn.Identity()
        self.rpn = RegionProposalNetwork(config)
        self.box_head = BoxHead(config, len(description.classes), pretrained)
        self.register_buffer("pixel_mean", torch.tensor(config.pixel_mean), persistent=False)
        self.register_buffer("pixel_std", torch.tensor(config.pixel_std), persistent=False)

    def forward(self, images: Tensor, image_sizes: Tensor) -> Outputs:
        """Run both stages.

        Args:
            images: uint8 RGB [B, H, W, 3], padded at the bottom and right.
            image_sizes: int32 [B, 2]: height and width before padding.
        """
        pyramid = self.features(images, image_sizes)
        rpn = self.rpn(pyramid, images.shape[1:3], image_sizes)
        head = self.box_head(pyramid, rpn.proposals.boxes)
        return Outputs(pyramid, rpn, head, self.box_head.detect(head, rpn.proposals, image_sizes))

    def features(self, images: Tensor, image_sizes: Tensor) -> list[Tensor]:
        return self.pyramid(self.backbone(self.normalise(images, image_sizes)))

    def normalise(self, images: Tensor, image_sizes: Tensor) -> Tensor:
        """[B, 3, H, W], zero outside each image whatever the padding held."""
        rows = torch.arange(images.shape[1], device=images.device) < image_sizes[:, :1]
        columns = torch.arange(images.shape[2], device=images.device) < image_sizes[:, 1:]
        # A line's pixels and channels are one axis here: runtimes are slow to broadcast along an axis of three.
        gains = (columns[:, None, :, None] / self.pixel_std).flatten(2)
        lines = (images.float().flatten(2) - self.pixel_mean.repeat(images.shape[2])) * gains * rows[:, :, None]
        return lines.to(self.rpn.objectness.weight.dtype).unflatten(2, (-1, 3)).permute(0, 3, 1, 2)


def expected_state(description: Description) -> dict[str, Tensor]:
    """The state dict's names and shapes. It holds no values, so a wrong description cannot fill the memory."""
    with torch.device("meta"):
        return FasterRCNN(description).state_dict()


def redescribed(model: FasterRCNN, description: Description) -> FasterRCNN:
    """The same weights under other settings or class names."""
    if description == model.description:
        return model
    with OwnGenerator():
        changed = FasterRCNN(description)
    changed.load_state_dict(model.state_dict())
    return changed.train(model.training)
