"""A whole torchvision model, live or pickled, finds after import what it found before, or is refused by name."""

import random
from collections import Counter
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.models import detection, resnet
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from deploy_rcnn import Detector, ImportHints, ProposalGenerator, UserError, workflows
from deploy_rcnn.data.shapes import write_shapes
from deploy_rcnn.model.checkpoint import save_checkpoint
from deploy_rcnn.model_files import load_model
from tests.support.pictures import assert_same, picture
from tests.support.torchvision_models import as_input, found_by, make_small
from tools.liven import liven

SETTINGS = {"min_size": 96, "max_size": 128, "rpn_post_nms_top_n_test": 60, "box_detections_per_img": 30}
SEEDS = {"change_module": 10, "change_attribute": 14, "change_tensor": 5}
# Each pixel four times over, so that halving it is exact and both sides can be held to 0.01 pixel from the image on.
SMALL = np.random.default_rng(0).integers(0, 40, (96, 128, 3), np.uint8) + np.asarray(picture((96, 128))) // 4 * 3
IMAGE = SMALL.repeat(2, 0).repeat(2, 1)


@pytest.fixture(scope="module")
def stock():
    return make_small(IMAGE, **SETTINGS)


@pytest.fixture
def model(stock):
    return deepcopy(stock)


@pytest.fixture(params=["live", "pickled"])
def given(request, tmp_path):
    def as_given(model):
        torch.save(model, tmp_path / "whole.pt")
        return tmp_path / "whole.pt"

    return as_given if request.param == "pickled" else lambda model: model


def detect(source, image=IMAGE, **hints):
    return Detector(source, "cpu", hints=ImportHints(**hints))(image)


def unchanged(image, target=None):
    return image


def halve(_module, _inputs, output):
    return output / 2


def only_look(*_):
    pass


class NoResize(GeneralizedRCNNTransform):
    def resize(self, image, target=None):
        return image, target


class NoRescale(GeneralizedRCNNTransform):
    def postprocess(self, result, *_):
        return result


class BestOnly(RoIHeads):
    def postprocess_detections(self, *arguments):
        return [[rows[:3] for rows in part] for part in super().postprocess_detections(*arguments)]


class Renamed(detection.FasterRCNN):
    pass


class Holder(nn.Module):
    def __init__(self, detector):
        super().__init__()
        self.detector = detector


class Bgr(Holder):
    def forward(self, images):
        return self.detector([image.flip(0) for image in images])


def put(model, path, value):
    parent, _, name = path.rpartition(".")
    setattr(model.get_submodule(parent), name, value)


@pytest.mark.parametrize(
    ("path", "value", "named"),
    [
        ("backbone.body.maxpool", nn.Identity(), "backbone.body.maxpool is Identity, not MaxPool2d"),
        ("backbone.body.relu", nn.SiLU(), "backbone.body.relu is SiLU, not ReLU"),
        ("transform.normalize", unchanged, "transform.normalize is overridden"),
        ("transform.__class__", NoResize, "transform is .*NoResize"),
        ("transform.__class__", NoRescale, "transform is .*NoRescale"),
        ("roi_heads.__class__", BestOnly, "roi_heads is .*BestOnly"),
        ("backbone.body.layer2.0.relu", nn.ReLU6(), "layer2.0.relu is ReLU6"),  # though few pictures would show it
        ("backbone.fpn.inner_blocks.1.0", nn.Identity(), "lacks the tensor backbone.fpn.inner_blocks.1.0.weight"),
        ("backbone.body.conv1.padding_mode", "reflect", "conv1.padding_mode is 'reflect', not 'zeros'"),
        ("rpn.anchor_generator.sizes", ((8,), (16,), (32,), (64,), (128,)), "cell_anchors are not those of its sizes"),
        ("roi_heads.box_roi_pool.canonical_scale", 56, "map_levels is not that of its canonical_scale"),
    ],
)
def test_a_changed_model_is_refused_by_name_and_nothing_is_written(model, given, tmp_path, path, value, named):
    put(model, path, value)
    with pytest.raises(UserError, match=named):
        workflows.export(given(model), tmp_path / "m.onnx")
    assert not (tmp_path / "m.onnx").exists()


def test_a_model_that_does_not_resize_imports_when_told(model, tmp_path):
    model.transform.__class__ = NoResize
    torch.save(model.state_dict(), tmp_path / "m.pth")
    counts = {"rpn_post_nms_top_n": 60, "box_detections_per_img": 30}
    for found in (detect(model, min_size=0), detect(tmp_path / "m.pth", min_size=0, **counts)):
        assert_same(found_by(model, IMAGE), found, at_least=30)


