"""Options for what a state dict leaves out, the choice among its weights, and the configs' test pipelines."""

import subprocess
import sys
from copy import deepcopy

import pytest
import torch
import yaml
from torchvision.ops import MultiScaleRoIAlign

from deploy_rcnn import Detector, ImportHints, UserError
from deploy_rcnn.config import ModelConfig, ResNetLayout
from deploy_rcnn.description import Description
from deploy_rcnn.importers import from_detectron2, from_mmdetection
from deploy_rcnn.importers.weights import Weights
from deploy_rcnn.model.faster_rcnn import expected_state
from deploy_rcnn.model_files import load_model
from deploy_rcnn.preprocess import prepare
from tests.support.pictures import assert_same, found_in, picture
from tests.support.torchvision_models import found_by, make_small

BIAS = "roi_heads.box_predictor.cls_score.bias"


def test_every_setting_of_the_builder_has_an_option(theirs, tmp_path, command):
    settings = {
        "min_size": 150,
        "max_size": 200,
        "image_mean": (0.3, -0.1, 0.6),
        "image_std": (0.4, 0.3, 0.2),
        "rpn_pre_nms_top_n_test": 90,
        "rpn_post_nms_top_n_test": 70,
        "rpn_nms_thresh": 0.6,
        "rpn_score_thresh": 0.7,
        "box_score_thresh": 0.0,
        "box_nms_thresh": 0.4,
        "box_detections_per_img": 40,
        "bbox_reg_weights": (8, 9, 4, 3),
    }
    pool = MultiScaleRoIAlign(list("0123"), 7, 1, canonical_scale=100)
    model = make_small(theirs.pixels, box_roi_pool=pool, **settings)
    for module in model.modules():
        module.eps = 0.01
    torch.save(model.state_dict(), tmp_path / "m.pth")
    given = {name.removesuffix("_test"): value for name, value in settings.items()}
    given |= {"sampling_ratio": 1, "canonical_scale": 100, "norm_eps": 0.01}
    detector = Detector(tmp_path / "m.pth", "cpu", hints=ImportHints(**given))
    assert_same(found_by(model, theirs.pixels), found_in(detector._backend, theirs.pixels), at_least=40)

    words = [f"--{name.replace('_', '-')}={str(value).strip('()')}" for name, value in given.items()]
    result = command("predict", tmp_path / "m.pth", theirs.image, "--json", "--threshold", 0, *words)
    scores = [row["score"] for row in result.json[0]["detections"]]
    assert scores == pytest.approx(detector(theirs.image).scores.tolist(), abs=1e-3)
    assert "image mean 0.3,-0.1,0.6" in result.err


@pytest.mark.parametrize(
    ("hints", "message"),
    [
        ({"output_stride": 16}, "bottleneck ResNet"),
        ({"output_stride": 7}, "not 7"),
        ({"image_mean": (0.5, 0.5)}, "pixel_mean"),
        ({"min_size": 0, "max_size": 500}, "--max-size has no use"),
        ({"weights": "ema"}, "--weights ema must name one"),
    ],
)
def test_an_option_that_cannot_hold_is_refused(theirs, hints, message):
    with pytest.raises(UserError, match=message):
        load_model(theirs.path, ImportHints(**hints))


def averaged(model):
    average = torch.optim.swa_utils.AveragedModel(model)
    average.state_dict()[f"module.{BIAS}"].fill_(7)
    return average


def side_by_side(model):
    return torch.nn.ModuleDict({"net": deepcopy(model), "model_ema": averaged(model)})


@pytest.mark.parametrize(
    ("content", "first"),
    [
        (lambda model: {"model": model.state_dict(), "model_ema": averaged(model).state_dict()}, None),
        (lambda model: {"model": model, "model_ema": averaged(model)}, None),
        (lambda model: {"state_dict": side_by_side(model).state_dict()}, "net"),
        (side_by_side, "net"),
    ],
)
def test_an_option_chooses_among_sets_of_weights(theirs, tmp_path, caplog, content, first):
    torch.save(content(theirs.model), path := tmp_path / "m.pth")
    if first:
        with pytest.raises(UserError, match=r"several models.*--weights"):
            load_model(path)
    plain = load_model(path, ImportHints(weights=first)).box_head.logits.bias
    assert torch.equal(plain.roll(1), theirs.model.state_dict()[BIAS])
    assert "model_ema.module' are left out" in caplog.text
    assert load_model(path, ImportHints(weights="model_ema")).box_head.logits.bias.tolist() == [7] * 5


def test_python_shows_the_assumptions_with_no_logging_set_up(theirs, tmp_path):
    torch.save({"model": theirs.model.state_dict(), "model_ema": theirs.model.state_dict()}, tmp_path / "m.pth")
    script = "import sys, deploy_rcnn; deploy_rcnn.Detector(sys.argv[1], 'cpu')"
    said = subprocess.run([sys.executable, "-c", script, tmp_path / "m.pth"], capture_output=True, check=True).stderr
    for part in (b"sides of 800", b"no dilation", b"image mean 0.485", b"'model_ema' are left out"):
        assert part in said


def test_bookkeeping_is_passed_over_but_a_wrappers_tensors_only_when_asked(theirs, tmp_path, caplog):
    state = {f"net.{name}": x for name, x in theirs.model.state_dict().items()}
    state |= {name: torch.ones(1) for name in ("n_averaged", "net.total_ops", "net.rpn.head.total_params")}
    torch.save(state, tmp_path / "m.pth")
    assert_same(theirs.found, found_in(Detector(tmp_path / "m.pth", "cpu")._backend, theirs.pixels), at_least=50)
    assert "passed over: n_averaged, rpn.head.total_params, total_ops" in caplog.text
    torch.save(state | {"gain": torch.ones(3)}, tmp_path / "m.pth")
    with pytest.raises(UserError, match=r"outside its detector: gain.*--weights net"):
        load_model(tmp_path / "m.pth")
    load_model(tmp_path / "m.pth", ImportHints(weights="net"))
    assert "left out: gain" in caplog.text


