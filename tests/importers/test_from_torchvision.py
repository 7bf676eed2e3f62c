import argparse
import json
import logging
import re
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.rpn import AnchorGenerator

from deploy_rcnn import Detector, ImportHints, UserError, workflows
from deploy_rcnn.detector import open_backend
from deploy_rcnn.importers import from_torchvision, import_model
from deploy_rcnn.model.backend import TorchBackend
from deploy_rcnn.model.checkpoint import save_checkpoint
from deploy_rcnn.model.faster_rcnn import redescribed
from tests.support import torchvision_models
from tests.support.pictures import assert_same, found_in

SIDES = ("--min-size", 150, "--max-size", 200)


def prefixed(state, prefix):
    return {prefix + name: tensor for name, tensor in state.items()}


def old_names(state):
    return {re.sub(r"(_blocks\.\d|head\.conv)(\.0)+\.", r"\1.", name): tensor for name, tensor in state.items()}


SAVED_AS = {
    "bare": lambda model: model.state_dict(),
    "training script": lambda model: {
        "model": model.state_dict(),
        "model_ema": {name: 0 * tensor for name, tensor in model.state_dict().items()},
        "optimizer": torch.optim.Adam(model.parameters()).state_dict(),
        "args": argparse.Namespace(lr=np.float32(0.1), history=np.arange(3), tags={"a"}),
    },
    "distributed and compiled": lambda model: {"model_state_dict": prefixed(model.state_dict(), "module._orig_mod.")},
    "lightning": lambda model: {"state_dict": prefixed(model.state_dict(), "net.detector."), "epoch": 3},
    "beside a module": lambda model: {"net": model.state_dict(), "loss": torch.nn.L1Loss()},
    "old names": lambda model: old_names(model.state_dict()),
    "whole model": lambda model: torch.nn.DataParallel(model).cpu(),
}


@pytest.mark.parametrize("form", [*SAVED_AS, "legacy format", "safetensors"])
def test_weights_as_people_save_them_find_what_torchvision_finds(theirs, tmp_path, form):
    path = tmp_path / ("m.safetensors" if form == "safetensors" else "m.ckpt")
    if form == "safetensors":
        safetensors.torch.save_file(theirs.model.state_dict(), path)
    else:
        content = SAVED_AS.get(form, SAVED_AS["training script"])(theirs.model)
        torch.save(content, path, _use_new_zipfile_serialization=form != "legacy format")
    assert_same(theirs.found, found_in(open_backend(path, "cpu"), theirs.pixels), at_least=50)


@pytest.mark.slow
def test_a_live_model_exports_with_its_own_settings(theirs, tmp_path):
    anchors = AnchorGenerator(((12, 20), (30, 44), (60, 80), (100, 130), (160, 200)), ((0.7, 1.5),) * 5)
    settings = {
        "box_nms_thresh": 0.3,
        "box_score_thresh": 0.2,
        "box_detections_per_img": 40,
        "rpn_post_nms_top_n_test": 77,
    }
    model = torchvision_models.make_small(
        theirs.pixels,
        rpn_anchor_generator=anchors,
        min_size=150,
        max_size=200,
        image_std=[0.5] * 3,
        **settings,
    )
    model.backbone.body.bn1.eps = 0.01
    backend = open_backend(workflows.export(model, tmp_path / "m.onnx", classes=list("abcd")), "cpu")
    assert (backend.description.classes, backend.description.config.resize.short_side) == (tuple("abcd"), 150)
    assert_same(torchvision_models.found_by(model, theirs.pixels), found_in(backend, theirs.pixels), at_least=40)

    model.backbone.body.bn1.eps = 1e-5
    torch.save(model.state_dict(), tmp_path / "m.pth")
    with pytest.raises(UserError, match=r"4 anchors a cell.*--anchor-sizes"):
        Detector(tmp_path / "m.pth")
    hints = ImportHints(anchor_sizes=anchors.sizes, anchor_ratios=(0.7, 1.5))
    assert import_model(tmp_path / "m.pth", hints).description.config.anchor_sizes == anchors.sizes


def test_what_is_assumed_is_printed_and_every_command_takes_the_file(theirs, command):
    result = command("predict", theirs.path, theirs.image, "--json", "--classes", "a,b,c,d", *SIDES)
    assert {row["label"] for row in result.json[0]["detections"]} <= set("abcd")
    assert result.json[0]["detections"]
    for assumed in ("sides of 150 and at most 200", "anchor sizes 32/64/128/256/512", "scores above 0.05", "eps 1e-05"):
        assert assumed in result.err


