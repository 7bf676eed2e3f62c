"""COCO: one JSON file a split."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import msgspec

from deploy_rcnn.data.dataset import Annotations, Label, Record, split_named_in
from deploy_rcnn.data.image_index import ImageIndex
from deploy_rcnn.errors import UserError


class _Image(msgspec.Struct):
    id: int | str
    file_name: str
    height: int | None = None
    width: int | None = None


class _Annotation(msgspec.Struct):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: bool | float | None = None
    area: float | None = None


class _Category(msgspec.Struct):
    id: int
    name: Annotated[str, msgspec.Meta(pattern=r"\S")]
    supercategory: str | None = None


class _Document(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation] = []


def read_coco(root: Path, files: list[Path], images: ImageIndex) -> Annotations | None:
    """Read the COCO files among `files`, if there are any. Their classes are joined by name."""
    files = [file for file in files if file.suffix.lower() == ".json"]
    files = [file for file in files if file.name.startswith("instances")] or files  # not its captions or keypoints
    documents: dict[str, tuple[Path, _Document]] = {}
    for file in files:
        if document := _parse(file):
            split = split_named_in(file.stem, *file.relative_to(root).parent.parts[::-1])
            if split in documents:
                raise UserError(f"{documents[split][0]} and {file} are both COCO files for one split. Give only one.")
            documents[split] = file, document
    if not documents:
        return None
    found = Annotations()
    for split in sorted(documents, key=lambda split: split != "train"):
        file, document = documents[split]
        for category in _classes(document):
            found.categories.setdefault(category.name.strip(), category.id)
        _add_records(found, file, document, split, images)
    return found


def _parse(file: Path) -> _Document | None:
    try:
        content = json.loads(file.read_bytes())
        if isinstance(content, dict) and "images" in content and {"annotations", "categories"} & set(content):
            return msgspec.convert(content, _Document, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{file} is not a valid COCO file: {error}.") from error
    except (ValueError, OSError, RecursionError) as error:
        raise UserError(f"{file} is not readable JSON: {error}. Mend or remove it.") from error
    return None


def _classes(document: _Document) -> list[_Category]:
    """The categories by id, without the unused parent of the others that Roboflow adds."""
    used = {annotation.category_id for annotation in document.annotations}
    classes = [
        category
        for category in document.categories
        if category.id in used
        or not any(other.supercategory == category.name and other is not category for other in document.categories)
        or category.supercategory == category.name
    ]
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
        x, y, width, height = item.bbox
        label = Label(names[item.category_id], (x, y, x + width, y + height), bool(item.iscrowd), item.area)
        labels[str(item.image_id)].append(label)
    found.problems += [
        f"{file} has boxes for image {image_id}, which it does not list: dropped."
        for image_id in labels
        if image_id not in ids
    ]
    for image in document.images:
        try:
            path, size = images.find([image.file_name], file, split), (image.height or 0, image.width or 0)
            found.records.append(Record(file, path, split, size, labels[str(image.id)], str(image.id)))
        except UserError as error:
            found.problems.append(f"{error} The image is left out.")
