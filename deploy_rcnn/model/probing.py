"""The PyTorch model stage by stage, each from a given input, with every layer's output."""

from contextlib import ExitStack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deploy_rcnn import contract
from deploy_rcnn.model.box_head import HeadOutputs
from deploy_rcnn.model.faster_rcnn import FasterRCNN, Outputs
from deploy_rcnn.model.fusion import FusedConvolution
from deploy_rcnn.model.rpn import Proposals


def probe(model: FasterRCNN, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """See `Backend.probe`. `model` comes from `for_inference`."""
    layers: dict[str, Tensor] = {}

    def note(module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        if isinstance(module, FusedConvolution):
            layer = module.convolution
            output = F.conv2d(arguments[0], *module.weights(), *module.geometry)
        else:
            layer, output = module, module.forward(*arguments)  # type: ignore[assignment]
        layers.setdefault(f"{contract.LAYER}{layer.path}", output)

    def given(name: str, dtype: torch.dtype | None = None) -> Tensor:
        return inputs[contract.given(name)].to(dtype=dtype)

    images, sizes = (inputs[name] for name in contract.INPUTS)
    normalised = model.normalise(images, sizes)
    pyramid = [given(name, normalised.dtype) for name in contract.pyramid_names(model.description.levels)]
    proposals = Proposals(given(contract.PROPOSAL_COUNT), given(contract.PROPOSALS))
    head = HeadOutputs(
        given(contract.CROPS, normalised.dtype), given(contract.CLASS_LOGITS), given(contract.BOX_DELTAS)
    )
    # An export folds every norm, so the layers of a backbone that could not be fused would not be comparable.
    unfolded = any(isinstance(x, nn.BatchNorm2d) for x in model.backbone.modules())
    with ExitStack() as hooks:
        for module in () if unfolded else model.modules():
            if isinstance(module, FusedConvolution | nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
                hooks.callback(module.register_forward_pre_hook(note).remove)
        own_pyramid = model.features(images, sizes)
        rpn = model.rpn(pyramid, images.shape[1:3], sizes)
        own_head = model.box_head.classify(head.crops)
    own_proposals = model.rpn.propose(given(contract.OBJECTNESS), given(contract.DELTAS), rpn.anchors, sizes)
    outputs = Outputs(
        own_pyramid,
        rpn._replace(proposals=own_proposals),
        own_head._replace(crops=model.box_head.crop(pyramid, proposals.boxes)),
        model.box_head.detect(head, proposals, sizes),
    )
    return {**outputs.named(), contract.NORMALISED: normalised, **layers}
