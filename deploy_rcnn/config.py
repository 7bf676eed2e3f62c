"""What defines a model, apart from its weights and classes; and the presets."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, replace

from deploy_rcnn.errors import UserError

Size = tuple[int, int]
"""Height and width in pixels."""

PAD_MULTIPLE = 32
MAX_SIDE = 8192
MAX_ROWS = 10_000  # of proposals or detections an image


def padded(size: Size) -> Size:
    return math.ceil(size[0] / PAD_MULTIPLE) * PAD_MULTIPLE, math.ceil(size[1] / PAD_MULTIPLE) * PAD_MULTIPLE


@dataclass(frozen=True)
class Resize:
    """Scale the short side to `short_side`, unless that takes the long side past `long_side`.

    With `fixed`, the network's input always has that size, and images are scaled to fit it instead.
    """

    short_side: int = 800
    long_side: int = 1333
    fixed: Size | None = None

    def __post_init__(self) -> None:
        if not 0 < self.short_side <= self.long_side <= MAX_SIDE:
            raise UserError(f"Cannot resize to sides of {self.short_side} and {self.long_side}.")
        if self.fixed and not all(0 < side <= MAX_SIDE for side in self.fixed):
            raise UserError(f"Each side of the input size must be from 32 to {MAX_SIDE}, not {self.fixed}.")
        if self.fixed and padded(self.fixed) != self.fixed:
            raise UserError(
                "The input size {}x{} is not a multiple of 32 on both sides. Try {}x{}.".format(
                    *self.fixed, *padded(self.fixed)
                )
            )

    def resized(self, size: Size) -> Size:
        if self.fixed:
            scale = min(self.fixed[0] / size[0], self.fixed[1] / size[1])
        else:
            scale = min(self.short_side / min(size), self.long_side / max(size))
        return max(1, int(size[0] * scale + 0.5)), max(1, int(size[1] * scale + 0.5))

    def input_size(self, size: Size) -> Size:
        """The smallest input that an image of this size can be given in."""
        return self.fixed or padded(self.resized(size))

    def usual_input_size(self, sizes: Iterable[Size]) -> Size:
        return statistics.mode(map(self.input_size, sizes))

    @property
    def covering_sizes(self) -> set[Size]:
        """Input sizes of which one holds any image, wide or upright."""
        short, long = padded((self.short_side, self.long_side))
        return {self.fixed} if self.fixed else {(short, long), (long, short)}


@dataclass(frozen=True)
class ModelConfig:
    """The defaults are the standard ResNet-50 FPN model. Stored files rely on them: they never change."""

    backbone: str = "resnet50.a1_in1k"  # a timm name
    resize: Resize = Resize()
    pixel_mean: tuple[float, float, float] = (123.675, 116.28, 103.53)
    pixel_std: tuple[float, float, float] = (58.395, 57.12, 57.375)

    strides: tuple[int, ...] = (4, 8, 16, 32)  # of the backbone maps that the pyramid takes, and ROIAlign reads
    pyramid_width: int = 256

    # One row a pyramid level. A row beyond `strides` adds a subsampled level that only the RPN sees.
    anchor_sizes: tuple[tuple[float, ...], ...] = ((32,), (64,), (128,), (256,), (512,))
    anchor_ratios: tuple[float, ...] = (0.5, 1, 2)  # height over width
    torchvision_anchors: bool = False  # corners are rounded, and the stride is input size // grid size

    proposals_per_level: int = 1000  # before NMS
    proposals: int = 1000  # after it
    proposal_nms_iou: float = 0.7
    min_proposal_size: float = 1e-3

    crop_size: int = 7
    sampling_ratio: int = 2  # samples a bin side; 0 takes as many as the bin has pixels
    aligned: bool = True  # pixel centres lie at half-integers
    canonical_size: float = 224  # a box of this side is cropped from the stride-16 level

    head_width: int = 1024
    delta_weights: tuple[float, float, float, float] = (10, 10, 5, 5)

    score_threshold: float = 0.05
    nms_iou: float = 0.5
    min_detection_size: float = 1e-2
    max_detections: int = 100

    def __post_init__(self) -> None:
        for name in ("proposals", "proposals_per_level", "max_detections"):
            if not 1 <= getattr(self, name) <= MAX_ROWS:
                raise UserError(f"{name.replace('_', ' ')} must be from 1 to {MAX_ROWS}, not {getattr(self, name)}.")
        for name in ("nms_iou", "proposal_nms_iou", "score_threshold"):
            if not 0 <= getattr(self, name) <= 1:
                raise UserError(f"{name.replace('_', ' ')} must be from 0 to 1, not {getattr(self, name)}.")

    @property
    def anchors_per_cell(self) -> int:
        return len(self.anchor_sizes[0]) * len(self.anchor_ratios)

    @property
    def level_areas(self) -> list[float]:
        """The box area from which ROIAlign reads each level.

        This is the FPN paper's floor(4 + log2(sqrt(area) / 224)), solved for the area: comparing gives every backend
        the same level, where their logarithms would not. The slack keeps a box of exactly 224 clear of rounding.
        """
        return [0.0, *((self.canonical_size * stride / 16 * 2**-1e-6) ** 2 for stride in self.strides[1:])]

    def adjusted(
        self,
        *,
        size: Size | None = None,
        max_detections: int | None = None,
        proposals: int | None = None,
        nms_iou: float | None = None,
    ) -> "ModelConfig":
        """A copy with new values for the settings that the weights do not depend on."""
        given = {"max_detections": max_detections, "proposals": proposals, "nms_iou": nms_iou}
        return replace(
            self,
            resize=replace(self.resize, fixed=size or self.resize.fixed),
            proposals_per_level=max(self.proposals_per_level, proposals or 0),
            **{name: value for name, value in given.items() if value is not None},  # type: ignore[arg-type]
        )


@dataclass(frozen=True)
class Recipe:
    """How a preset trains."""

    pretrained: bool = True
    batch_size: int = 4
    learning_rate: float = 2e-4
    backbone_learning_rate: float = 1e-4
    box_samples: int = 512  # proposals an image that the box head learns from


@dataclass(frozen=True)
class Preset:
    config: ModelConfig
    recipe: Recipe


PRESETS = {
    "r50-fpn": Preset(ModelConfig(), Recipe()),
    "r18-fpn": Preset(
        ModelConfig(backbone="resnet18.a1_in1k", resize=Resize(608, 1024), pyramid_width=128, head_width=512),
        Recipe(learning_rate=5e-4, backbone_learning_rate=2e-4, box_samples=256),
    ),
    "mobile": Preset(
        ModelConfig(
            backbone="mobilenetv3_large_100.ra_in1k",
            resize=Resize(320, 640),
            strides=(8, 16, 32),
            pyramid_width=64,
            anchor_sizes=((20, 32), (52, 80), (128, 208)),
            proposals_per_level=300,
            proposals=200,
            canonical_size=112,
            head_width=256,
        ),
        Recipe(learning_rate=1.5e-3, backbone_learning_rate=5e-4, box_samples=96),
    ),
    "tiny": Preset(
        ModelConfig(
            backbone="test_resnet",
            resize=Resize(128, 224),
            strides=(8, 16),
            pyramid_width=32,
            anchor_sizes=((24,), (48,)),
            proposals_per_level=100,
            proposals=50,
            crop_size=5,
            canonical_size=48,
            head_width=128,
        ),
        Recipe(pretrained=False, batch_size=8, learning_rate=3e-3, backbone_learning_rate=3e-3, box_samples=32),
    ),
}


def find_preset(name: str) -> Preset:
    if name not in PRESETS:
        raise UserError(f"There is no preset '{name}'. Choose from {', '.join(PRESETS)}.")
    return PRESETS[name]
