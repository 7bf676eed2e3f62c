from dataclasses import replace

import numpy as np
import pytest
import torch

from deploy_rcnn.config import ModelConfig
from deploy_rcnn.description import Description
from deploy_rcnn.errors import UserError
from deploy_rcnn.model.backbone import make_backbone, prepare_fine_tuning, with_backbone
from deploy_rcnn.model.backend import TorchBackend
from deploy_rcnn.model.box_head import BoxHead, HeadOutputs
from deploy_rcnn.model.checkpoint import load_checkpoint
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.model.rpn import Proposals
from deploy_rcnn.presets import PRESETS
from tests.support.models import changed_checkpoint
from tests.support.pictures import network_input


def test_what_the_padding_holds_does_not_matter(trained):
    backend = TorchBackend(load_checkpoint(trained.checkpoint), "cpu")
    images, sizes = network_input((100, 140), 1)
    clean = backend.infer(images, sizes)
    images[:, sizes[0, 0] :] = images[:, :, sizes[0, 1] :] = 255
    assert clean["num_detections"] > 0
    np.testing.assert_equal(backend.infer(images, sizes), clean)


def test_empty_proposal_slots_give_no_detection(trained, tmp_path):
    def see_circles_everywhere(model):
        model.box_head.logits.bias[0] += 100

    settings = {"proposals": 400, "max_detections": 400, "nms_iou": 1.0, "min_detection_size": 0.0}
    path = changed_checkpoint(trained.checkpoint, tmp_path / "m.safetensors", see_circles_everywhere, **settings)
    outputs = TorchBackend(load_checkpoint(path), "cpu", stages=True).infer(*network_input((64, 64), 1))
    assert 0 < outputs["num_detections"] == outputs["num_proposals"] < 400


def test_any_timm_model_with_feature_maps_is_a_backbone():
    config = with_backbone(PRESETS["mobile"].config, "convnext_atto")
    outputs = TorchBackend(FasterRCNN(Description(config, ("a",), (1,))), "cpu", stages=True).infer(
        *network_input((64, 96), 1)
    )
    assert [outputs[f"pyramid_{level}"].shape[2:] for level in range(3)] == [(8, 12), (4, 6), (2, 3)]


@pytest.mark.parametrize(
    ("name", "message"),
    [("nonesuch", "no model named"), ("hf-hub:timm/resnet18.a1_in1k", "no model named"), ("test_vit", "strides")],
)
def test_other_backbones_are_refused(name, message):
    with pytest.raises(UserError, match=message):
        FasterRCNN(Description(replace(ModelConfig(), backbone=name), ("a",), (1,)))


def test_fine_tuning_leaves_the_stem_and_first_stage_and_all_batch_statistics_alone():
    backbone = make_backbone(PRESETS["r18-fpn"].config, pretrained=False)[0]
    prepare_fine_tuning(backbone)
    fixed = {
        name.split(".")[0]
        for name, parameter in backbone.named_parameters()
        if not parameter.requires_grad and (parameter.ndim > 1 or "bias" in name)
    }
    assert fixed == {"conv1", "bn1", "layer1"}
    assert not backbone.layer4[0].bn1.training


@pytest.mark.parametrize(("last", "labels"), [(False, [1, 2]), (True, [1])])
def test_an_empty_box_takes_a_row_only_where_the_size_filter_comes_last(last, labels):
    config = replace(PRESETS["tiny"].config, max_detections=2, size_filter_last=last)
    deltas = torch.zeros(1, 1, 3, 4)
    deltas[0, 0, 0, 0] = 1000  # the best class's box leaves the image
    head = HeadOutputs(None, torch.tensor([[[3.0, 2, 1, 0]]]), deltas)
    proposals = Proposals(torch.tensor([[1]]), torch.tensor([[[0.0, 0, 9, 9]]]))
    count, _, _, classes = BoxHead(config, 3).detect(head, proposals, torch.tensor([[50, 50]]))
    assert (count.item(), classes[0].tolist()) == (len(labels), [*labels, 0][:2])
