"""`export`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deploy_rcnn.config import Size, ValueRange
from deploy_rcnn.errors import UserError
from deploy_rcnn.files import PathLike, write_files
from deploy_rcnn.import_hints import NO_HINTS, ImportHints
from deploy_rcnn.model_files import ONNX, ModelSource, check_hints, kind_of, load_model, path_of
from deploy_rcnn.outputs import check_output
from deploy_rcnn.precision.gate import read_evidence
from deploy_rcnn.precision.reduction import NEEDS_DATA, Reduction, check_request
from deploy_rcnn.progress import Progress, silent, step
from deploy_rcnn.runtime.onnx_file import read_exported

if TYPE_CHECKING:
    from deploy_rcnn.model.faster_rcnn import FasterRCNN


def export(
    model: ModelSource,
    output: PathLike,
    *,
    size: Size | None = None,
    precision: str = "fp32",
    data: PathLike | Sequence[Path] | None = None,
    max_ap_drop: float = 1.0,
    max_detections: int | None = None,
    proposals: int | None = None,
    nms_iou: float | None = None,
    value_range: ValueRange | None = None,
    classes: Sequence[str] | None = None,
    hints: ImportHints = NO_HINTS,
    force: bool = False,
    progress: Progress = silent,
) -> Path:
    """Write a checkpoint, ours or another framework's, or a live torchvision model, as one ONNX file.

    A setting that is not given stays as the model has it. A live model is first run as it is, and is refused
    unless our version of it finds the same.

    Args:
        precision: "fp32", "fp16" or "int8". For the last two, `model` may also be an FP32 ONNX file.
        data: images to calibrate INT8 on, and to score against FP32 on. Labels are optional.
        max_ap_drop: in points. A model that loses more raises `CheckFailed`, and is not written.
        value_range: the values that become black and white, in pictures of more than 8 bits.
    """
    output = Path(output)
    names = hints.classes if classes is None else tuple(classes)
    check_output(output, ONNX, inputs=[model, data], force=force)
    check_request(precision, max_ap_drop)
    if precision == "int8" and data is None:
        raise UserError(NEEDS_DATA)
    if precision == "fp32" and data is not None:
        raise UserError("--data is for --precision fp16 and int8. `deploy-rcnn parity` checks an FP32 export.")
    settings: dict[str, Any] = {"size": size, "value_range": value_range}
    settings |= {"max_detections": max_detections, "proposals": proposals, "nms_iou": nms_iou}
    if precision != "fp32" and kind_of(model) == ONNX:
        check_hints(hints, model)
        if names or any(value is not None for value in settings.values()):
            raise UserError(f"Only the precision of {model} can be changed.")
        graph, description = read_exported(path_of(model))
        if description.precision != "fp32":
            raise UserError(f"{model} is already {description.precision}. Start from an FP32 export.")
        evidence = read_evidence(data, description.classes) if data is not None else None
    else:
        loaded = _load(model, replace(hints, classes=names), settings)
        evidence = read_evidence(data, loaded.description.classes) if data is not None else None
        from deploy_rcnn.export import to_onnx

        with step("Exporting", progress):
            graph = to_onnx(loaded)
    graph = Reduction(graph, evidence, max_ap_drop, progress=progress).to(precision)
    write_files({output: graph.SerializeToString()})
    return output


def _load(model: ModelSource, hints: ImportHints, settings: dict[str, Any]) -> FasterRCNN:
    check_hints(replace(hints, classes=None), model)
    loaded = load_model(model, hints)
    from deploy_rcnn.model.faster_rcnn import redescribed

    stored, names = loaded.description, hints.classes
    if names is not None and len(names) != len(stored.classes):
        raise UserError(
            f"{model} has {len(stored.classes)} classes, and {len(names)} names were given. "
            "--classes renames them all, in order, with no background."
        )
    return redescribed(
        loaded, replace(stored, config=stored.config.adjusted(**settings), classes=names or stored.classes)
    )