def tensors_named(table):
    """A shallow model under another framework's names. tests/frameworks holds the names to the real ones."""
    config = ModelConfig("resnet18", ResNetLayout((1, 1, 1, 1)), pyramid_width=8, head_width=8)
    ours = expected_state(Description.numbered(config, 2))
    return {Weights("", {}, table).theirs(name): torch.ones(x.shape) for name, x in ours.items()}


def mmdetection(path, pipeline, more=None, **model):
    table = {
        r"pyramid\.laterals\.(\d)": r"neck.lateral_convs.\1.conv",
        r"pyramid\.outputs\.(\d)": r"neck.fpn_convs.\1.conv",
        r"rpn\.trunk\.0": from_mmdetection.MARK + "conv",
        r"rpn\.objectness": from_mmdetection.MARK + "cls",
        r"rpn\.deltas": from_mmdetection.MARK + "reg",
        r"box_head\.trunk\.(\d)": lambda n: f"roi_head.bbox_head.shared_fcs.{n // 2}",
        r"box_head\.logits": "roi_head.bbox_head.fc_cls",
        r"box_head\.deltas": "roi_head.bbox_head.fc_reg",
    }
    model = {"type": "FasterRCNN", "rpn_head": {"type": "RPNHead"}, **model}
    text = f"model = {model}\ntest_pipeline = {[{'type': 'LoadImageFromFile'}, *pipeline]}"
    torch.save({"state_dict": tensors_named(table) | (more or {}), "meta": {"cfg": text}}, path)
    return path


def size_seen(path, **hints):
    return prepare(picture((400, 500)), load_model(path, ImportHints(**hints)).description.config.resize).pixels.shape


RESIZE = {"type": "Resize", "keep_ratio": True}
NORMALIZE = {"type": "Normalize", "mean": [1, 2, 3], "std": [1, 1, 1]}


@pytest.mark.parametrize(
    ("pipeline", "size"),
    [
        ([], (400, 500)),
        ([{"type": "Resize", "scale_factor": 1.0}], (400, 500)),
        ([{"type": "MultiScaleFlipAug", "scale_factor": 1.0, "transforms": [RESIZE]}], (400, 500)),
        ([{"type": "MultiScaleFlipAug", "img_scale": (1333, 800), "transforms": []}], (400, 500)),
        ([{"type": "MultiScaleFlipAug", "img_scale": (1333, 600), "transforms": [RESIZE]}], (600, 750)),
        ([{**RESIZE, "type": "mmdet.Resize", "scale": 250}], (200, 250)),
    ],
)
def test_mmdetection_resizes_only_as_its_pipeline_does(tmp_path, pipeline, size):
    assert size_seen(mmdetection(tmp_path / "m.pth", pipeline)) == (*size, 3)


@pytest.mark.parametrize(
    ("pipeline", "model", "message"),
    [
        ([{**RESIZE, "scale_factor": 2.0}], {}, "scale_factor of 2.0"),
        ([{"type": "FixShapeResize", "width": 64, "height": 64}], {}, "has FixShapeResize"),
        ([{"type": "mine.Resize"}], {}, "has mine.Resize"),
        ([NORMALIZE], {}, "does not pad"),
        ([{"type": "Pad", "size_divisor": 32}, NORMALIZE], {}, "does not pad"),
        ([], {"data_preprocessor": {"mean": [1, 2, 3]}}, "does not pad"),
        ([], {"type": "mine.FasterRCNN"}, "model.type to 'mine.FasterRCNN'"),
    ],
)
def test_an_mmdetection_pipeline_that_we_do_not_reproduce_is_refused(tmp_path, pipeline, model, message):
    with pytest.raises(UserError, match=message):
        load_model(mmdetection(tmp_path / "m.pth", pipeline, **model))


def test_mmdetections_scopes_and_second_copy_import(tmp_path, caplog):
    second = {"ema_roi_head_bbox_head_fc_cls_bias": torch.full([3], 7.0)}
    path = mmdetection(tmp_path / "m.pth", [], second, type="mmdet.FasterRCNN", neck={"type": "mmdet.FPN"})
    assert load_model(path).box_head.logits.bias.tolist() == [1] * 3
    assert "passed over: ema_roi_head" in caplog.text
    assert load_model(path, ImportHints(weights="ema")).box_head.logits.bias.tolist() == [7] * 3


def test_detectron2s_min_size_of_0_means_no_resizing(tmp_path):
    torch.save({"model": tensors_named(from_detectron2._names({"backbone.bottom_up.": 0}))}, tmp_path / "m.pth")
    levels = ["p2", "p3", "p4", "p5", "p6"]
    model = {
        "BACKBONE": {"NAME": "build_resnet_fpn_backbone"},
        "RPN": {"IN_FEATURES": levels},
        "ANCHOR_GENERATOR": {"SIZES": [[32]]},
        "ROI_HEADS": {"NAME": "StandardROIHeads", "IN_FEATURES": levels[:4]},
        "ROI_BOX_HEAD": {"POOLER_RESOLUTION": 7},
    }
    (tmp_path / "config.yaml").write_text(
        yaml.dump({"MODEL": model, "INPUT": {"MIN_SIZE_TEST": 0, "MAX_SIZE_TEST": 450}})
    )
    assert size_seen(tmp_path / "m.pth") == (400, 500, 3)  # detectron2 then ignores the limit too
    assert size_seen(tmp_path / "m.pth", min_size=200) == (200, 250, 3)
