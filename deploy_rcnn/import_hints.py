"""What the user can tell an importer that another framework's file does not."""

from dataclasses import dataclass, fields
from pathlib import Path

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
    min_size: int | None = None  # the short side that images are resized to
    max_size: int | None = None  # the limit on their long side

    def given(self) -> set[str]:
        return {item.name for item in fields(self) if getattr(self, item.name) not in (None, False)}


NO_HINTS = ImportHints()
