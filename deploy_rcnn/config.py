"""What defines a model, apart from its weights and classes."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from .errors import UserError

Size = tuple[int, int]
"""Height and width in pixels."""
ValueRange = tuple[float, float]
"""The values of a picture of more than 8 bits that become black and white."""

MAX_SIDE = 8192
MAX_BATCH = 256
MAX_CLASSES = 20_000
MAX_ROWS = 10_000  # of proposals or detections an image
TORCHVISION_MOBILENET = "torchvision mobilenet_v3_large"  # the one backbone that is not timm's

# The least and the most of each number in a `ModelConfig`, far apart enough for any real model.
_RANGES = {
    ("proposals", "proposals_per_level", "max_detections"): (1, MAX_ROWS),
    ("nms_iou", "proposal_nms_iou", "score_threshold", "proposal_score_threshold"): (0, 1),
    ("strides", "crop_size"): (1, 256),
    ("pyramid_width", "head_width"): (1, 2**16),
    ("rpn_convolutions", "head_convolutions", "head_linear_layers", "sampling_ratio"): (0, 64),
    ("anchor_sizes", "anchor_ratios", "canonical_size", "delta_weights", "pixel_std"): (0.001, 10**6),
    ("pixel_mean", "min_proposal_size", "min_detection_size"): (-MAX_SIDE, MAX_SIDE),
}


def check_range(name: str, value: float | tuple | list, least: float, most: float) -> None:
    """`value` is a number, or any nesting of rows of numbers."""
    if isinstance(value, tuple | list):
        if not value:
            raise UserError(f"{name.replace('_', ' ')} cannot be empty.")
        for part in value:
            check_range(name, part, least, most)
    elif not least <= value <= most:
        raise UserError(f"{name.replace('_', ' ')} must be from {least} to {most}, not {value}.")


@dataclass(frozen=True)
class Resize:
    """Scale the short side to `short_side`, unless that takes the long side past `long_side`.

    With `fixed`, the network's input always has that size, and images are scaled to fit it instead.
    With `keep_size`, images are not resized, and the two sides say only how large an image an engine has room for.
    """

    short_side: int = 800
    long_side: int = 1333
    fixed: Size | None = None
    pad_multiple: int = 32
    # All bilinear. Pillow's averages when it shrinks; torchvision's is OpenCV's on floats, to a size rounded down.
    method: Literal["pillow", "opencv", "torchvision"] = "pillow"
    keep_size: bool = False
    value_range: ValueRange | None = None  # 8-bit pictures are taken as they are

    def __post_init__(self) -> None:
        check_range("pad_multiple", self.pad_multiple, 1, 256)
        if not 0 < self.short_side <= self.long_side <= MAX_SIDE:
            raise UserError(f"Cannot resize to sides of {self.short_side} and {self.long_side}.")
        if self.value_range and not -math.inf < self.value_range[0] < self.value_range[1] < math.inf:
            raise UserError(f"A value range is a lower and a higher number, not {self.value_range}.")
        if self.fixed and not all(32 <= side <= MAX_SIDE for side in self.fixed):
            raise UserError(f"Each side of the input size must be from 32 to {MAX_SIDE}, not {self.fixed}.")
        if self.fixed and self.padded(self.fixed) != self.fixed:
            raise UserError(
                "The input size {}x{} is not a multiple of 32 on both sides. Try {}x{}.".format(
                    *self.fixed, *self.padded(self.fixed)
                )
            )

    def resized(self, size: Size) -> Size:
        if self.fixed:
            scale = min(self.fixed[0] / size[0], self.fixed[1] / size[1])
        elif self.keep_size:
            return size
        else:
            scale = min(self.short_side / min(size), self.long_side / max(size))
        nudge = 0 if self.method == "torchvision" and not self.fixed else 0.5
        return max(1, int(size[0] * scale + nudge)), max(1, int(size[1] * scale + nudge))

    def padded(self, size: Size) -> Size:
        height, width = (math.ceil(side / self.pad_multiple) * self.pad_multiple for side in size)
        return height, width

    def input_size(self, size: Size) -> Size:
        """The smallest input that an image of this size can be given in."""
        return self.fixed or self.padded(self.resized(size))

    def scaled(self, scale: float) -> "Resize":
        """For smaller images, with a short side that needs no padding."""

        def side(length: int) -> int:
            return min(length, max(64, 32 * round(length * scale / 32)))

        fixed = (side(self.fixed[0]), side(self.fixed[1])) if self.fixed else None
        short, long = side(self.short_side), side(self.long_side)
        return replace(self, short_side=short, long_side=long, fixed=fixed, keep_size=False)

    def usual_input_size(self, sizes: Iterable[Size]) -> Size:
        return statistics.mode(map(self.input_size, sizes))

    @property
    def covering_sizes(self) -> set[Size]:
        """Input sizes of which one holds any image, wide or upright."""
        short, long = self.padded((self.short_side, self.long_side))
        return {self.fixed} if self.fixed else {(short, long), (long, short)}


@dataclass(frozen=True)
class ResNetLayout:
    """How a ResNet or ResNeXt departs from the timm model that it is built from."""

    blocks: tuple[int, int, int, int]
    groups: int = 1
    group_width: int = 64
    stride_in_1x1: bool = False  # as in Caffe's; later ones stride in the 3x3
    dilated: bool = False  # the last stage dilates by 2 instead of striding (DC5)
    output_stride: Literal[8, 16, 32] = 32  # stages that would pass it dilate, as torchvision's do under a pyramid

    def __post_init__(self) -> None:
        check_range("A ResNet's blocks, groups and group width", (self.blocks, self.groups, self.group_width), 1, 256)


@dataclass(frozen=True)
class ModelConfig:
    """The defaults are the standard ResNet-50 FPN model. Stored files rely on them: they never change."""

    backbone: str = "resnet50.a1_in1k"  # a timm name
    resnet: ResNetLayout | None = None
    resize: Resize = Resize()
    pixel_mean: tuple[float, float, float] = (123.675, 116.28, 103.53)
    pixel_std: tuple[float, float, float] = (58.395, 57.12, 57.375)

    strides: tuple[int, ...] = (4, 8, 16, 32)  # of the backbone maps that the pyramid takes, and ROIAlign reads
    pyramid: bool = True  # without it, the backbone's one map is the only level (C4, DC5)
    pyramid_width: int = 256

    # One row a pyramid level. A row beyond `strides` adds a subsampled level that only the RPN sees.
    anchor_sizes: tuple[tuple[float, ...], ...] = ((32,), (64,), (128,), (256,), (512,))
    anchor_ratios: tuple[float, ...] = (0.5, 1, 2)  # height over width
    torchvision_anchors: bool = False  # corners are rounded, and the stride is input size // grid size

    rpn_convolutions: int = 1
    limit_shrinking: bool = False  # the clamp on the width and height deltas holds on both sides
    proposal_score_threshold: float = 0.0
    proposals_per_level: int = 1000  # before NMS
    proposals: int = 1000  # after it
    proposal_nms_iou: float = 0.7
    min_proposal_size: float = 1e-3

    pooling: Literal["align", "max"] = "align"  # ROIAlign, or the RoIPool of the first papers
    crop_size: int = 7
    sampling_ratio: int = 2  # samples a bin side; 0 takes as many as the bin has pixels
    aligned: bool = True  # pixel centres lie at half-integers
    canonical_size: float = 224  # a box of this side is cropped from the stride-16 level

    residual_head: bool = False  # the box head is the ResNet's last stage (C4), not the layers below
    head_convolutions: int = 0
    head_linear_layers: int = 2
    head_width: int = 1024
    delta_weights: tuple[float, float, float, float] = (10, 10, 5, 5)

    score_threshold: float = 0.05
    nms_iou: float = 0.5
    min_detection_size: float = 1e-2
    size_filter_last: bool = False  # small boxes are dropped after the best are chosen, not before NMS
    max_detections: int = 100

    def __post_init__(self) -> None:
        object.__setattr__(self, "sampling_ratio", max(0, self.sampling_ratio))  # the frameworks also write 0 as -1
        for names, (least, most) in _RANGES.items():
            for name in names:
                check_range(name, getattr(self, name), least, most)

    @property
    def anchors_per_cell(self) -> int:
        return len(self.anchor_sizes[0]) * len(self.anchor_ratios)

    @property
    def crop_strides(self) -> list[int]:
        """Those of the levels that crops come from. A second level of the same stride serves only the RPN."""
        return list(dict.fromkeys(self.strides))

    @property
    def level_areas(self) -> list[float]:
        """The box area from which ROIAlign reads each level.

        This is the FPN paper's floor(4 + log2(sqrt(area) / 224)), solved for the area: comparing gives every backend
        the same level, where their logarithms would not. The slack keeps a box of exactly 224 clear of rounding.
        """
        return [0.0, *((self.canonical_size * stride / 16 * 2**-1e-6) ** 2 for stride in self.crop_strides[1:])]

    def adjusted(
        self,
        *,
        size: Size | None = None,
        max_detections: int | None = None,
        proposals: int | None = None,
        nms_iou: float | None = None,
        value_range: ValueRange | None = None,
    ) -> "ModelConfig":
        """A copy with new values for the settings that the weights do not depend on."""
        if value_range:
            value_range = float(value_range[0]), float(value_range[1])  # a list or NumPy's numbers would not be stored
        given = {"max_detections": max_detections, "proposals": proposals, "nms_iou": nms_iou}
        resize = self.resize
        return replace(
            self,
            resize=replace(resize, fixed=size or resize.fixed, value_range=value_range or resize.value_range),
            proposals_per_level=max(self.proposals_per_level, proposals or 0),
            **{name: value for name, value in given.items() if value is not None},  # type: ignore[arg-type]
        )
