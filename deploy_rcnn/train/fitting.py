"""Settings that suit the data and the machine. Each rule gives way to what the user has set."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from deploy_rcnn.config import MAX_ROWS, ModelConfig, Resize, ValueRange
from deploy_rcnn.data import Sample
from deploy_rcnn.decoding import decode, is_deep
from deploy_rcnn.errors import UserError
from deploy_rcnn.folders import spread
from deploy_rcnn.prefetch import prefetch
from deploy_rcnn.presets import Preset, Recipe
from deploy_rcnn.train.settings import Settings
from deploy_rcnn.value_range import extent, fit_range, suits

DEFAULT_STEPS = 3000
MIN_EPOCHS = 12
MAX_EPOCHS = 100
FITTED_IMAGES = 5000
DECODED_IMAGES = 200  # of those with more than 8 bits, for their value range
HURRIED_MINUTES = 4  # on a CPU, a shorter run gains more from steps than from pixels or augmentation
CELLS_AN_OBJECT, HURRIED_CELLS = 3.0, 2.5  # that a small object should span on the finest level
CELLS_SEEN = 12  # an object of up to this many cells needs no coarser level
BYTES_A_PIXEL = 2500  # of GPU memory, generously, while ResNet-50 FPN trains in half precision


@dataclass(frozen=True)
class Machine:
    device: str = "cpu"
    precision: str = "fp32"  # the fastest that it trains in
    memory: int = 0  # bytes, of a GPU
    processes: int = 1


def fit(given: Settings, preset: Preset, training: Sequence[Sample], machine: Machine) -> Settings:
    """Every setting. A model that is already trained keeps its sizes and anchors."""
    config = preset.config
    some = spread(training, FITTED_IMAGES)
    on_cpu = machine.device == "cpu"
    hurried = on_cpu and (given.minutes or math.inf) * machine.processes < HURRIED_MINUTES
    fitted: dict[str, Any] = {"seed": 0, "precision": machine.precision, "pooling": config.pooling}
    fitted |= {"short_side": config.resize.short_side, "long_side": config.resize.long_side}
    fitted |= {name: getattr(config, name) for name in ("strides", "anchor_sizes", "anchor_ratios")}
    if not given.init:
        fitted |= _input_size(config, some, hurried)
    fitted |= _long_side(given, fitted)
    fitted["value_range"] = given.value_range or _value_range(some, config.resize.value_range)
    resize = resize_of(given.over(Settings(**fitted)), config)
    if not given.init:
        sides = _box_sides(some, resize)
        strides = given.strides or _strides(config, sides, may_cut=on_cpu and preset.recipe.pretrained)
        fitted |= {"strides": strides, **_anchors(config, strides, sides)}
    fitted |= _room(config, training)
    pixels = math.prod(resize.usual_input_size(sample.size for sample in some))
    fitted |= _pace(given, preset.recipe, len(training), pixels, machine)
    fitted |= {"zoom": 1.1 if hurried else 1.25, "colour": 0.0 if hurried else 0.1, "mirror": True, "flip": False}
    return given.over(Settings(**fitted))


def resize_of(settings: Settings, config: ModelConfig) -> Resize:
    assert settings.short_side and settings.long_side
    sides = {"short_side": settings.short_side, "long_side": settings.long_side}
    own = config.resize
    keep_size = own.keep_size and (own.short_side, own.long_side) == (settings.short_side, settings.long_side)
    fixed, value_range = settings.size or own.fixed, settings.value_range or own.value_range
    return replace(own, **sides, fixed=fixed, method="pillow", keep_size=keep_size, value_range=value_range)


def config_of(settings: Settings, config: ModelConfig) -> ModelConfig:
    """`config` under fitted settings."""
    own = {name: getattr(settings, name) for name in ("pooling", "strides", "anchor_sizes", "anchor_ratios")}
    strides, sizes = own["strides"], own["anchor_sizes"]
    anchors_per_cell = len(sizes[0]) * len(own["anchor_ratios"])
    if settings.init and (strides != config.strides or anchors_per_cell != config.anchors_per_cell):
        raise UserError("--init brings its own strides and its own number of anchors a cell.")
    doubling = strides == config.strides or (config.pyramid and all(b == 2 * a for a, b in pairwise(strides)))
    if not doubling or len(sizes) < len(strides) or len({len(row) for row in sizes}) > 1 or not sizes[0]:
        raise UserError("Each stride must be twice the one before, with a row of anchor_sizes, all of one length.")
    if not config.pyramid and len(sizes) > 1:
        raise UserError("This model has one level, so anchor_sizes has one row.")
    assert settings.proposals and settings.max_detections
    crowded = settings.max_detections > config.max_detections
    per_level = min(MAX_ROWS, max(config.proposals_per_level, 4 * settings.max_detections if crowded else 0))
    config = replace(config, **own, resize=resize_of(settings, config), proposals_per_level=per_level)
    return config.adjusted(max_detections=settings.max_detections, proposals=settings.proposals)


def _value_range(samples: Sequence[Sample], inherited: ValueRange | None) -> ValueRange | None:
    """One that holds the deep pictures' values. A trained model keeps its own, unless they come from another camera."""

    def extent_of(path: Path) -> ValueRange | None:
        with suppress(UserError):  # the loader names a damaged file
            return extent(np.asarray(decode(path)))
        return None

    deep = [sample.image for sample in samples if is_deep(sample.image)]
    if not (extents := list(filter(None, prefetch(extent_of, spread(deep, DECODED_IMAGES))))):
        return inherited
    fitted = fit_range(extents)
    return inherited if inherited and suits(inherited, fitted, min_shown=0.9) else fitted


