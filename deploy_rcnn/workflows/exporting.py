"""`export`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from deploy_rcnn.config import Size
from deploy_rcnn.description import Description
from deploy_rcnn.detector import CHECKPOINT, ONNX, kind_of
from deploy_rcnn.errors import UserError, require_torch
from deploy_rcnn.files import PathLike, check_output, write_files
from deploy_rcnn.progress import Progress, silent, step


def export(
    model: PathLike,
    output: PathLike,
    *,
    size: Size | None = None,
    max_detections: int | None = None,
    proposals: int | None = None,
    nms_iou: float | None = None,
    classes: Sequence[str] | None = None,
    progress: Progress = silent,
) -> Path:
    """Write a checkpoint as one ONNX file. A setting that is not given stays as the checkpoint has it."""
    model, output = Path(model), Path(output)
    if kind_of(model) != CHECKPOINT:
        raise UserError(f"{model} is not a checkpoint. Export starts from the run's {CHECKPOINT} file.")
    check_output(output, ONNX)

    def adjust(stored: Description) -> Description:
        if classes is not None and len(classes) != len(stored.classes):
            raise UserError(
                f"{model} has {len(stored.classes)} classes, and {len(classes)} names were given. "
                "--classes renames them all, in order, with no background."
            )
        config = stored.config.adjusted(size=size, max_detections=max_detections, proposals=proposals, nms_iou=nms_iou)
        return replace(stored, config=config, classes=tuple(classes or stored.classes))

    with step("Exporting", progress):
        require_torch("Export")
        from deploy_rcnn.export import to_onnx
        from deploy_rcnn.model.checkpoint import load_checkpoint

        write_files({output: to_onnx(load_checkpoint(model, adjust)).SerializeToString()})
    return output
