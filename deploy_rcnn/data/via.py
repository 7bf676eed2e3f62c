"""The VGG Image Annotator (VIA) 1 and 2: its JSON and CSV exports, and its project files."""

import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from deploy_rcnn.data import outlines
from deploy_rcnn.data.documents import Documents, checked
from deploy_rcnn.data.records import Annotations, Label
from deploy_rcnn.data.tables import column_names, read_table
from deploy_rcnn.errors import UserError

_NAME = "VIA"
_COLUMNS = ("filename", "file_size", "region_shape_attributes", "region_attributes")
_CLASS_ATTRIBUTES = ({"class", "label", "category"}, {"type", "name", "names", "object"})  # the surer names first
SOLE_CLASS = "object"


class _Region(msgspec.Struct):
    shape_attributes: dict[str, Any]
    region_attributes: dict[str, Any] = {}


class _Image(msgspec.Struct):
    filename: str
    regions: list[_Region | None] | dict[str, _Region]  # VIA 2 writes a list, and VIA 1 an object
    size: int | str | None = None  # of the file, in bytes

    def shapes(self) -> list[_Region]:
        return [x for x in (self.regions.values() if isinstance(self.regions, dict) else self.regions) if x]


def read_via(documents: Documents) -> Annotations | None:
    entries = {file: _json_entries(content) for file, content in documents.json.items()}
    entries |= {file: _csv_entries(file) for file in documents.named(".csv")}
    files = {file: checked(own, list[_Image], file, _NAME) for file, own in entries.items() if own}
    if not files:
        return None
    found = Annotations()
    regions = [region for images in files.values() for image in images for region in image.shapes()]
    attribute = _class_attribute(regions, next(iter(files)))
    for file, images in files.items():
        split = documents.split_of(file, by_own_name=True)
        counts = Counter(image.filename for image in images)
        for image in images:
            labels = list(filter(None, (_label(region, attribute, file, found) for region in image.shapes())))
            record = found.add(documents.images, [image.filename], file, split, (0, 0), labels)
            # VIA keeps no folders, and tells files of one name apart by their size.
            if record and counts[image.filename] > 1 and str(record.image.stat().st_size) != str(image.size):
                found.records.pop()
                found.problems.append(
                    f"{file} names {image.filename} of {image.size} bytes, which {record.image} is not. "
                    "The image is left out."
                )
    found.number_classes()
    return found


def _json_entries(content: Any) -> list[Any]:
    if isinstance(content, dict):
        content = content.get("_via_img_metadata", content)
    entries = list(content.values()) if isinstance(content, dict) else content if isinstance(content, list) else []
    return entries if any(isinstance(x, dict) and x.keys() >= {"filename", "regions"} for x in entries) else []


def _csv_entries(file: Path) -> list[Any]:
    rows = read_table(file, lambda row: set(column_names(row)) >= set(_COLUMNS))
    columns = column_names(rows[0][1]) if rows else []
    entries: dict[tuple[str, str], dict[str, Any]] = {}
    for line, row in rows:
        if column_names(row) == columns:
            continue
        try:
            name, size, shape, attributes = (row[columns.index(column)] for column in _COLUMNS)
            region = {"shape_attributes": json.loads(shape), "region_attributes": json.loads(attributes)}
        except (IndexError, ValueError, RecursionError) as error:
            raise UserError(f"{file}, line {line}, is not a region as VIA writes it: {error}.") from error
        entry = entries.setdefault((name, size), {"filename": name, "size": size, "regions": []})
        if region["shape_attributes"]:  # an image with no regions has one row with an empty shape
            entry["regions"].append(region)
    return list(entries.values())


def _values(value: Any) -> list[str]:
    """A checkbox attribute maps each of its options to whether it is ticked."""
    values = [key for key, ticked in value.items() if ticked] if isinstance(value, dict) else [value]
    return [text for each in values if each is not None and (text := str(each).strip())]


def _class_attribute(regions: list[_Region], file: Path) -> str | None:
    """VIA has no classes, only attributes that its user names. None if no region has a value for any."""
    used = sorted({key for region in regions for key, value in region.region_attributes.items() if _values(value)})
    if not used:
        if len(keys := {frozenset(region.region_attributes) for region in regions} - {frozenset()}) > 1:
            raise UserError(
                f"The regions of {file} differ in their attributes ({', '.join(sorted(frozenset.union(*keys)))}), and "
                "none has a value. In VIA, write each region's class into one attribute named `class`."
            )
        return None
    for candidates in (*([key for key in used if key.lower() in names] for names in _CLASS_ATTRIBUTES), used):
        if len(candidates) == 1:
            return candidates[0]
        if candidates:
            break
    raise UserError(
        f"The regions of {file} have the attributes {', '.join(used)}, and any could be the class. "
        "In VIA, give the name `class` to that one alone."
    )


def _label(region: _Region, attribute: str | None, file: Path, found: Annotations) -> Label | None:
    shape = region.shape_attributes

    def numbers(*keys: str) -> list[float]:
        return [float(shape[key]) for key in keys]

    kind = str(shape.get("name"))
    try:
        if kind == "rect":
            x, y, width, height = numbers("x", "y", "width", "height")
            box: tuple[float, ...] = (x, y, x + width, y + height)
        elif kind == "circle":
            box = outlines.ellipse(*numbers("cx", "cy", "r", "r"))
        elif kind == "ellipse":
            degrees = math.degrees(float(shape.get("theta") or 0))
            box = outlines.ellipse(*numbers("cx", "cy", "rx", "ry"), degrees)  # type: ignore[call-arg]
        elif kind == "polygon":
            box = outlines.around(
                zip(*(map(float, shape[key]) for key in ("all_points_x", "all_points_y")), strict=True)
            )
        else:
            found.skip(file, kind)
            return None
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise UserError(f"{file}: a {kind} lacks a number, or has a bad one: {error}.") from error
    names = [SOLE_CLASS] if attribute is None else _values(region.region_attributes.get(attribute))
    if len(names) != 1:
        found.skip(file, "several labels" if names else "no label")
        return None
    return Label(names[0], box)
