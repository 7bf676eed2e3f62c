from dataclasses import replace

import pytest
import torch
from torch import nn

from deploy_rcnn.config import TORCHVISION_MOBILENET
from deploy_rcnn.description import Description
from deploy_rcnn.model import acceleration
from deploy_rcnn.model.backbone import make_backbone, prepare_fine_tuning
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.model.fusion import FusedConvolution, fused
from deploy_rcnn.presets import PRESETS
from tools.liven import liven


@pytest.mark.parametrize(
    ("name", "shortcuts"),
    [
        ("resnet50", 16),
        ("resnet18", 8),
        ("mobilenetv3_large_100", 0),
        (TORCHVISION_MOBILENET, 0),
        ("regnetx_002", 13),
        ("test_efficientnet", 0),
    ],
)
def test_a_fused_backbone_has_no_norms_and_the_same_maps_and_gradients(name, shortcuts):
    torch.manual_seed(0)
    backbone, pixels = (
        make_backbone(replace(PRESETS["mobile"].config, backbone=name), False)[0],
        torch.randn(2, 3, 64, 64),
    )
    liven(backbone.eval(), lambda: backbone(pixels))
    prepare_fine_tuning(backbone)
    twin, pixels = fused(backbone.double()), pixels.double()
    steps = [(node, twin.get_submodule(node.target)) for node in twin.graph.nodes if node.op == "call_module"]
    assert not any(isinstance(layer, nn.BatchNorm2d | nn.Conv2d) for _, layer in steps)
    assert sum(len(node.args) == 2 for node, layer in steps if isinstance(layer, FusedConvolution)) == shortcuts
    results = []
    for module in (backbone, twin):
        maps = module(pixels)
        results.append(
            (
                maps,
                torch.autograd.grad(
                    maps[-1].square().mean(), [x for x in backbone.parameters() if x.requires_grad], allow_unused=True
                ),
            )
        )
    torch.testing.assert_close(*results)


def test_what_cannot_be_traced_or_is_still_learning_its_statistics_is_left_alone():
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    assert fused(module := Branching()) is module
    block, pixels = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.ReLU()), torch.randn(2, 3, 4, 4)
    torch.testing.assert_close(fused(block)(pixels), block(pixels))


def test_large_maps_give_the_pyramid_the_same_values_and_gradients(monkeypatch):
    monkeypatch.setattr(acceleration, "LARGE_MAP", 0)
    torch.manual_seed(0)
    model = FasterRCNN(Description.numbered(PRESETS["mobile"].config, 1)).to(memory_format=torch.channels_last)
    maps = [x.detach() for x in model.backbone(torch.randn(2, 3, 64, 96))]
    results = []
    for pyramid in (model.pyramid, acceleration.accelerated(model).pyramid):
        levels = pyramid(maps)
        gradients = torch.autograd.grad(sum(x.square().mean() for x in levels), list(model.pyramid.parameters()))
        results.append([*levels, *gradients])
    assert all(x.any() for x in results[0])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
