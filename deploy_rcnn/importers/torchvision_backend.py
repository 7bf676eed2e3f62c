"""torchvision's own model, live or rebuilt from a file, and that behind the backend interface."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torchvision
from torch import Tensor, nn
from torchvision.models import detection, resnet
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import AnchorGenerator, RPNHead, concat_box_prediction_layers

from deploy_rcnn import contract
from deploy_rcnn.config import TORCHVISION_MOBILENET, ModelConfig, Size
from deploy_rcnn.description import Description
from deploy_rcnn.detections import Detections
from deploy_rcnn.importers.weights import Foreign
from deploy_rcnn.model.openmp import cpu_threads
from deploy_rcnn.model.seeding import OwnGenerator
from deploy_rcnn.runtime.backend import Arrays, Backend


def stock_model(foreign: Foreign) -> Any:
    """torchvision's own modules, as the config has them. This is the model that ours reproduces."""
    config = foreign.config
    width, size = config.pyramid_width, config.crop_size
    if config.backbone == TORCHVISION_MOBILENET:
        body = torchvision.models.mobilenet_v3_large(norm_layer=nn.BatchNorm2d).features
        layers, channels = ["13", "16"], [160, 960]
    else:
        assert config.resnet
        block = resnet.Bottleneck if config.backbone == "resnet50" else resnet.BasicBlock
        layout = config.resnet
        body = resnet.ResNet(
            block,
            layout.blocks,
            groups=layout.groups,
            width_per_group=layout.group_width,
            replace_stride_with_dilation=[stride > layout.output_stride for stride in (8, 16, 32)],
        )
        undilated = config.strides if layout.output_stride == 32 else (4, 8, 16, 32)[-len(config.strides) :]
        layers = [f"layer{stride.bit_length() - 2}" for stride in undilated]
        channels = [16 * stride * block.expansion for stride in undilated]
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
    return model.eval()


def rebuild(foreign: Foreign) -> "TorchvisionModel":
    """The stock model with the file's tensors as they are."""
    with OwnGenerator():
        model = stock_model(foreign)
    state = model.state_dict()
    state.update({name: foreign.weights.tensors[name] for name in state if not name.endswith("num_batches_tracked")})
    model.load_state_dict(state)
    for name, module in model.named_modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eps = foreign.eps(name) or 1e-45  # nn.BatchNorm2d refuses the 0 that the frozen kind takes
    return TorchvisionModel(model, model)


def as_floats(pixels: np.ndarray) -> Tensor:
    return torch.tensor(pixels).permute(2, 0, 1) / 255


def normalised(pixels: np.ndarray, input_size: Size, config: ModelConfig) -> Tensor:
    """[1, 3, H, W]: resized pixels as torchvision's transform would hand them on."""
    mean, std = (torch.tensor([x / 255 for x in row])[:, None, None] for row in (config.pixel_mean, config.pixel_std))
    padded = torch.zeros(1, 3, *input_size)
    padded[0, :, : pixels.shape[0], : pixels.shape[1]] = (as_floats(pixels) - mean) / std
    return padded


@dataclass(frozen=True)
class TorchvisionModel:
    whole: Any  # what is called: the detector, or the user's module around it
    detector: Any

    @torch.no_grad()
    def run(
        self, picture: np.ndarray, resized: np.ndarray, input_size: Size, description: Description
    ) -> tuple[Detections, Arrays]:
        """The detections in the picture's pixels, and the stages.

        The network is given `resized` in place of the transform's result. That differs from it only by rounding to
        whole grey levels, which alone moves boxes by more than parity allows.
        """
        model = self.detector
        given = ImageList(normalised(resized, input_size, description.config), [resized.shape[:2]])
        heads = model.roi_heads
        watched = model.backbone, model.rpn.head, model.rpn, heads.box_roi_pool, heads.box_predictor
        seen: dict[nn.Module, Any] = {}
        with ExitStack() as hooks:
            hooks.enter_context(model.transform.register_forward_hook(lambda *_: (given, None)))
            for module in watched:
                hooks.enter_context(module.register_forward_hook(lambda x, _, output: seen.update({x: output})))
            (found,) = self.whole([as_floats(picture)])
        pyramid, rpn, ((proposals,), _), crops, (logits, box_deltas) = (seen[module] for module in watched)
        objectness, deltas = concat_box_prediction_layers(*rpn)
        stages = {
            **{name: x[0] for name, x in zip(contract.pyramid_names(len(pyramid)), pyramid.values(), strict=True)},
            contract.OBJECTNESS: objectness[:, 0],
            contract.DELTAS: deltas,
            contract.PROPOSAL_COUNT: torch.tensor([len(proposals)]),
            contract.PROPOSALS: proposals,
            contract.CROPS: crops.permute(0, 2, 3, 1),
            contract.CLASS_LOGITS: logits.roll(-1, 1),
            contract.BOX_DELTAS: box_deltas.unflatten(1, (-1, 4))[:, 1:],
        }
        labels = (found["labels"].int() - 1).numpy()
        detections = Detections(found["boxes"].numpy(), found["scores"].numpy(), labels, description.classes)
        return detections, {name: x[None].numpy() for name, x in stages.items()}


class TorchvisionBackend(Backend):
    """It runs on the CPU, one image a call."""

    def __init__(self, model: TorchvisionModel, description: Description, stages: bool) -> None:
        super().__init__(description, stages)
        self.model: Any = model

    def infer(self, images: np.ndarray, image_sizes: np.ndarray) -> Arrays:
        ((height, width),) = image_sizes.tolist()
        pixels = images[0, :height, :width]
        with cpu_threads(self.threads):
            found, arrays = self.model.run(pixels, pixels, images.shape[1:3], self.description)
        empty_rows = self.description.config.max_detections - len(found)
        arrays[contract.COUNT] = np.array([[len(found)]])
        for name, x in (
            (contract.BOXES, found.boxes),
            (contract.SCORES, found.scores),
            (contract.CLASSES, found.labels),
        ):
            arrays[name] = np.concatenate([x, np.zeros((empty_rows, *x.shape[1:]), x.dtype)])[None]
        return {name: arrays[name] for name in self.output_names}

    def close(self) -> None:
        self.model = None
