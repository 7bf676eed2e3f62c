"""torchvision: a state dict, which holds no settings; or a whole model, live or pickled, which holds them all."""

import math
import re
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from torch import Tensor

from deploy_rcnn.config import TORCHVISION_MOBILENET, ModelConfig, Resize, check_range
from deploy_rcnn.errors import UserError
from deploy_rcnn.files import sha256
from deploy_rcnn.import_hints import PUBLISHED, ImportHints
from deploy_rcnn.importers.coco import COCO_SLOTS
from deploy_rcnn.importers.module_tree import attributes, class_name, walk
from deploy_rcnn.importers.weights import OUR_EPS, Foreign, Weights, layer_settings

MARK = "rpn.head."
NAMES = {
    r"backbone": "backbone.body",
    r"pyramid\.laterals\.(\d)\.norm": r"backbone.fpn.inner_blocks.\1.1",
    r"pyramid\.laterals\.(\d)": r"backbone.fpn.inner_blocks.\1.0",
    r"pyramid\.outputs\.(\d)\.norm": r"backbone.fpn.layer_blocks.\1.1",
    r"pyramid\.outputs\.(\d)": r"backbone.fpn.layer_blocks.\1.0",
    r"rpn\.trunk\.(\d+)": lambda n: f"rpn.head.conv.{n // 2}.0",
    r"rpn\.objectness": "rpn.head.cls_logits",
    r"rpn\.deltas": "rpn.head.bbox_pred",
    r"box_head\.convolutions\.(\d+)\.norm": lambda n: f"roi_heads.box_head.{n // 2}.1",
    r"box_head\.convolutions\.(\d+)": lambda n: f"roi_heads.box_head.{n // 2}.0",
    r"box_head\.logits": "roi_heads.box_predictor.cls_score",
    r"box_head\.deltas": "roi_heads.box_predictor.bbox_pred",
}
PYRAMID_BLOCK = r"backbone\.fpn\.(inner|layer)_blocks\."
OLD_NAMES = {
    r"^(backbone\.fpn\.\w+_blocks\.\d)\.(weight|bias)$": r"\1.0.\2",
    r"^(rpn\.head\.conv)\.(weight|bias)$": r"\1.0.0.\2",
}
SETTINGS = {  # the hints that are fields of our config as they are
    "rpn_pre_nms_top_n": "proposals_per_level",
    "rpn_post_nms_top_n": "proposals",
    "rpn_nms_thresh": "proposal_nms_iou",
    "rpn_score_thresh": "proposal_score_threshold",
    "box_score_thresh": "score_threshold",
    "box_nms_thresh": "nms_iou",
    "box_detections_per_img": "max_detections",
    "bbox_reg_weights": "delta_weights",
    "sampling_ratio": "sampling_ratio",
    "canonical_scale": "canonical_size",
}
HINTS = {"variant", "anchor_sizes", "anchor_ratios", "image_mean", "image_std", "output_stride", "norm_eps", *SETTINGS}
HOLDERS = {  # the modules that a whole model's settings are read from, and what shows each to be of the right kind
    "transform": ("min_size", "max_size", "image_mean", "image_std"),
    "rpn": ("_pre_nms_top_n", "_post_nms_top_n", "nms_thresh", "min_size"),
    "rpn.anchor_generator": ("sizes", "aspect_ratios"),
    "roi_heads": ("box_coder", "score_thresh", "nms_thresh", "detections_per_img"),
    "roi_heads.box_roi_pool": ("featmap_names", "sampling_ratio"),
}


def published_weights(name: str) -> Any:
    from torchvision.models import get_model_weights

    return get_model_weights(name)["COCO_V1"]


def _published_as(path: Path) -> str | None:
    """torchvision puts the start of each file's hash in its name, so a published file is known however it is named."""
    digest = sha256(path.read_bytes())
    return next((name for name in PUBLISHED if published_weights(name).url.endswith(f"-{digest[:8]}.pth")), None)


def _weights(source: Any, tensors: dict[str, Tensor]) -> Weights:
    for old, new in OLD_NAMES.items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    weights = Weights(source, tensors, NAMES)  # type: ignore[arg-type]
    convolutions = weights.count("box_head.convolutions.{}", 2)  # version 2's head, where a Flatten follows them

    def linear(n: int) -> str:
        return f"roi_heads.box_head.{convolutions + 1 + n}" if convolutions else f"roi_heads.box_head.fc{6 + n // 2}"

    weights.table = {**weights.table, r"box_head\.trunk\.(\d+)": linear}
    return weights