def _box_sides(samples: Sequence[Sample], resize: Resize) -> np.ndarray:
    """[N, 2]: width and height in the network's pixels."""
    scales = (resize.resized(sample.size)[0] / sample.size[0] for sample in samples)
    return np.vstack(
        [(x.boxes[:, 2:] - x.boxes[:, :2])[~x.crowd] * scale for x, scale in zip(samples, scales, strict=True)]
    )


def _input_size(config: ModelConfig, samples: Sequence[Sample], hurried: bool) -> dict[str, int]:
    """Large enough for the small objects, and for the class with the smallest. Never far from the preset's."""
    usual = config.resize
    labels = np.concatenate([sample.labels[~sample.crowd] for sample in samples])
    if not len(labels):
        return {}
    sizes = np.sqrt(_box_sides(samples, usual).prod(1))
    by_class = [np.median(sizes[labels == label]) for label in np.flatnonzero(np.bincount(labels) >= 10)]
    small = min([np.percentile(sizes, 10), *by_class])
    wanted = usual.short_side * (HURRIED_CELLS if hurried else CELLS_AN_OBJECT) * config.strides[0] / small
    native = float(np.median([min(sample.size) for sample in samples]))
    least = min(usual.short_side * (0.75 if hurried else 1), 2 * native)  # enlarging adds no detail
    most = min(2 * usual.short_side, 1344, max(native, least))
    short = max(64, 32 * round(np.clip(wanted, least, max(least, most)) / 32))
    if abs(short - usual.short_side) < 32:
        return {}
    return {"short_side": short, "long_side": round(short * usual.long_side / usual.short_side)}


def _long_side(given: Settings, fitted: dict[str, Any]) -> dict[str, int]:
    if given.short_side:
        return {"long_side": round(given.short_side * fitted["long_side"] / fitted["short_side"])}
    return {"short_side": min(fitted["short_side"], given.long_side or fitted["short_side"])}


