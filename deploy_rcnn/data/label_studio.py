"""Label Studio's JSON and JSON-MIN exports, and the file an annotation that it writes to cloud storage."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec

from deploy_rcnn.data import outlines
from deploy_rcnn.data.documents import Documents, checked
from deploy_rcnn.data.records import Annotations, Label
from deploy_rcnn.errors import UserError
from deploy_rcnn.folders import IMAGE_SUFFIXES
from deploy_rcnn.preprocess import upright_size

_NAME = "Label Studio"


class _Region(msgspec.Struct):
    """Positions are in per cent of the image."""

    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    radiusX: float | None = None
    radiusY: float | None = None
    rotation: float | None = None
    points: list[tuple[float, float]] = []
    rectanglelabels: list[str] = []
    polygonlabels: list[str] = []
    ellipselabels: list[str] = []
    labels: list[str] = []


class _Result(msgspec.Struct):
    id: str | int | None = None
    value: dict[str, Any] = {}


class _Annotation(msgspec.Struct):
    result: list[_Result] = []
    was_cancelled: bool | None = None
    ground_truth: bool | None = None
    updated_at: str | None = None


class _Task(msgspec.Struct):
    data: dict[str, Any]
    annotations: list[_Annotation] = []
    completions: list[_Annotation] = []  # their name before version 1.0


def _tasks_in(content: Any) -> list[Any]:
    """The tasks in the form of the full export."""
    rows = [row for row in (content if isinstance(content, list) else [content]) if isinstance(row, dict)]
    if any("data" in row and ("annotations" in row or "completions" in row) for row in rows):
        return rows
    if rows and "result" in rows[0] and isinstance(rows[0].get("task"), dict):
        return [{**row["task"], "annotations": [row]} for row in rows if isinstance(row.get("task"), dict)]
    regions = [[x for own in row.values() if isinstance(own, list) for x in own if isinstance(x, dict)] for row in rows]
    if not any("original_width" in region for own in regions for region in own):
        return []
    return [
        {
            "data": row,
            "annotations": [{"result": [{"value": x} for x in own]}] if own or row.get("annotation_id") else [],
        }
        for row, own in zip(rows, regions, strict=True)
    ]


def read_label_studio(documents: Documents) -> Annotations | None:
    files = {file: tasks for file, content in documents.json.items() if (tasks := _tasks_in(content))}
    if not files:
        return None
    found = Annotations()
    # An image that several people labelled counts once: as its ground truth, or else as its latest annotation.
    latest: dict[tuple[str, str], tuple[Path, list[_Annotation]]] = {}
    for file, tasks in files.items():
        for task in checked(tasks, list[_Task], file, _NAME):
            done = [each for each in (*task.annotations, *task.completions) if not each.was_cancelled]
            latest.setdefault((_image_of(task, file), documents.split_of(file, True)), (file, []))[1].extend(done)
    for (address, split), (file, annotations) in latest.items():
        if not annotations:
            found.problems.append(f"{file}: nobody has labelled {address}. The image is left out.")
            continue
        best = max(reversed(annotations), key=lambda x: (bool(x.ground_truth), x.updated_at or ""))
        names = [address, re.sub(r"(^|/)[0-9a-f]{8}-([^/]+)$", r"\1\2", address)]  # an upload gets a prefix
        if record := found.add(documents.images, names, file, split, (0, 0), []):
            try:
                size = upright_size(record.image)
            except UserError:
                continue  # the checks that follow name it
            record.labels.extend(filter(None, (_label(x, size, file, found) for x in _regions(best, file))))
    found.number_classes()
    return found


def _image_of(task: _Task, file: Path) -> str:
    addresses = [x.partition("?d=")[2] or x.partition("?")[0] for x in task.data.values() if isinstance(x, str)]
    images = [unquote(address) for address in addresses if address.lower().endswith(tuple(IMAGE_SUFFIXES))]
    if len(set(images)) != 1:
        raise UserError(f"{file} has a task with {len(images)} images in its data, and each must have one.")
    return images[0]


def _regions(annotation: _Annotation, file: Path) -> list[_Region]:
    """A shape and its label may be two results with one id."""
    merged: dict[Any, dict[str, Any]] = defaultdict(dict)
    for number, result in enumerate(annotation.result):
        merged[result.id or (number,)] |= result.value
    return checked([x for x in merged.values() if {"x", "points", "rle"} & set(x)], list[_Region], file, _NAME)


def _label(region: _Region, size: tuple[int, int], file: Path, found: Annotations) -> Label | None:
    names = [
        name.strip() for name in region.rectanglelabels + region.polygonlabels + region.ellipselabels + region.labels
    ]
    down, across = (side / 100 for side in size)
    x = (region.x or 0) * across
    y = (region.y or 0) * down
    degrees = (region.rotation or 0) % 360
    if region.points:
        box = outlines.around((left * across, top * down) for left, top in region.points)
    elif region.radiusX is not None and region.radiusY is not None:
        box = outlines.ellipse(x, y, region.radiusX * across, region.radiusY * down, degrees)
    elif region.x is not None and region.y is not None and region.width is not None and region.height is not None:
        box = outlines.turned((x, y, x + region.width * across, y + region.height * down), degrees, (x, y))
    else:
        found.skip(file, "key point or brush")
        return None
    if len(names) != 1 or not names[0]:
        found.skip(file, "several labels" if len(names) > 1 else "no label")
        return None
    return Label(names[0], box)
