"""The real torchvision model behind the backend interface: the reference that an import is proved against."""

from typing import Any

import numpy as np
import torch
import torchvision
from torch import Tensor, nn
from torchvision.models import detection, resnet
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import AnchorGenerator, RPNHead, concat_box_prediction_layers

from deploy_rcnn import contract
from deploy_rcnn.config import TORCHVISION_MOBILENET
from deploy_rcnn.description import Description
from deploy_rcnn.importers.weights import Foreign
from deploy_rcnn.runtime.backend import Arrays, Backend


def build_torchvision(foreign: Foreign) -> Any:
    """torchvision's own modules, with the file's tensors as they are."""
    config = foreign.config
    tensors = foreign.weights.tensors
    width, size = config.pyramid_width, config.crop_size
    if config.backbone == TORCHVISION_MOBILENET:
        body = torchvision.models.mobilenet_v3_large(norm_layer=nn.BatchNorm2d).features
        layers, channels = ["13", "16"], [160, 960]
    else:
        assert config.resnet
        block = resnet.Bottleneck if config.backbone == "resnet50" else resnet.BasicBlock
        body = resnet.ResNet(
            block, config.resnet.blocks, groups=config.resnet.groups, width_per_group=config.resnet.group_width
        )
        layers = [f"layer{stride.bit_length() - 2}" for stride in config.strides]
        channels = [16 * stride * block.expansion for stride in config.strides]
    names = list(map(str, range(len(layers))))
    pyramid_norm, head_norm = (
        nn.BatchNorm2d if foreign.weights.has(f"{name}.0.norm") else None
        for name in ("pyramid.outputs", "box_head.convolutions")
    )
    if config.head_convolutions:
        widths = [width] * config.head_convolutions, [config.head_width] * config.head_linear_layers
        box_head = detection.faster_rcnn.FastRCNNConvFCHead((width, size, size), *widths, head_norm)
    else:
        box_head = detection.faster_rcnn.TwoMLPHead(width * size**2, config.head_width)
    model = detection.FasterRCNN(
        detection.backbone_utils.BackboneWithFPN(
            body, dict(zip(layers, names, strict=True)), channels, width, norm_layer=pyramid_norm
        ),
        image_mean=[value / 255 for value in config.pixel_mean],
        image_std=[value / 255 for value in config.pixel_std],
        rpn_anchor_generator=AnchorGenerator(config.anchor_sizes, (config.anchor_ratios,) * len(config.anchor_sizes)),
        rpn_head=RPNHead(width, config.anchors_per_cell, config.rpn_convolutions),
        rpn_pre_nms_top_n_test=config.proposals_per_level,
        rpn_post_nms_top_n_test=config.proposals,
        rpn_nms_thresh=config.proposal_nms_iou,
        rpn_score_thresh=config.proposal_score_threshold,
        box_roi_pool=torchvision.ops.MultiScaleRoIAlign(
            names, size, config.sampling_ratio, canonical_scale=config.canonical_size
        ),
        box_head=box_head,
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(
            config.head_width, len(foreign.weights["box_head.logits.bias"])
        ),
        box_score_thresh=config.score_threshold,
        box_nms_thresh=config.nms_iou,
        box_detections_per_img=config.max_detections,
        bbox_reg_weights=config.delta_weights,
    )
    state = model.state_dict()
    state.update({name: tensors[name] for name in state if not name.endswith("num_batches_tracked")})
    model.load_state_dict(state)
    for name, module in model.named_modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eps = foreign.eps(name) or 1e-45  # nn.BatchNorm2d refuses the 0 that the frozen kind takes
    return model.eval()


class TorchvisionBackend(Backend):
    """It runs on the CPU, one image a call. Only torchvision's resizing is passed over."""

    def __init__(self, foreign: Foreign, description: Description, stages: bool) -> None:
        super().__init__(description, stages)
        self.model = build_torchvision(foreign)

    @torch.no_grad()
    def infer(self, images: np.ndarray, image_sizes: np.ndarray) -> Arrays:
        model = self.model
        ((height, width),) = image_sizes.tolist()
        pixels = torch.zeros(1, 3, *images.shape[1:3])
        pixels[0, :, :height, :width] = model.transform.normalize(
            torch.tensor(images[0, :height, :width]).permute(2, 0, 1) / 255
        )
        seen: dict[str, Any] = {}
        watched = {"rpn": model.rpn.head, "crops": model.roi_heads.box_roi_pool, "head": model.roi_heads.box_predictor}
        hooks = [
            x.register_forward_hook(lambda _, __, out, key=key: seen.update({key: out})) for key, x in watched.items()
        ]
        pyramid = model.backbone(pixels)
        (proposals,), _ = model.rpn(ImageList(pixels, [(height, width)]), pyramid)
        (found,), _ = model.roi_heads(pyramid, [proposals], [(height, width)])
        for hook in hooks:
            hook.remove()

        def rows(tensor: Tensor) -> Tensor:
            return torch.cat(
                [tensor, tensor.new_zeros(self.description.config.max_detections - len(tensor), *tensor.shape[1:])]
            )

        objectness, deltas = concat_box_prediction_layers(*seen["rpn"])
        tensors = {
            contract.COUNT: torch.tensor([len(found["scores"])]),
            contract.BOXES: rows(found["boxes"]),
            contract.SCORES: rows(found["scores"]),
            contract.CLASSES: rows(found["labels"].int() - 1),
            **{
                name: level[0]
                for name, level in zip(contract.pyramid_names(len(pyramid)), pyramid.values(), strict=True)
            },
            contract.OBJECTNESS: objectness[:, 0],
            contract.DELTAS: deltas,
            contract.PROPOSAL_COUNT: torch.tensor([len(proposals)]),
            contract.PROPOSALS: proposals,
            contract.CROPS: seen["crops"].permute(0, 2, 3, 1),
            contract.CLASS_LOGITS: seen["head"][0].roll(-1, 1),
            contract.BOX_DELTAS: seen["head"][1].unflatten(1, (-1, 4))[:, 1:],
        }
        return {name: tensors[name][None].numpy() for name in self.output_names}

    def close(self) -> None:
        self.model = None