def test_the_published_coco_v1_is_known_by_its_hash_and_has_no_eps(theirs, tmp_path, monkeypatch, caplog):
    model = deepcopy(theirs.model)
    model.backbone.body.bn1.running_var[0] = 1e-6
    model.backbone.body.bn1.weight[0] = 1e-3
    torch.save(model.state_dict(), tmp_path / "fasterrcnn_resnet50_fpn_coco-258fb6c6.pth")
    (tmp_path / "checkpoints").symlink_to(tmp_path)
    for module in model.modules():
        module.eps = 0
    monkeypatch.setattr(torch.hub, "get_dir", lambda: tmp_path)
    monkeypatch.setattr(from_torchvision, "sha256", lambda content: "258fb6c6" + "0" * 56)
    with caplog.at_level(logging.INFO):
        detector = Detector("fasterrcnn_resnet50_fpn", "cpu", hints=ImportHints(classes=tuple("abcd")))
    assert "eps 0" in caplog.text
    assert_same(torchvision_models.found_by(model, theirs.pixels), found_in(detector._backend, theirs.pixels))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda state: state.pop("backbone.body.layer2.1.bn2.running_var"),
            "lacks the tensor backbone.body.layer2.1.bn2.running_var",
        ),
        (lambda state: state.pop("roi_heads.box_head.fc7.bias"), "lacks the tensor roi_heads.box_head.fc7.bias"),
        (lambda state: state.pop("rpn.head.cls_logits.bias"), "lacks the tensor rpn.head.cls_logits.bias"),
        (lambda state: state.update({"roi_heads.attention.weight": torch.ones(1)}), "roi_heads.attention.weight"),
        (
            lambda state: state.update({"rpn.head.bbox_pred.bias": torch.ones(7)}),
            "rpn.head.bbox_pred.bias has the shape [7]",
        ),
    ],
)
def test_a_tensor_that_is_missing_left_over_or_misshapen_is_named(theirs, tmp_path, command, change, message):
    change(state := theirs.model.state_dict())
    torch.save(state, tmp_path / "m.pth")
    result = command("export", tmp_path / "m.pth", "-o", tmp_path / "m.onnx")
    assert (result.status, result.err.count("\n"), (tmp_path / "m.onnx").exists()) == (2, 1, False)
    assert message in result.err


def test_a_mask_head_is_left_out_only_when_asked(theirs, tmp_path):
    model = torchvision_models.make_small(theirs.pixels, MaskRCNN, min_size=150, max_size=200, box_detections_per_img=5)
    with pytest.raises(UserError, match=r"mask head.*--boxes-only"):
        import_model(model, ImportHints())
    backend = TorchBackend(import_model(model, ImportHints(boxes_only=True)), "cpu")
    assert_same(torchvision_models.found_by(model, theirs.pixels), found_in(backend, theirs.pixels), at_least=5)


def test_mobilenet_needs_its_variant(theirs, tmp_path):
    model = torchvision_models.make("fasterrcnn_mobilenet_v3_large_320_fpn", theirs.pixels)
    torch.save(model.state_dict(), tmp_path / "m.pth")
    with pytest.raises(UserError, match="--variant 320"):
        Detector(tmp_path / "m.pth")
    assert (
        import_model(tmp_path / "m.pth", ImportHints(variant="320")).description
        == import_model(model, ImportHints()).description
    )


def test_parity_runs_the_real_torchvision_and_says_when_it_has_not(theirs, tmp_path, command, monkeypatch):
    torch.save(theirs.model, tmp_path / "whole.pt")
    common = ("--data", theirs.image, "--json", *SIDES)
    rebuilt = command("parity", theirs.path, tmp_path / "whole.pt", *common).json
    assert (rebuilt["verdict"], rebuilt["import_verified"]) == ("pass", False)

    save_checkpoint(import_model(theirs.model, ImportHints()), tmp_path / "m.safetensors")
    unproved = command("parity", tmp_path / "m.safetensors", theirs.path, *common)
    assert (unproved.status, unproved.json["import_verified"], "not verified" in unproved.err) == (0, False, True)

    right = from_torchvision._architecture
    monkeypatch.setattr(from_torchvision, "_architecture", lambda weights: right(weights) | {"aligned": True})
    (wrong,) = command("parity", theirs.path, theirs.path, *common).json["comparisons"]
    assert (wrong["verdict"], wrong["stage"]) == ("fail", "crops")


@pytest.mark.slow
def test_fine_tuning_takes_a_new_class_list(theirs, trained, tmp_path, command):
    labels = json.loads((trained.data / "val/annotations.json").read_text())
    labels["images"], labels["annotations"] = (
        labels["images"][:5],
        [a for a in labels["annotations"] if a["image_id"] < 5],
    )
    (tmp_path / "few.json").write_text(json.dumps(labels))
    options = ("--images", trained.data, "--epochs", 1, "--pooling", "max", "--classes", "a,triangle,c,d", *SIDES)
    result = command("train", tmp_path / "few.json", "--out", tmp_path / "run", "--init", theirs.path, *options)
    assert (result.status, "1 of the 3 classes are known" in result.err) == (0, True)
    weights, before = safetensors.torch.load_file(tmp_path / "run/best.safetensors"), theirs.model.state_dict()
    assert Detector(tmp_path / "run/model.onnx").classes == ("circle", "square", "triangle")
    assert torch.equal(weights["backbone.conv1.weight"], before["backbone.body.conv1.weight"])
    moved = weights["box_head.logits.weight"][2] - before["roi_heads.box_predictor.cls_score.weight"][2]
    assert 0 < moved.abs().max() < 1e-3
    assert b"MultiLevelRoiPool" in (tmp_path / "run/model.onnx").read_bytes()


def test_the_limit_on_shrinking_holds_in_both_stages(theirs):
    """MMDetection's clamp, which lively random weights do not reach."""
    model = import_model(theirs.model, ImportHints())
    with torch.no_grad():
        for layer, delta in ((model.rpn.deltas, -9), (model.box_head.deltas, -45)):
            layer.weight.zero_()
            layer.bias.view(-1, 4)[:] = torch.tensor([0, 0, delta, delta])
    config = replace(model.description.config, limit_shrinking=True, min_detection_size=0, anchor_sizes=((6250,),) * 5)
    backend = TorchBackend(redescribed(model, replace(model.description, config=config)), "cpu")
    widths = np.diff(found_in(backend, theirs.pixels).boxes[:, ::2])
    assert 0.5 < widths.max() <= 6250 * 2**0.5 / 62.5**2 + 0.01
