"""The plugin of multi-level ROIAlign."""

from collections.abc import Sequence
from typing import Any

from rcnn_plugins import EMPTY
from rcnn_plugins import roi_align_kernels as kernels
from rcnn_plugins.plugin import Launch, Plugin, Run, Spec, ceil_div, power_of_two
from rcnn_plugins.tuning import SETTINGS

LEVELS = 4  # a plugin has a fixed number of inputs: a shorter pyramid repeats its last level


def _plan(
    *inputs: Spec,
    channels: int,
    strides: list[int],
    min_areas: list[float],
    crop_size: int,
    sampling_ratio: int,
    aligned: bool,
    backward: bool = False,
) -> Launch:
    *features, boxes = inputs
    batch, rows, _ = boxes.shape
    tile_channels = min(SETTINGS["crop_channels"], power_of_two(channels))
    tile_bins = SETTINGS["crop_tile"] // tile_channels
    return Launch(
        outputs=[Spec((batch, rows, crop_size, crop_size, channels), features[0].dtype)],
        grid=(ceil_div(rows * crop_size**2, tile_bins), ceil_div(channels, tile_channels), batch),
        scalars=[*(side for level in features for side in level.shape[2:]), rows],
        constants={
            **{f"SCALE{level}": 1 / strides[level] for level in range(LEVELS)},
            **{f"AREA{level}": min_areas[level] for level in range(1, LEVELS)},
            "CHANNELS": channels,
            "CROP": crop_size,
            "SAMPLING": sampling_ratio,
            "ALIGNED": aligned,
            "TILE_BINS": tile_bins,
            "TILE_CHANNELS": tile_channels,
            "BACKWARD": backward,
        },
        warps=SETTINGS["crop_warps"],
    )


ROI_ALIGN = Plugin("RcnnRoiAlign", kernels.roi_align, _plan, inputs=LEVELS + 1, outputs=1, channel_last=LEVELS)
PLUGINS = (ROI_ALIGN,)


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
    return run(
        ROI_ALIGN,
        *features,
        *[features[-1]] * spare,
        boxes,
        channels=channels,
        strides=[*strides, *[strides[-1]] * spare],
        min_areas=[*min_areas, *[-EMPTY] * spare],
        crop_size=crop_size,
        sampling_ratio=sampling_ratio,
        aligned=bool(aligned),
    )
