"""What MMDetection does to an image before its network: the test pipeline, and version 3's data preprocessor."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from deploy_rcnn.config import Resize
from deploy_rcnn.errors import UserError
from deploy_rcnn.import_hints import ImportHints
from deploy_rcnn.importers.settings import Settings, without_scope

PIXELS: dict[str, Any] = {  # mean, deviation, and whether they are in RGB order
    "pytorch": ([123.675, 116.28, 103.53], [58.395, 57.12, 57.375], True),
    "caffe": ([103.53, 116.28, 123.675], [1, 1, 1], False),
}
KNOWN_STEPS = {
    *("LoadImageFromFile", "LoadImageFromNDArray", "LoadImageFromWebcam", "Resize", "Normalize", "Pad"),
    # These leave the pixels alone. At test time, MultiScaleFlipAug decides for RandomFlip.
    *("MultiScaleFlipAug", "RandomFlip", "LoadAnnotations", "ImageToTensor", "ToTensor", "ToDataContainer"),
    *("DefaultFormatBundle", "Collect", "PackDetInputs"),
}


def _steps(pipeline: Any) -> Iterator[dict[str, Any]]:
    for step in pipeline or ():
        yield step
        yield from _steps(step.get("transforms"))


def _test_pipeline(cfg: Settings) -> dict[str, Settings]:
    """The steps by name, in order."""
    paths = ("test_dataloader.dataset.pipeline", "data.test.pipeline", "test_pipeline")
    steps: dict[str, Settings] = {}
    for step in _steps(next(filter(None, map(cfg.find, paths)), None)):
        name = without_scope(str(step["type"]))
        if name not in KNOWN_STEPS or name in steps:
            which = f"a second {name}" if name in steps else name
            raise UserError(f"The test pipeline in {cfg.source} has {which}, which is not supported.")
        steps[name] = Settings(cfg.source, step)
        if name.startswith("LoadImage"):
            steps[name].choice("color_type", "color")
            steps[name].choice("channel_order", "bgr")
    return steps


def read_pixels(cfg: Settings, style: str) -> tuple[Any, Any, bool]:
    """The mean, the deviation, and whether they are in RGB order."""
    steps = _test_pipeline(cfg)
    if cfg.find("model.data_preprocessor"):
        if early := sorted({"Normalize", "Pad"} & set(steps)):
            raise UserError(f"The config in {cfg.source} has {early[0]} before its data_preprocessor: not supported.")
        cfg.choice("model.data_preprocessor.pad_value", 0)
        cfg.choice("model.data_preprocessor.pad_mode", "constant")
        _require_padding(cfg, cfg.find("model.data_preprocessor.pad_size_divisor"))
        mean, std = (cfg.find(f"model.data_preprocessor.{key}") for key in ("mean", "std"))
        swapped = any(cfg.find(f"model.data_preprocessor.{key}") for key in ("bgr_to_rgb", "rgb_to_bgr"))
        return mean or [0, 0, 0], std or [1, 1, 1], swapped
    if normalise := steps.get("Normalize"):
        padded_after = "Pad" in list(steps)[list(steps).index("Normalize") :]
        _require_padding(cfg, padded_after and steps["Pad"].find("size_divisor"))
        steps["Pad"].choice("pad_to_square", False)
        steps["Pad"].choice("pad_val.img" if isinstance(steps["Pad"].find("pad_val"), dict) else "pad_val", 0)
        return normalise.find("mean"), normalise.find("std"), normalise.choice("to_rgb", True, False)
    cfg.defaulted["pixel statistics"] = PIXELS[style][:2]
    return PIXELS[style]


def _require_padding(cfg: Settings, divisor: Any) -> None:
    if divisor != 32:
        raise UserError(
            f"The config in {cfg.source} does not pad normalised images to a multiple of 32 (pad_size_divisor, or "
            "Pad's size_divisor). Other padding is not supported."
        )


def read_resize(cfg: Settings, hints: ImportHints) -> Resize:
    steps = _test_pipeline(cfg)
    step, outer = (steps.get(name, Settings(cfg.source, {})) for name in ("Resize", "MultiScaleFlipAug"))
    rule = Resize(method="pillow" if step.find("backend") == "pillow" else "opencv")
    if hints.min_size == 0 or (hints.min_size and hints.max_size):
        return rule
    if not steps:
        cfg.defaulted["image scale"] = (rule.long_side, rule.short_side)
        return rule
    outer.choice("flip", False)
    if "Resize" not in steps:
        return replace(rule, keep_size=True)

    sizing = outer if outer.tree else step
    scale = sizing.find("scale") or sizing.find("img_scale") or sizing.find("scales")
    factor = sizing.find("scale_factor")
    instead = "--min-size and --max-size resize them in proportion instead."
    if not scale:
        if set(factor if isinstance(factor, list) else [factor]) != {1}:
            raise UserError(f"The config in {cfg.source} has a scale_factor of {factor} for images, not 1. {instead}")
        return replace(rule, keep_size=True)
    if not step.find("keep_ratio"):
        raise UserError(
            f"The config in {cfg.source} stretches images (keep_ratio is off), which is not supported. {instead}"
        )
    step.choice("interpolation", "bilinear")
    scale = [scale] if isinstance(scale, int) else scale
    if isinstance(scale[0], list):
        if len(scale) > 1:
            raise UserError(f"The config in {cfg.source} tests at several scales. Give --min-size and --max-size.")
        scale = scale[0]
    return replace(rule, short_side=min(scale), long_side=max(scale))