def _architecture(weights: Weights) -> dict[str, Any]:
    layers: dict[str, Any] = layer_settings(weights) | {"torchvision_anchors": True, "aligned": False}
    levels = range(len({name.split(".")[3] for name in weights.tensors if re.match(PYRAMID_BLOCK, name)}))
    channels = [weights[f"pyramid.laterals.{level}.weight"].shape[1] for level in levels]
    if channels == [160, 960]:
        layers |= {"backbone": TORCHVISION_MOBILENET, "strides": (32, 32)}
    elif channels and "resnet" in layers:
        layers["strides"] = tuple(width // (64 if layers["backbone"] == "resnet50" else 16) for width in channels)
    else:
        raise UserError(
            f"{weights.source} has a backbone that is not supported: only ResNet, ResNeXt and "
            "MobileNetV3-Large with FPN are."
        )
    if "resnet" in layers and any(coarse != 2 * fine for fine, coarse in pairwise(layers["strides"])):
        raise UserError(f"{weights.source} has a pyramid that skips a stage of its ResNet, which is not supported.")
    crop_size = math.isqrt(weights["box_head.trunk.0.weight"].shape[1] // layers["pyramid_width"])
    return layers | {"crop_size": crop_size}


def _dilated(source: Any, config: ModelConfig, output_stride: int) -> ModelConfig:
    if output_stride not in (8, 16, 32):
        raise UserError(
            f"--output-stride is 16 if a ResNet's last stage is dilated, 8 if two are; not {output_stride}."
        )
    if output_stride == 32:
        return config
    if not config.resnet or config.backbone != "resnet50" or config.strides[-1] != 32:
        raise UserError(f"Dilation is supported in a bottleneck ResNet with all four stages, and {source} has none.")
    strides = tuple(min(stride, output_stride) for stride in config.strides)
    return replace(config, strides=strides, resnet=replace(config.resnet, output_stride=output_stride))  # type: ignore[arg-type]


def _in_grey_levels(values: Any) -> Any:
    """One value stands for all three channels."""
    levels = tuple(round(255 * float(x), 6) for x in values)
    return levels * 3 if len(levels) == 1 else levels


def _joined(values: Any, scale: float = 1) -> str:
    return ",".join(f"{value / scale:g}" for value in values)


def read_torchvision(path: Path, tensors: dict[str, Tensor], _content: Any, hints: ImportHints) -> Foreign:
    weights = _weights(path, tensors)
    published = _published_as(path)
    remarks = weights.leave_out_heads(r"roi_heads\.(mask|keypoint)_", hints.boxes_only)
    config = ModelConfig(**_architecture(weights), resize=Resize(method="torchvision"))
    if config.backbone == TORCHVISION_MOBILENET:
        variant = hints.variant or (published and ("320" if "320" in published else "800"))
        if variant not in ("320", "800"):
            raise UserError(
                f"{path} is one of torchvision's two MobileNet detectors, whose tensors look alike. Give --variant 800 "
                "for fasterrcnn_mobilenet_v3_large_fpn, or --variant 320 for fasterrcnn_mobilenet_v3_large_320_fpn."
            )
        config = replace(config, anchor_sizes=((32, 64, 128, 256, 512),) * 3, proposal_score_threshold=0.05)
        if variant == "320":
            config = replace(
                config, resize=Resize(320, 640, method="torchvision"), proposals_per_level=150, proposals=150
            )
    elif hints.variant:
        raise UserError(f"{path} is not one of torchvision's MobileNet detectors, so --variant has no use.")
    config = _with_anchors(config, weights, hints)
    given = {field: getattr(hints, hint) for hint, field in SETTINGS.items() if hint in hints.given()}
    for field, values in (("pixel_mean", hints.image_mean), ("pixel_std", hints.image_std)):
        if values is not None:
            given[field] = _in_grey_levels(values)
    config = _dilated(path, replace(config, **given), 32 if hints.output_stride is None else hints.output_stride)
    eps = 0.0 if published == "fasterrcnn_resnet50_fpn" else OUR_EPS
    eps = eps if hints.norm_eps is None else hints.norm_eps
    check_range("norm_eps", eps, 0, 1)
    remarks.append(_assumptions(config, eps, hints))
    classes = COCO_SLOTS if published else None
    return Foreign("torchvision", weights, config, classes, remarks, background_first=True, eps=lambda _: eps)


def _with_anchors(config: ModelConfig, weights: Weights, hints: ImportHints) -> ModelConfig:
    levels = len(config.strides) + 1
    per_cell = len(weights["rpn.objectness.bias"])
    sizes = hints.anchor_sizes or config.anchor_sizes
    ratios = hints.anchor_ratios or config.anchor_ratios
    if len(sizes) == 1:
        one_a_level = len(sizes[0]) == levels and len(ratios) == per_cell
        sizes = tuple((size,) for size in sizes[0]) if one_a_level else sizes * levels
    if len(sizes) != levels or any(len(row) * len(ratios) != per_cell for row in sizes):
        raise UserError(
            f"{weights.source} has {per_cell} anchors a cell on {levels} levels, and does not say which. Give "
            "them with --anchor-sizes (as in 16,32/64,128, with a slash between levels) and --anchor-ratios."
        )
    return replace(config, anchor_sizes=sizes, anchor_ratios=ratios)


def _assumptions(config: ModelConfig, eps: float, hints: ImportHints) -> str:
    resize = hints.resized(config.resize)
    dilation = config.resnet.output_stride if config.resnet else 32
    settings = (
        "no resizing" if resize.keep_size else f"sides of {resize.short_side} and at most {resize.long_side}",
        f"image mean {_joined(config.pixel_mean, 255)} and std {_joined(config.pixel_std, 255)}",
        "no dilation" if dilation == 32 else f"dilation from stride {dilation}",
        f"batch norm eps {eps:g}",
        f"anchor sizes {'/'.join(map(_joined, config.anchor_sizes))} and ratios {_joined(config.anchor_ratios)}",
        f"{config.proposals_per_level} proposals a level and {config.proposals} after NMS at {config.proposal_nms_iou}",
        f"proposal scores from {config.proposal_score_threshold:g}",
        f"ROIAlign on every level with sampling ratio {config.sampling_ratio} and scale {config.canonical_size:g}",
        f"box weights {_joined(config.delta_weights)}",
        f"scores above {config.score_threshold}, NMS at {config.nms_iou}, {config.max_detections} detections",
    )
    return (
        "a state dict shows neither code nor settings, so torchvision's own modules are assumed, with its defaults or "
        f"your options: {', '.join(settings)}"
    )


def _output_stride(modules: dict[str, Any]) -> int:
    def strides(stage: int) -> bool:
        layers = (modules.get(f"backbone.body.layer{stage}.0.{name}.") for name in ("conv2", "downsample.0"))
        return any(attributes(layer).get("stride") != (1, 1) for layer in layers)

    return 32 if strides(4) or "backbone.body.layer4.0.conv3." not in modules else 16 if strides(3) else 8


def read_whole_model(source: Any, model: Any, hints: ImportHints) -> Foreign:
    """The tensors and the settings. Whether its modules are the stock ones is for `module_diff` to say."""
    modules = {"".join(f"{name}." for name in path): module for path, module in walk(model)}
    held = ((prefix, {**module._parameters, **module._buffers}) for prefix, module in modules.items())
    tensors = {prefix + name: x.detach().cpu() for prefix, own in held for name, x in own.items() if x is not None}
    for path, settings in HOLDERS.items():
        holder = modules.get(f"{path}.")
        if missing := [name for name in settings if name not in attributes(holder)]:
            raise UserError(f"{source} cannot be reproduced: {path} is {class_name(holder)}, with no {missing[0]}.")
    weights = _weights(source, tensors)
    remarks = weights.leave_out_heads(r"roi_heads\.(mask|keypoint)_", hints.boxes_only)
    layers = _architecture(weights)
    transform, rpn, heads = model.transform, model.rpn, model.roi_heads
    anchors = rpn.anchor_generator
    pool = heads.box_roi_pool
    levels = len(layers["strides"])
    crop_levels = set(pool.featmap_names) & {*map(str, range(levels)), "pool"}
    unsupported = {
        "other rpn.anchor_generator.aspect_ratios on each level": len(set(map(tuple, anchors.aspect_ratios))) > 1,
        "rpn.anchor_generator.sizes that do not fit its pyramid": len(anchors.sizes) != levels + 1,
        f"roi_heads.box_roi_pool.featmap_names {pool.featmap_names}, and not one for each stage under its pyramid": (
            crop_levels != set(map(str, range(levels)))
        ),
    }
    if problems := [problem for problem, present in unsupported.items() if present]:
        raise UserError(f"{source} has {problems[0]}, which is not supported.")
    config = ModelConfig(
        **layers,
        resize=Resize(min(transform.min_size[-1], transform.max_size), transform.max_size, method="torchvision"),
        pixel_mean=_in_grey_levels(transform.image_mean),
        pixel_std=_in_grey_levels(transform.image_std),
        anchor_sizes=tuple(map(tuple, anchors.sizes)),
        anchor_ratios=tuple(anchors.aspect_ratios[0]),
        proposal_score_threshold=getattr(rpn, "score_thresh", 0),
        proposals_per_level=rpn._pre_nms_top_n["testing"],
        proposals=rpn._post_nms_top_n["testing"],
        proposal_nms_iou=rpn.nms_thresh,
        min_proposal_size=rpn.min_size,
        sampling_ratio=pool.sampling_ratio,
        canonical_size=getattr(pool, "canonical_scale", 224) * 2 ** (4 - getattr(pool, "canonical_level", 4)),
        delta_weights=tuple(heads.box_coder.weights),
        score_threshold=heads.score_thresh,
        nms_iou=heads.nms_thresh,
        max_detections=heads.detections_per_img,
    )
    config = _dilated(source, config, _output_stride(modules))
    return Foreign(
        "torchvision", weights, config, None, remarks, background_first=True, eps=lambda name: modules[f"{name}."].eps
    )