@pytest.mark.slow
def test_no_resizing_and_dilation_hold_in_the_onnx_file(tmp_path):
    model = make_dilated([False, False, True])
    model.transform.__class__ = NoResize
    exported = workflows.export(model, tmp_path / "m.onnx", hints=ImportHints(min_size=0))
    assert_same(found_by(model, IMAGE), detect(exported), at_least=50)


def test_own_code_that_changes_nothing_is_taken_live_and_the_model_is_not_touched(model, stock, tmp_path, caplog):
    model.__class__ = Renamed
    model.backbone.register_forward_hook(only_look)
    wrapper, random_state = Holder(model).train(), torch.get_rng_state()
    assert_same(found_by(stock, IMAGE), detect(wrapper), at_least=30)
    assert model.training
    assert torch.equal(torch.get_rng_state(), random_state)
    assert "backbone has a forward hook" in caplog.text
    torch.save(model, tmp_path / "m.pt")
    with pytest.raises(UserError, match=r"Renamed.*Give the live model"):
        detect(tmp_path / "m.pt")


def test_own_code_is_tried_on_detections_even_if_the_model_finds_nothing_in_drawings(model):
    model.roi_heads.box_predictor.cls_score.bias.data[0] += 12
    model.roi_heads.__class__ = BestOnly
    assert not found_by(model, IMAGE)
    with pytest.raises(UserError, match=r"detections differ.*BestOnly"):
        detect(model)


def test_a_wrapper_counts_unless_the_detector_is_asked_for(model, given):
    with pytest.raises(UserError, match=r"wrapped in .*Bgr"):
        detect(given(Bgr(model)))
    assert_same(found_by(model, IMAGE), detect(given(Bgr(model)), weights="detector"), at_least=30)


def test_a_bare_convolution_in_the_rpn_has_a_relu_only_in_an_old_file(model, stock, tmp_path):
    pyramid, head = model.backbone.fpn, model.rpn.head
    pyramid.inner_blocks = nn.ModuleList(block[0] for block in pyramid.inner_blocks)
    head.conv = head.conv[0][0]
    torch.save(model, tmp_path / "m.pt")
    with pytest.raises(UserError, match=r"rpn\.head\.conv is Conv2d"):
        detect(tmp_path / "m.pt")
    del head.conv._forward_hooks_with_kwargs
    torch.save(model, tmp_path / "m.pt")
    assert_same(found_by(stock, IMAGE), detect(tmp_path / "m.pt"), at_least=30)


def test_a_patched_torchvision_shows_in_the_run(model, monkeypatch):
    monkeypatch.setattr(TwoMLPHead, "forward", lambda self, x: self.fc7(self.fc6(x.flatten(1))))
    with pytest.raises(UserError, match="stage 'head outputs'"):
        detect(model)


@pytest.mark.parametrize("gain", [1e-9, 100])
def test_proposals_that_tie_in_torchvisions_sigmoid_are_no_reason_to_refuse(model, gain):
    for tensor in model.rpn.head.cls_logits.parameters():
        tensor.data *= gain
    assert len(detect(model)) == 30
    model.rpn.register_forward_hook(lambda _, __, output: ([output[0][0][::2]], {}))
    with pytest.raises(UserError, match=r"stage 'proposals'.*rpn has a forward hook"):
        detect(model)


def make_dilated(dilate):
    torch.manual_seed(0)
    body = resnet.ResNet(resnet.Bottleneck, [1, 1, 2, 2], width_per_group=8, replace_stride_with_dilation=dilate)
    backbone = BackboneWithFPN(body, {f"layer{n + 1}": str(n) for n in range(4)}, [256, 512, 1024, 2048], 16)
    heads = {"box_head": TwoMLPHead(16 * 49, 32), "box_predictor": FastRCNNPredictor(32, 5)}
    model = detection.FasterRCNN(backbone, min_size=96, max_size=128, **heads).eval()
    return liven(model, lambda: model([as_input(IMAGE)]))


@pytest.mark.parametrize(("dilate", "stride"), [([False, False, True], 16), ([False, True, True], 8)])
def test_a_dilated_resnet_imports_whole_and_as_a_state_dict(tmp_path, dilate, stride):
    expected = found_by(model := make_dilated(dilate), IMAGE)
    torch.save(model.state_dict(), tmp_path / "m.pth")
    assert_same(expected, detect(model), at_least=50)
    assert_same(expected, detect(tmp_path / "m.pth", min_size=96, max_size=128, output_stride=stride), at_least=50)


def test_only_the_users_own_model_verifies_an_import(model, tmp_path, caplog):
    torch.save(model, tmp_path / "whole.pt")
    save_checkpoint(load_model(model), ours := tmp_path / "m.safetensors")
    data = [picture(), picture((200, 150))]
    assert workflows.parity(model, ours, data=data).import_verified is True
    assert "not verified" not in caplog.text
    rebuilt = workflows.parity(tmp_path / "whole.pt", ours, data=data)
    assert (rebuilt.verdict, rebuilt.import_verified, "not verified" in caplog.text) == ("pass", False, True)
    model.transform.image_mean = [0.5] * 3
    other = workflows.parity(model, ours, data=data)
    assert (other.verdict, other.import_verified) == ("fail", False)