def _strides(config: ModelConfig, sides: np.ndarray, may_cut: bool) -> tuple[int, ...]:
    """A finer level for objects that are still too small; and on a CPU, no level that only larger objects need."""
    strides = list(config.strides)
    sizes = np.sqrt(sides.prod(1))
    if not config.pyramid or not len(sides):
        return config.strides
    if strides[0] > 4 and np.percentile(sizes, 25) < 1.5 * strides[0]:
        strides.insert(0, strides[0] // 2)
    fits = strides[-1] > 16 and np.percentile(sides.max(1), 98) <= CELLS_SEEN * strides[-2]
    return tuple(strides[:-1] if (may_cut and fits) or len(strides) > 4 else strides)


def _anchors(config: ModelConfig, strides: Sequence[int], sides: np.ndarray) -> dict[str, tuple]:
    """Even steps through the objects' sizes and shapes; or the preset's, where those fit about as well."""
    if not len(sides):
        sides = np.array([[4.0 * strides[0]] * 2])
    levels = len(strides) + len(config.anchor_sizes) - len(config.strides)
    each = len(config.anchor_sizes[0])
    low, high = np.percentile(np.sqrt(sides.prod(1)), [2, 98])
    sizes = np.geomspace(np.clip(low, strides[0], 4 * strides[0]), max(high, 4 * strides[-1]), levels * each).round()
    flat, tall = np.percentile(sides[:, 1] / sides[:, 0], [5, 95]).clip(1 / 20, 20)
    flat, tall = min(flat, math.sqrt(flat * tall) / 1.5), max(tall, math.sqrt(flat * tall) * 1.5)
    ratios = np.geomspace(flat, tall, int(np.clip(1 + round(math.log(tall / flat, 2.2)), 3, 7))).round(2)
    own = {
        "anchor_sizes": tuple(map(tuple, sizes.reshape(levels, each).tolist())),
        "anchor_ratios": tuple(ratios.tolist()),
    }
    usual = {"anchor_sizes": config.anchor_sizes, "anchor_ratios": config.anchor_ratios}
    return usual if strides == config.strides and _fit(sides, **usual) > _fit(sides, **own) - 0.02 else own


def _fit(sides: np.ndarray, anchor_sizes: Any, anchor_ratios: Any) -> float:
    """The mean IoU of each box with its best anchor, centre on centre."""
    sizes = np.ravel(anchor_sizes)[:, None]
    roots = np.sqrt(anchor_ratios)
    anchors = np.stack([(sizes / roots).ravel(), (sizes * roots).ravel()], 1)
    shared = np.minimum(sides[:, None], anchors).prod(2)
    return float((shared / (sides.prod(1)[:, None] + anchors.prod(1) - shared)).max(1).mean())


def _room(config: ModelConfig, training: Sequence[Sample]) -> dict[str, int]:
    """For half again the most crowded image's objects, with two proposals for each."""
    room = min(MAX_ROWS // 2, 50 * math.ceil(1.5 * max(len(sample.boxes) for sample in training) / 50))
    if room <= config.max_detections:
        return {"max_detections": config.max_detections, "proposals": config.proposals}
    return {"max_detections": room, "proposals": max(config.proposals, 2 * room)}


def _pace(given: Settings, recipe: Recipe, images: int, pixels: int, machine: Machine) -> dict[str, Any]:
    """A GPU takes the batch that it has room for, while an epoch still has 25 steps. The rates follow its root."""
    batch = recipe.batch_size
    if machine.memory:
        room = machine.memory // (BYTES_A_PIXEL * pixels * (2 if machine.precision == "fp32" else 1))
        batch = max(1, min(room, 16, max(batch, images // (25 * machine.processes))))
    batch = given.batch_size or min(batch, math.ceil(images / machine.processes))
    gain = math.sqrt(batch * machine.processes / recipe.batch_size)
    steps = math.ceil(images / batch / machine.processes)
    rate = given.learning_rate or float(f"{recipe.learning_rate * gain:.2g}")
    return {
        "batch_size": batch,
        "learning_rate": rate,
        "backbone_learning_rate": float(f"{rate * recipe.backbone_learning_rate / recipe.learning_rate:.2g}"),
        "weight_decay": 0.05,
        "box_samples": recipe.box_samples,
        "averaging": 0.15,
        "epochs": min(MAX_EPOCHS, max(MIN_EPOCHS, round(DEFAULT_STEPS / steps))),
    }
