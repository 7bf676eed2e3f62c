"""COCO: a JSON file, or several, for each split."""

from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path
from typing import Annotated, Any

import msgspec

from deploy_rcnn.data import outlines
from deploy_rcnn.data.documents import Documents, checked, is_instances
from deploy_rcnn.data.image_index import ImageIndex
from deploy_rcnn.data.records import Annotations, Label, Record
from deploy_rcnn.errors import UserError


class _Image(msgspec.Struct):
    id: int | str
    file_name: str
    height: int | None = None
    width: int | None = None


class _Annotation(msgspec.Struct):
    image_id: int | str
    category_id: int
    bbox: tuple[float, ...] | None = None
    outline: tuple[list[float], ...] = ()  # the polygons, kept only where there is no box
    iscrowd: bool | float | None = None
    area: float | None = None
    attributes: Any = None  # CVAT's


class _Category(msgspec.Struct):
    id: int
    name: Annotated[str, msgspec.Meta(pattern=r"\S")]
    supercategory: str | None = None


class _Document(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation] = []


def read_coco(files: Documents) -> Annotations | None:
    """The classes of several files are joined by name."""
    documents: list[tuple[str, Path, _Document]] = []
    for file, content in list(files.json.items()):
        if isinstance(content, dict) and "images" in content and {"annotations", "categories"} & set(content):
            split = files.split_of(file, by_own_name=True)
            with files.reading(file):
                documents.append((split, file, checked(files.json.pop(file), _Document, file, "COCO")))
            content.clear()
    if not documents:
        return None
    found = Annotations()
    documents.sort(key=lambda x: (x[0] != "train", x[0], not is_instances(x[1])))
    for split, file, document in documents:
        for category in _classes(document):
            found.categories.setdefault(category.name.strip(), category.id)
        _add_records(found, file, document, split, files.images)
        found.split_ids[split] = {x.name.strip(): x.id for x in document.categories} | found.split_ids.get(split, {})
    _refuse_two_versions(found.records)
    return found


def _refuse_two_versions(records: list[Record]) -> None:
    """Of two files that label the same images of a split, nothing tells which is the later."""
    seen: dict[Hashable, Record] = {}
    for record in records:
        first = seen.setdefault((record.image, record.split, record.match and record.match.fit), record)
        rivals = first.source != record.source and is_instances(first.source) == is_instances(record.source)
        if rivals and first.labels != record.labels:
            raise UserError(f"{first.source} and {record.source} both label {record.image}. Give only one.")


def _classes(document: _Document) -> list[_Category]:
    """The categories by id, without the unused parent of the others that Roboflow adds."""
    used = {annotation.category_id for annotation in document.annotations}
    parents = {category.supercategory for category in document.categories}
    classes = (x for x in document.categories if x.id in used or x.name not in parents or x.supercategory == x.name)
    return sorted(classes, key=lambda category: category.id)


def _add_records(found: Annotations, file: Path, document: _Document, split: str, images: ImageIndex) -> None:
    names = {category.id: category.name.strip() for category in document.categories}
    ids = {str(image.id) for image in document.images}
    if len(ids) < len(document.images) or len(names) < len(document.categories):
        raise UserError(f"{file} gives one id to two images or two categories, so its annotations are ambiguous.")
    labels = defaultdict(list)
    for item in document.annotations:
        if item.category_id not in names:
            raise UserError(f"{file} has an annotation of category {item.category_id}, which it does not list.")
        label = Label(names[item.category_id], _box(item, file), bool(item.iscrowd), item.area)
        labels[str(item.image_id)].append(label)
    found.problems += [
        f"{file} has boxes for image {image_id}, which it does not list: dropped."
        for image_id in labels
        if image_id not in ids
    ]
    for image in document.images:
        size = (image.height or 0, image.width or 0)
        found.add(images, [image.file_name], file, split, size, labels[str(image.id)], image.id)


def _box(item: _Annotation, file: Path) -> tuple[float, ...]:
    if item.bbox and len(item.bbox) == 4:
        x, y, width, height = item.bbox
        degrees = item.attributes.get("rotation") if isinstance(item.attributes, dict) else None
        return outlines.turned((x, y, x + width, y + height), degrees if isinstance(degrees, int | float) else 0)
    if not item.bbox and any(item.outline) and not any(len(polygon) % 2 for polygon in item.outline):
        return outlines.around(point for polygon in item.outline for point in outlines.paired(polygon))
    raise UserError(
        f"{file} is not a valid COCO file: an annotation of image {item.image_id} has no bbox of 4 numbers."
    )
