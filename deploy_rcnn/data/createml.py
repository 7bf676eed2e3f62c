"""Apple's Create ML: a JSON list of images, with boxes by their centre and size in pixels."""

from typing import Any

import msgspec

from deploy_rcnn.data.documents import Documents, checked
from deploy_rcnn.data.image_index import stem_of
from deploy_rcnn.data.records import Annotations, Label, names_for

# Apple's manual has the second name of each pair. Its app, Roboflow and labelImg have the first.
_IMAGE_KEYS = {"image", "imagefilename"}
_LABEL_KEYS = {"annotations", "annotation"}


class _Coordinates(msgspec.Struct):
    x: float
    y: float
    width: float
    height: float


class _Annotation(msgspec.Struct):
    label: str | int
    coordinates: _Coordinates


class _Image(msgspec.Struct):
    image: str = ""
    imagefilename: str = ""
    annotations: list[_Annotation] = []
    annotation: list[_Annotation] = []


def _is_createml(content: Any) -> bool:
    rows = content if isinstance(content, list) else []
    return any(isinstance(row, dict) and _IMAGE_KEYS & row.keys() and _LABEL_KEYS & row.keys() for row in rows)


def read_createml(documents: Documents) -> Annotations | None:
    files = {file: content for file, content in documents.json.items() if _is_createml(content)}
    if not files:
        return None
    found = Annotations()
    for file, content in files.items():
        for entry in checked(content, list[_Image], file, "Create ML"):
            labels = []
            for item in entry.annotations or entry.annotation:
                x, y, width, height = msgspec.structs.astuple(item.coordinates)
                if label := str(item.label).strip():
                    labels.append(Label(label, (x - width / 2, y - height / 2, x + width / 2, y + height / 2)))
                else:
                    found.skip(file, "no label")
            name = entry.image or entry.imagefilename
            single = len(content) == 1 and stem_of(name) == file.stem  # labelImg writes a file for each image
            names = names_for(file, name) if single else [name]
            found.add(documents.images, names, file, documents.split_of(file, by_own_name=not single), (0, 0), labels)
    found.number_classes()
    return found
