"""labelme: one JSON file an image."""

import math
from collections import defaultdict

import msgspec

from deploy_rcnn.data import outlines
from deploy_rcnn.data.documents import Documents, checked
from deploy_rcnn.data.records import Annotations, Label, names_for

_AREAS = ("rectangle", "polygon", "mask", "rotation", "oriented_rectangle")
_NOT_CLASSES = ("__ignore__", "_background_")


class _Shape(msgspec.Struct):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | str | None = None


class _Document(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str | None = None
    image_height: int | None = None
    image_width: int | None = None


def read_labelme(documents: Documents) -> Annotations | None:
    files = {file: x for file, x in documents.json.items() if isinstance(x, dict) and "shapes" in x}
    if not files:
        return None
    found = Annotations()
    for file, content in files.items():
        document: _Document = checked(content, _Document, file, "labelme")
        objects: dict[tuple, list] = defaultdict(list)
        for number, shape in enumerate(document.shapes):
            name = str(shape.label).strip()
            kind = shape.shape_type or "polygon"
            points = shape.points
            if kind == "circle" and len(points) == 2:
                points = outlines.paired(outlines.ellipse(*points[0], *[math.dist(*points)] * 2))  # type: ignore[assignment]
            elif kind not in _AREAS or not points:
                found.skip(file, kind)
                continue
            # The polygons of one group are the parts of one object.
            whole = ("group", shape.group_id) if kind == "polygon" and shape.group_id is not None else number
            if not name:
                found.skip(file, "no label")
            elif name not in _NOT_CLASSES:
                objects[name, whole] += points
        labels = [Label(name, outlines.around(points)) for (name, _), points in objects.items()]
        size = (document.image_height or 0, document.image_width or 0)
        found.add(
            documents.images, names_for(file, document.image_path or ""), file, documents.split_of(file), size, labels
        )
    found.number_classes()
    return found
