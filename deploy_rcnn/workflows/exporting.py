"""`export`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from deploy_rcnn.config import Size
from deploy_rcnn.errors import UserError
from deploy_rcnn.files import PathLike, check_output, write_files
from deploy_rcnn.import_hints import NO_HINTS, ImportHints
from deploy_rcnn.model_files import ONNX, check_hints, load_model
from deploy_rcnn.progress import Progress, silent, step

if TYPE_CHECKING:
    from torch import nn


def export(
    model: PathLike | nn.Module,
    output: PathLike,
    *,
    size: Size | None = None,
    max_detections: int | None = None,
    proposals: int | None = None,
    nms_iou: float | None = None,
    classes: Sequence[str] | None = None,
    hints: ImportHints = NO_HINTS,
    progress: Progress = silent,
) -> Path:
    """Write a checkpoint, ours or another framework's, or a live torchvision model, as one ONNX file.

    A setting that is not given stays as the model has it.
    """
    output, names = Path(output), hints.classes if classes is None else tuple(classes)
    check_output(output, ONNX)
    with step("Exporting", progress):
        if isinstance(model, PathLike):
            check_hints(replace(hints, classes=None), Path(model))
            loaded = load_model(Path(model), replace(hints, classes=names))
        else:
            from deploy_rcnn.importers import import_model

            loaded = import_model(model, replace(hints, classes=names))
        from deploy_rcnn.export import to_onnx
        from deploy_rcnn.model.faster_rcnn import redescribed

        stored = loaded.description
        if names is not None and len(names) != len(stored.classes):
            raise UserError(
                f"{model} has {len(stored.classes)} classes, and {len(names)} names were given. "
                "--classes renames them all, in order, with no background."
            )
        config = stored.config.adjusted(size=size, max_detections=max_detections, proposals=proposals, nms_iou=nms_iou)
        loaded = redescribed(loaded, replace(stored, config=config, classes=names or stored.classes))
        write_files({output: to_onnx(loaded).SerializeToString()})
    return output
