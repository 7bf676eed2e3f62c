import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision.models.detection import FasterRCNN as TorchvisionRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from deploy_rcnn.config import PRESETS, ModelConfig
from deploy_rcnn.description import Description
from deploy_rcnn.detections import Detections
from deploy_rcnn.errors import UserError
from deploy_rcnn.model.backbone import make_backbone, prepare_fine_tuning, with_backbone
from deploy_rcnn.model.backend import TorchBackend
from deploy_rcnn.model.checkpoint import load_checkpoint
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.preprocess import pad_batch
from deploy_rcnn.runtime.pipeline import unpack
from tests.support.models import changed_checkpoint
from tests.support.pictures import assert_same, network_input, picture

OUR_NAMES = {
    r"backbone\.body": "backbone",
    r"backbone\.fpn\.inner_blocks\.(\d)\.0": r"pyramid.laterals.\1",
    r"backbone\.fpn\.layer_blocks\.(\d)\.0": r"pyramid.outputs.\1",
    r"rpn\.head\.conv\.0": "rpn.trunk",
    r"rpn\.head\.cls_logits": "rpn.objectness",
    r"rpn\.head\.bbox_pred": "rpn.deltas",
    r"roi_heads\.box_head\.fc6": "box_head.trunk.0",
    r"roi_heads\.box_head\.fc7": "box_head.trunk.2",
    r"roi_heads\.box_predictor\.cls_score": "box_head.logits",
    r"roi_heads\.box_predictor\.bbox_pred": "box_head.deltas",
}


def our_weights(theirs):
    weights = {}
    for name, tensor in theirs.state_dict().items():
        for pattern, ours in OUR_NAMES.items():
            name = re.sub(pattern, ours, name)
        if name == "box_head.trunk.0.weight":
            tensor = tensor.view(1024, 256, 7, 7).permute(0, 2, 3, 1).flatten(1)
        weights[name] = tensor.roll(-1, 0) if "logits" in name else tensor[4:] if "box_head.deltas" in name else tensor
    return weights


def test_finds_what_torchvision_finds_with_the_same_weights():
    torch.manual_seed(0)
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, trainable_layers=5)
    theirs = TorchvisionRCNN(backbone, 4, min_size=250, max_size=400, rpn_post_nms_top_n_test=200).eval()
    config = ModelConfig(backbone="resnet18", torchvision_anchors=True, aligned=False, proposals=200)
    ours = FasterRCNN(Description(config, ("a", "b", "c"), (1, 2, 3)))
    ours.load_state_dict(our_weights(theirs))

    pixels = np.array(picture((250, 340)))
    with torch.no_grad():
        (result,) = theirs([torch.from_numpy(pixels).permute(2, 0, 1) / 255])
    expected = Detections(result["boxes"].numpy(), result["scores"].numpy(), result["labels"].numpy() - 1, ())
    (found,) = unpack(TorchBackend(ours, "cpu").infer(*pad_batch([pixels], (256, 352))), ())
    assert_same(expected, found, at_least=50)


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
    backbone = make_backbone("resnet18", (4, 8, 16, 32), pretrained=False)
    prepare_fine_tuning(backbone)
    fixed = {name.split(".")[0] for name, parameter in backbone.named_parameters() if not parameter.requires_grad}
    assert fixed == {"conv1", "bn1", "layer1"}
    assert not backbone.layer4[0].bn1.training
