"""What the user can tell an importer that another framework's file does not."""

from dataclasses import dataclass, fields, replace
from pathlib import Path

from deploy_rcnn.config import Resize
from deploy_rcnn.errors import UserError

PUBLISHED = (
    "fasterrcnn_resnet50_fpn",
    "fasterrcnn_resnet50_fpn_v2",
    "fasterrcnn_mobilenet_v3_large_fpn",
    "fasterrcnn_mobilenet_v3_large_320_fpn",
)
"""The names that stand for torchvision's COCO weights, wherever a model's path can."""
LIVE = "<live model>"  # what messages, reports and a run's settings call a model that has no file


@dataclass(frozen=True)
class ImportHints:
    config: Path | str | None = None  # detectron2's config.yaml, or an MMDetection config
    classes: tuple[str, ...] | None = None  # in order, with no background
    boxes_only: bool = False  # leave out a mask or keypoint head
    variant: str | None = None  # torchvision's MobileNet: "800" or "320". MMDetection: "pytorch" or "caffe"
    anchor_sizes: tuple[tuple[float, ...], ...] | None = None  # torchvision: a row a level, or one row for all
    anchor_ratios: tuple[float, ...] | None = None  # torchvision
    min_size: int | None = None  # the short side that images are resized to; 0 for no resizing
    max_size: int | None = None  # the limit on their long side
    weights: str | None = None  # which of several sets, such as "model_ema"

    # For a torchvision state dict. Most are named as the arguments that its model was built with.
    image_mean: tuple[float, ...] | None = None  # of pixels from 0 to 1
    image_std: tuple[float, ...] | None = None
    output_stride: int | None = None  # 16 if the ResNet's last stage is dilated, 8 if its last two are
    norm_eps: float | None = None
    rpn_pre_nms_top_n: int | None = None
    rpn_post_nms_top_n: int | None = None
    rpn_nms_thresh: float | None = None
    rpn_score_thresh: float | None = None
    box_score_thresh: float | None = None
    box_nms_thresh: float | None = None
    box_detections_per_img: int | None = None
    bbox_reg_weights: tuple[float, ...] | None = None
    sampling_ratio: int | None = None
    canonical_scale: float | None = None

    def given(self) -> set[str]:
        return {item.name for item in fields(self) if getattr(self, item.name) is not item.default}

    def resized(self, resize: Resize) -> Resize:
        """The model's own rule, under `min_size` and `max_size`."""
        if self.min_size == 0 or (resize.keep_size and self.min_size is None):
            if self.max_size:
                raise UserError("With no resizing, --max-size has no use. Give a --min-size above 0 with it.")
            return replace(resize, keep_size=True)
        short, long = self.min_size or resize.short_side, self.max_size or resize.long_side
        return replace(resize, short_side=short, long_side=long, keep_size=False)


NO_HINTS = ImportHints()
