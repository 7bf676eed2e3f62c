"""CSV with a box a row, in pixels: TensorFlow's, which names its columns, and RetinaNet's, which does not."""

import re
from collections import defaultdict
from pathlib import Path

from deploy_rcnn.config import Size
from deploy_rcnn.data.documents import Documents
from deploy_rcnn.data.records import Annotations, Label
from deploy_rcnn.data.tables import column_names, head_of, read_table
from deploy_rcnn.errors import UserError
from deploy_rcnn.folders import IMAGE_SUFFIXES

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_COLUMNS = ["filename", *_CORNERS, "class"]  # in RetinaNet's order


def _is_header(row: list[str]) -> bool:
    names = set(column_names(row))
    return names >= set(_COLUMNS) and names.isdisjoint(("score", "confidence"))  # those are a model's detections


def _is_retinanet_row(row: list[str]) -> bool:
    numbers = all(set(cell) <= set("0123456789+-.,eE") for cell in row[1:5])
    return len(row) >= 6 and not any(row[6:]) and row[0].lower().endswith(tuple(IMAGE_SUFFIXES)) and numbers


def read_box_csv(documents: Documents) -> Annotations | None:
    found = Annotations()
    for file in documents.named(".csv"):
        if rows := read_table(file, _is_header):
            _add_rows(found, documents, file, column_names(rows[0][1]), rows[1:])
        elif (rows := read_table(file, _is_retinanet_row)) and rows[0][0] == _first_line(file):
            _add_rows(found, documents, file, _COLUMNS, rows)
        elif _names_images(head_of(file).lower()):
            documents.unread[file] = (
                f"{file} names images, but is not read: it has neither the columns {', '.join(_COLUMNS)}, nor those "
                "values in that order from its first line on."
            )
    if not found.records and not found.problems:
        return None
    found.number_classes()
    return found


def _names_images(head: str) -> bool:
    """And is neither VIA's, which has its own reader, nor a model's detections."""
    return any(suffix in head for suffix in IMAGE_SUFFIXES) and not re.search("region_shape_attributes|score", head)


def _first_line(file: Path) -> int:
    """Rows below a header that we do not know may have any columns, such as x, y, width and height."""
    return next((n for n, line in enumerate(head_of(file).splitlines(), start=1) if line.strip(' ,;\t"')), 0)


def _add_rows(
    found: Annotations, documents: Documents, file: Path, columns: list[str], rows: list[tuple[int, list[str]]]
) -> None:
    images: dict[tuple[str, Size], list[Label]] = defaultdict(list)
    for line, row in rows:
        if column_names(row) == columns:  # files were joined
            continue
        cells = dict(zip(columns, row, strict=False))
        try:
            if not cells.keys() >= set(_COLUMNS) or any(row[len(columns) :]) or not cells["filename"]:
                raise ValueError(f"the columns are {', '.join(columns)}")
            height, width = (int(float(cells.get(side) or 0)) for side in ("height", "width"))
            labels = images[cells["filename"], (height, width)]
            if not any(cells[column] for column in _COLUMNS[1:]):  # an image with no objects
                continue
            box = tuple(float(cells[corner]) for corner in _CORNERS)
        except (ValueError, OverflowError) as error:
            raise UserError(f"{file}, line {line}, is not an image with a class and a box: {error}.") from error
        if cells["class"]:
            labels.append(Label(cells["class"], box))
        else:
            found.skip(file, "no label")
    split = documents.split_of(file, by_own_name=True)
    for (name, size), labels in images.items():
        found.add(documents.images, [name], file, split, size, labels)
