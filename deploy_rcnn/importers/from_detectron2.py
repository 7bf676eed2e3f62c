"""detectron2: FPN, C4 and DC5, with their config.yaml."""

import ast
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from deploy_rcnn.config import ModelConfig, Resize
from deploy_rcnn.errors import UserError
from deploy_rcnn.import_hints import ImportHints
from deploy_rcnn.importers.coco import COCO_CLASSES
from deploy_rcnn.importers.settings import ABOVE_ZERO, Settings
from deploy_rcnn.importers.weights import Foreign, NameTable, Weights, layer_settings
from deploy_rcnn.ops.anchors import cell_anchors
from deploy_rcnn.text_files import read_yaml

MARK = "proposal_generator.rpn_head."
MAX_BASES = 16
_BLOCK = {
    r"bn(\d)": r"conv\{}.norm",
    r"downsample\.0": "shortcut",
    r"downsample\.1": "shortcut.norm",
    r"conv(\d)": r"conv\{}",
}


def _names(tensors: dict[str, Tensor]) -> NameTable:
    resnet = "backbone.bottom_up" if any(".bottom_up." in name for name in tensors) else "backbone"
    several = any(name.startswith(MARK + "conv.conv0") for name in tensors)
    stages = {rf"backbone\.layer{stage}": f"{resnet}.res{stage + 1}" for stage in (1, 2, 3, 4)}
    table: dict[str, Any] = {}
    if any(name.startswith("roi_heads.res5.") for name in tensors):
        stages[r"box_head\.convolutions"] = "roi_heads.res5"
    for ours, theirs in stages.items():
        table |= {rf"{ours}\.(\d+)\.{part}": rf"{theirs}.\1.{name.format(2)}" for part, name in _BLOCK.items()}
        table[ours] = theirs
    return table | {
        r"backbone\.conv1": f"{resnet}.stem.conv1",
        r"backbone\.bn1": f"{resnet}.stem.conv1.norm",
        r"pyramid\.laterals\.(\d)": lambda level: f"backbone.fpn_lateral{level + 2}",
        r"pyramid\.outputs\.(\d)": lambda level: f"backbone.fpn_output{level + 2}",
        r"rpn\.trunk\.(\d+)": lambda n: MARK + (f"conv.conv{n // 2}" if several or n else "conv"),
        r"rpn\.objectness": MARK + "objectness_logits",
        r"rpn\.deltas": MARK + "anchor_deltas",
        r"box_head\.convolutions\.(\d+)": lambda n: f"roi_heads.box_head.conv{n // 2 + 1}",
        r"box_head\.trunk\.(\d+)": lambda n: f"roi_heads.box_head.fc{n // 2 + 1}",
        r"box_head\.logits": "roi_heads.box_predictor.cls_score",
        r"box_head\.deltas": "roi_heads.box_predictor.bbox_pred",
    }


