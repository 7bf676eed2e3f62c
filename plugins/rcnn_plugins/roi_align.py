"""The plugins of multi-level ROIAlign."""

from collections.abc import Sequence
from typing import Any

from rcnn_plugins import EMPTY
from rcnn_plugins import roi_align_kernels as kernels
from rcnn_plugins.plugin import Launch, Plugin, Run, Spec, ceil_div, power_of_two
from rcnn_plugins.tuning import SETTINGS

LEVELS = 4  # a plugin has a fixed number of inputs: a shorter pyramid repeats its last level
ORDER_COLUMNS = 256
THREAD_CHANNELS = 8  # one 16-byte load of FP16; with more, registers spill


def _pyramid(strides: list[int], min_areas: list[float]) -> dict[str, tuple[float, ...]]:
    return {"AREAS": tuple(map(float, min_areas[1:])), "SCALES": tuple(1 / stride for stride in strides)}


def _plan_order(boxes: Spec, *, strides: list[int], min_areas: list[float]) -> Launch:
    batch, rows, _ = boxes.shape
    return Launch(
        outputs=[Spec((batch, rows), "i32")],
        grid=(ceil_div(rows, SETTINGS["order_rows"]), 1, batch),
        scalars=[rows],
        constants={**_pyramid(strides, min_areas), "ROWS": SETTINGS["order_rows"], "COLUMNS": ORDER_COLUMNS},
        warps=ORDER_COLUMNS // 32,
    )


def _plan_crop(
    *inputs: Spec,
    channels: int,
    strides: list[int],
    min_areas: list[float],
    crop_size: int,
    sampling_ratio: int,
    aligned: bool,
    ordered: bool,
    backward: bool = False,
) -> Launch:
    *features, boxes, _order = inputs
    batch, rows, _ = boxes.shape
    tile_bins = power_of_two(crop_size)
    tile_channels = min(max(SETTINGS["crop_tile"] // tile_bins, 8), power_of_two(channels))
    return Launch(
        outputs=[Spec((batch, rows, crop_size, crop_size, channels), features[0].dtype)],
        grid=(rows, ceil_div(channels, tile_channels), batch),
        scalars=[side for level in features for side in level.shape[2:]],
        constants={
            **_pyramid(strides, min_areas),
            "CHANNELS": channels,
            "CROP": crop_size,
            "SAMPLING": sampling_ratio,
            "ALIGNED": aligned,
            "ORDERED": ordered,
            "TILE_BINS": tile_bins,
            "TILE_CHANNELS": tile_channels,
            "BACKWARD": backward,
        },
        warps=max(1, tile_bins * tile_channels // (32 * THREAD_CHANNELS)),
    )


ORDER_BOXES = Plugin("RcnnOrderBoxes", kernels.order_boxes, _plan_order, inputs=1, outputs=1)
ROI_ALIGN = Plugin("RcnnRoiAlign", kernels.roi_align, _plan_crop, inputs=LEVELS + 2, outputs=1, channel_last=LEVELS)
PLUGINS = (ORDER_BOXES, ROI_ALIGN)


def takes(levels: int, channels: int) -> bool:
    return levels <= LEVELS and channels % 8 == 0  # TensorRT would pad FP16 channels to a multiple of 8


def roi_align(
    run: Run,
    *inputs: Any,
    strides: Sequence[int],
    min_areas: Sequence[float],
    crop_size: int,
    sampling_ratio: int,
    aligned: bool,
) -> Sequence[Any]:
    """Crops [B, R, P, P, F], from up to four levels [B, F, h, w] of any float type, and then FP32 boxes [B, R, 4]."""
    *features, boxes = inputs
    channels = features[0].shape[1]
    spare = LEVELS - len(features)
    if not takes(len(features), channels):
        raise ValueError(f"ROIAlign takes up to {LEVELS} levels of 8n channels, not {len(features)} of {channels}.")
    pyramid = {"strides": [*strides, *[strides[-1]] * spare], "min_areas": [*min_areas, *[-EMPTY] * spare]}
    ordered = bool(SETTINGS["crop_ordered"])
    (order,) = run(ORDER_BOXES, boxes, **pyramid) if ordered else [boxes]  # which is then not read
    return run(
        ROI_ALIGN,
        *features,
        *[features[-1]] * spare,
        boxes,
        order,
        channels=channels,
        **pyramid,
        crop_size=crop_size,
        sampling_ratio=sampling_ratio,
        aligned=bool(aligned),
        ordered=ordered,
    )
