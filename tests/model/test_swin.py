"""Backbones with channel-last maps, or made for one input size."""

import pytest
import timm
import torch

from deploy_rcnn import UserError, workflows
from deploy_rcnn.data.shapes import write_shapes
from deploy_rcnn.description import Description
from deploy_rcnn.export import to_onnx
from deploy_rcnn.model.backbone import make_backbone, prepare_fine_tuning, with_backbone
from deploy_rcnn.model.checkpoint import load_checkpoint
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.presets import PRESETS
from deploy_rcnn.workflows.training import learn_only

SWIN = "swin_tiny_patch4_window7_224"
CONFIG = with_backbone(PRESETS["tiny"].config, SWIN)


@pytest.fixture
def shallow(monkeypatch):
    """Three narrow stages, of which the second also shifts its windows."""
    create = timm.create_model
    layout = {"depths": (1, 2, 1), "num_heads": (1, 2, 2), "embed_dim": 8}
    monkeypatch.setattr(timm, "create_model", lambda *given, **options: create(*given, **options, **layout))


def test_swin_gives_timms_own_maps_channels_first_and_takes_any_size(shallow):
    backbone, channels = make_backbone(CONFIG, pretrained=False)
    theirs = timm.create_model(SWIN, features_only=True, out_indices=(1, 2)).eval()
    theirs.load_state_dict(backbone.body.state_dict())
    pixels = torch.randn(1, 3, 224, 224)
    for ours, expected in zip(backbone.eval()(pixels), theirs(pixels), strict=True):
        assert torch.allclose(ours, expected.permute(0, 3, 1, 2), atol=1e-5)
    assert [x.shape[1:] for x in backbone(torch.randn(2, 3, 96, 160))] == [(channels[0], 12, 20), (channels[1], 6, 10)]
    prepare_fine_tuning(backbone)
    learnt = [any(x.requires_grad for x in stage.parameters()) for stage in backbone.body.children()]
    assert learnt == [False, False, True, True]


def test_export_asks_for_a_size_where_it_needs_one(shallow):
    with pytest.raises(UserError, match=r"only at a fixed input size.*--size \d+x\d+"):
        to_onnx(FasterRCNN(Description.numbered(CONFIG, 2)))


def test_a_backbone_for_one_size_alone_is_refused_before_training():
    with pytest.raises(UserError, match="other sizes than 224x224"):
        make_backbone(with_backbone(CONFIG, "maxvit_tiny_tf_224"), pretrained=False)


@pytest.mark.slow
def test_swin_trains_and_exports_with_no_other_option(shallow, tmp_path):
    write_shapes(data := tmp_path / "data", {"train": 16, "val": 4}, (96, 160))
    learn_only(data, tmp_path / "run", model="tiny", backbone=SWIN, epochs=2, device="cpu")
    checkpoint = tmp_path / "run" / "best.safetensors"
    assert load_checkpoint(checkpoint).description.config.resize.fixed
    onnx = workflows.export(checkpoint, tmp_path / "swin.onnx")
    parity = workflows.parity(checkpoint, onnx, data=data / "val", stages=True)
    (comparison,) = parity.comparisons
    assert parity.verdict == "pass", comparison.summary
    assert comparison.stages and all(stage.agrees for stage in comparison.stages)