def read_detectron2(path: Path, tensors: dict[str, Tensor], _content: Any, hints: ImportHints) -> Foreign:
    weights = Weights(path, tensors, _names(tensors))
    remarks = weights.leave_out_heads(r"roi_heads\.(mask|keypoint)_head", hints.boxes_only)
    config_path = Path(hints.config) if hints.config else path.with_name("config.yaml")
    if not hints.config and not config_path.is_file():
        raise UserError(f"{path} is from detectron2, and has no config.yaml beside it. Give its config with --config.")
    cfg = Settings(config_path, _read_config(config_path))
    layers = layer_settings(
        weights,
        stride_in_1x1=bool(cfg.get("MODEL.RESNETS.STRIDE_IN_1X1", True)),
        dilated=cfg.choice("MODEL.RESNETS.RES5_DILATION", 1, 2) == 2,
    )
    _check_supported(cfg, layers)
    bgr = cfg.choice("INPUT.FORMAT", "BGR", "RGB") == "BGR"
    levels = 5 if layers["pyramid"] else 1
    mean, std = (
        weights[name].flatten().tolist() if weights.has(name) else cfg.get(f"MODEL.{name.upper()}", default)
        for name, default in (("pixel_mean", [103.53, 116.28, 123.675]), ("pixel_std", [1, 1, 1]))
    )
    sizes = _per_level(cfg.get("MODEL.ANCHOR_GENERATOR.SIZES", [[32, 64, 128, 256, 512]]), levels)
    ratios = set(_per_level(cfg.get("MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS", [[0.5, 1, 2]]), levels))
    if len(sizes) != levels or len(ratios) > 1:
        raise UserError(f"{config_path} must give anchor sizes for {levels} levels, and the same ratios for each.")
    pooler = cfg.choice("MODEL.ROI_BOX_HEAD.POOLER_TYPE", "ROIAlignV2", "ROIAlign", "ROIPool")
    sides = cfg.get("INPUT.MIN_SIZE_TEST", 800), cfg.get("INPUT.MAX_SIZE_TEST", 1333)
    config = ModelConfig(
        **layers,
        resize=Resize(
            min(sides[0] or 800, sides[1]),
            sides[1],
            pad_multiple=32 if layers["pyramid"] else 1,
            keep_size=not sides[0],
        ),
        pixel_mean=tuple(mean[::-1] if bgr else mean),
        pixel_std=tuple(std[::-1] if bgr else std),
        strides=(4, 8, 16, 32) if layers["pyramid"] else (16,),
        anchor_sizes=sizes,
        anchor_ratios=ratios.pop(),
        proposals_per_level=cfg.get("MODEL.RPN.PRE_NMS_TOPK_TEST", 6000),
        proposals=cfg.get("MODEL.RPN.POST_NMS_TOPK_TEST", 1000),
        proposal_nms_iou=cfg.get("MODEL.RPN.NMS_THRESH", 0.7),
        min_proposal_size=cfg.choice("MODEL.PROPOSAL_GENERATOR.MIN_SIZE", 0) + ABOVE_ZERO,
        pooling="max" if pooler == "ROIPool" else "align",
        crop_size=cfg.get("MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION", 14),
        sampling_ratio=cfg.get("MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO", 0),
        aligned=pooler == "ROIAlignV2",
        delta_weights=tuple(cfg.get("MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS", (10, 10, 5, 5))),
        score_threshold=cfg.get("MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.05),
        nms_iou=cfg.get("MODEL.ROI_HEADS.NMS_THRESH_TEST", 0.5),
        min_detection_size=ABOVE_ZERO,
        size_filter_last=True,
        max_detections=cfg.get("TEST.DETECTIONS_PER_IMAGE", 100),
    )
    _check_stored_anchors(weights, config, config_path)
    on_coco = "coco_201" in str(cfg.find("DATASETS.TRAIN")) and len(weights["box_head.logits.bias"]) == 81
    remarks += [f"the settings are those of {config_path}", *cfg.remarks()]
    return Foreign("detectron2", weights, config, COCO_CLASSES if on_coco else None, remarks, bgr, anchors_by_size=True)


def _check_supported(cfg: Settings, layers: dict[str, Any]) -> None:
    """Most of these also show that the config belongs to the weights."""
    pyramid = layers["pyramid"]
    dilated = "resnet" in layers and layers["resnet"].dilated
    levels = ["p2", "p3", "p4", "p5", "p6"] if pyramid else ["res5" if dilated else "res4"]
    expected = {
        "MODEL.BACKBONE.NAME": (
            "build_resnet_fpn_backbone" if pyramid else "build_resnet_backbone",
            "build_resnet_backbone",
        ),
        "MODEL.ROI_HEADS.NAME": ("Res5ROIHeads" if layers["residual_head"] else "StandardROIHeads", "Res5ROIHeads"),
        "MODEL.RPN.IN_FEATURES": (levels, ["res4"]),
        "MODEL.ROI_HEADS.IN_FEATURES": (levels[:4], ["res4"]),
    }
    for path, (fitting, default) in expected.items():
        if (value := cfg.find(path) or default) != fitting:
            raise UserError(
                f"{cfg.source} has {path} {value!r}, and these weights are supported only with {fitting!r}."
            )
    cfg.choice("MODEL.META_ARCHITECTURE", "GeneralizedRCNN")
    cfg.choice("MODEL.PROPOSAL_GENERATOR.NAME", "RPN")
    cfg.choice("MODEL.ANCHOR_GENERATOR.NAME", "DefaultAnchorGenerator")
    cfg.choice("MODEL.ANCHOR_GENERATOR.OFFSET", 0)
    cfg.choice("MODEL.RPN.BBOX_REG_WEIGHTS", [1, 1, 1, 1])
    cfg.choice("MODEL.RESNETS.NORM", "FrozenBN", "BN", "SyncBN", "nnSyncBN", "naiveSyncBN")
    if pyramid:
        cfg.choice("MODEL.RESNETS.RES5_DILATION", 1)
    cfg.choice("MODEL.FPN.FUSE_TYPE", "sum")
    cfg.choice("MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE", False)


def _check_stored_anchors(weights: Weights, config: ModelConfig, config_path: Path) -> None:
    """Older files, such as the model zoo's, hold their anchors."""
    for level, sizes in enumerate(config.anchor_sizes):
        if weights.has(name := f"proposal_generator.anchor_generator.cell_anchors.{level}"):
            ours = torch.cat([cell_anchors([size], config.anchor_ratios) for size in sizes])
            if weights[name].shape != ours.shape or not torch.allclose(weights[name].float(), ours, atol=1e-3):
                raise UserError(f"The anchors in {weights.source} are not those of {config_path}. Is it their config?")


def _per_level(value: list, levels: int) -> tuple[tuple[float, ...], ...]:
    rows = tuple(map(tuple, value if isinstance(value[0], list | tuple) else [value]))
    return rows * levels if len(rows) == 1 else rows


class _Loader(yaml.SafeLoader):
    """Plain YAML, and the tag that a tuple is sometimes saved with."""


_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.construct_sequence)  # type: ignore[type-var]


def _read_config(path: Path, depth: int = 0) -> dict[str, Any]:
    tree = read_yaml(path, _Loader)
    if not isinstance(tree, dict) or not {"MODEL", "_BASE_"} & set(tree) or depth > MAX_BASES:
        raise UserError(f"{path} is not a detectron2 config.yaml. Python configs are code, and are not read.")
    return _merged(_read_config(path.parent / tree["_BASE_"], depth + 1) if "_BASE_" in tree else {}, tree)


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    for key, value in changes.items():
        if isinstance(value, dict):
            value = _merged(base.get(key, {}), value)
        elif isinstance(value, str):
            with suppress(ValueError, SyntaxError):  # detectron2 writes a tuple as the text "(1, 2)"
                value = ast.literal_eval(value)
        base[key] = list(value) if isinstance(value, tuple) else value
    return base
