"""torchvision: a state dict, which holds no settings; or a whole model, live or pickled, which holds them all."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from deploy_rcnn.config import TORCHVISION_MOBILENET, ModelConfig, Resize
from deploy_rcnn.errors import UserError
from deploy_rcnn.files import sha256
from deploy_rcnn.import_hints import PUBLISHED, ImportHints
from deploy_rcnn.importers.coco import COCO_SLOTS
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
OLD_NAMES = {
    r"^(backbone\.fpn\.\w+_blocks\.\d)\.(weight|bias)$": r"\1.0.\2",
    r"^(rpn\.head\.conv)\.(weight|bias)$": r"\1.0.0.\2",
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
    layers = layer_settings(weights) | {"torchvision_anchors": True, "aligned": False}
    levels = range(weights.count("pyramid.laterals.{}"))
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
    crop_size = math.isqrt(weights["box_head.trunk.0.weight"].shape[1] // layers["pyramid_width"])
    return layers | {"crop_size": crop_size}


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
    eps = 0.0 if published == "fasterrcnn_resnet50_fpn" else OUR_EPS
    sides = hints.min_size or config.resize.short_side, hints.max_size or config.resize.long_side
    remarks.append(
        "a state dict holds no settings, so these are torchvision's defaults or your options: "
        f"sides of {sides[0]} and at most {sides[1]}, ImageNet's pixel statistics, anchor sizes "
        f"{'/'.join(','.join(f'{size:g}' for size in row) for row in config.anchor_sizes)} and ratios "
        f"{','.join(f'{ratio:g}' for ratio in config.anchor_ratios)}, {config.proposals} proposals, scores above "
        f"{config.score_threshold}, NMS at {config.nms_iou}, {config.max_detections} detections, batch norm eps {eps:g}"
    )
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


def _modules(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """`named_modules`, for a pickled model too, which has attributes and no methods."""
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from _modules(child, f"{prefix}{name}.")


def detectors_in(module: Any) -> list[Any]:
    return [inner for _, inner in _modules(module) if {"transform", "rpn", "roi_heads"} <= set(inner._modules)]


def read_whole_model(source: Any, wrapped: Any, hints: ImportHints) -> Foreign:
    """`wrapped` is a torchvision detector, or any module with one inside."""
    found = detectors_in(wrapped)
    if len(found) != 1:
        raise UserError(f"{source} holds {len(found)} torchvision Faster R-CNNs, not one.")
    (model,) = found
    modules = dict(_modules(model))
    held = ((prefix, {**module._parameters, **module._buffers}) for prefix, module in modules.items())
    tensors = {prefix + name: x.detach().cpu() for prefix, own in held for name, x in own.items() if x is not None}
    weights = _weights(source, tensors)
    remarks = weights.leave_out_heads(r"roi_heads\.(mask|keypoint)_", hints.boxes_only)
    layers = _architecture(weights)
    transform, rpn, heads = model.transform, model.rpn, model.roi_heads
    anchors = rpn.anchor_generator
    pool = heads.box_roi_pool
    levels = len(layers["strides"])
    unsupported = {
        "a transform with fixed_size": getattr(transform, "fixed_size", None),
        "a size_divisible other than 32": getattr(transform, "size_divisible", 32) != 32,
        "dilated convolutions": any(getattr(module, "dilation", 1) not in (1, (1, 1)) for module in modules.values()),
        "other anchor ratios on each level": len(set(map(tuple, anchors.aspect_ratios))) > 1,
        "anchors that do not fit its pyramid": len(anchors.sizes) != levels + 1,
        "crops from only some levels": not set(map(str, range(levels))) <= set(pool.featmap_names),
        "crops from the pooled level": "pool" in pool.featmap_names,
        "weights on its RPN's deltas": tuple(rpn.box_coder.weights) != (1, 1, 1, 1),
    }
    if problems := [problem for problem, present in unsupported.items() if present]:
        raise UserError(f"{source} has {problems[0]}, which is not supported.")
    mean, std = (
        tuple(round(255 * float(x), 6) for x in values) for values in (transform.image_mean, transform.image_std)
    )
    config = ModelConfig(
        **layers,
        resize=Resize(min(transform.min_size[-1], transform.max_size), transform.max_size, method="torchvision"),
        pixel_mean=mean,  # type: ignore[arg-type]
        pixel_std=std,  # type: ignore[arg-type]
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
    return Foreign(
        "torchvision", weights, config, None, remarks, background_first=True, eps=lambda name: modules[f"{name}."].eps
    )