def test_options_describe_the_file_and_leave_the_live_reference_as_it_is(model, tmp_path):
    torch.save(model.state_dict(), tmp_path / "m.pth")
    for min_size, verified in ((96, True), (80, False)):
        hints = ImportHints(min_size=min_size, max_size=128, rpn_post_nms_top_n=60, box_detections_per_img=30)
        assert workflows.parity(model, tmp_path / "m.pth", data=[picture()], hints=hints).import_verified is verified


def test_the_workflows_take_a_live_model_and_our_own_results_verify_nothing(model, tmp_path):
    write_shapes(tmp_path / "data", {"val": 2}, (96, 128))
    image = tmp_path / "data/val/val_0000.jpg"
    hints = ImportHints(classes=("circle", "square", "triangle", "other"))
    (predicted,) = workflows.predict(model, image, threshold=0)
    assert len(predicted.detections) == 30
    assert len(ProposalGenerator(model, "cpu")(image)) == 60
    assert workflows.bench(model, seconds=0.01, device="cpu")[0].timing.latency.median_ms > 0
    results = tmp_path / "results.json"
    workflows.evaluate(model, tmp_path / "data", coco=results, hints=hints)
    result = workflows.parity(results, model, data=tmp_path / "data", hints=hints)
    assert (result.verdict, result.import_verified) == ("pass", False)
    with pytest.raises(UserError, match="not OrderedDict"):
        Detector(model.state_dict())


def change_module(model, rng):
    path, module = rng.choice([(path, x) for path, x in model.named_modules() if path and not list(x.children())])
    if rng.random() < 0.3:
        module.register_forward_hook(rng.choice([halve, only_look]))
    elif hasattr(module, "running_var"):
        norm = nn.BatchNorm2d(len(module.weight), eps=rng.choice([1e-5, 0.1])).eval()
        norm.load_state_dict(module.state_dict(), strict=False)
        put(model, path, rng.choice([norm, nn.GroupNorm(2, len(module.weight))]))
    else:
        put(model, path, rng.choice([nn.Identity(), nn.SiLU(), nn.ReLU(), nn.Sequential(module, nn.Tanh())]))
    return path


def other_value(value, rng):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return value + 1
    if isinstance(value, float):
        return value * rng.choice([0.5, 1.3]) or 0.6
    if isinstance(value, dict):
        return {key: other_value(x, rng) for key, x in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(other_value(x, rng) for x in value)
    return "reflect" if isinstance(value, str) else value


def change_attribute(model, rng):
    """Any plain attribute, whether or not the importer knows of it. Each class is as likely as the next."""
    holders = dict(model.named_modules())
    holders |= {f"{stage}.box_coder": holders[stage].box_coder for stage in ("rpn", "roi_heads")}
    choices = {}
    for path, holder in holders.items():
        for name, value in vars(holder).items():
            plain = isinstance(value, int | float | str | tuple | list | dict) and name not in vars(nn.Module())
            # Other sides would resize IMAGE inexactly, and the two sides would then differ by that rounding.
            if plain and name != "cell_anchors" and (path, name[3:]) != ("transform", "_size"):
                choices.setdefault((type(holder).__name__, name), []).append(path)
    (_, name), paths = rng.choice(sorted(choices.items()))
    path = rng.choice(paths)
    setattr(holders[path], name, other_value(getattr(holders[path], name), rng))
    return path


def change_tensor(model, rng):
    name, tensor = rng.choice(list(model.state_dict().items()))
    path, _, kind = name.rpartition(".")
    how = rng.choice(["scale", "scale", "remove", "add"])
    if how == "scale":
        tensor.mul_(rng.uniform(0.5, 1.5))
    elif how == "remove":
        put(model, name, None)
    else:
        model.get_submodule(path).register_buffer(f"{kind}_mask", torch.ones(1))
    return path


@pytest.mark.parametrize("change", [change_module, change_attribute, change_tensor])
def test_after_any_one_change_an_import_matches_or_is_refused_by_name(stock, given, change):
    outcomes = Counter()
    for seed in range(SEEDS[change.__name__]):
        model = deepcopy(stock)
        path = change(model, random.Random(seed))
        try:
            found = detect(given(model))
        except UserError as error:
            assert path in str(error), f"seed {seed}"
            outcomes["refused"] += 1
        else:
            assert_same(found_by(model, IMAGE), found)
            outcomes["matched"] += 1
    assert set(outcomes) == {"matched", "refused"}
