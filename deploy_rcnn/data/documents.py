"""The files of a data set, each parsed once for all the readers."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import msgspec
from defusedxml import DefusedXmlException, ElementTree

from deploy_rcnn.data.image_index import ImageIndex
from deploy_rcnn.data.splits import split_named_in
from deploy_rcnn.errors import UserError
from deploy_rcnn.text_files import MAX_JSON_BYTES, MAX_XML_BYTES, read_limited


class Documents:
    def __init__(self, root: Path, files: list[Path], images: ImageIndex) -> None:
        self.root = root
        self.files = files
        self.images = images

    def named(self, *suffixes: str) -> list[Path]:
        return [file for file in self.files if file.name.lower().endswith(suffixes)]

    def split_of(self, file: Path, by_own_name: bool = False) -> str:
        """By the names of its folders, the nearest first. An image's own name says nothing."""
        folders = file.relative_to(self.root).parent.parts[::-1] if file.is_relative_to(self.root) else ()
        return split_named_in(file.stem if by_own_name else "", *folders)

    @cached_property
    def json(self) -> dict[Path, Any]:
        files = self.named(".json")
        instances = [file for file in files if file.name.startswith("instances")]  # and not COCO's captions
        return {file: read_json(file) for file in instances or files}

    @cached_property
    def xml(self) -> dict[Path, Element]:
        return {file: _read_xml(file) for file in self.named(".xml")}


def _lighter(item: dict[str, Any]) -> dict[str, Any]:
    """Outlines and embedded pictures are most of a file, and go as it is read."""
    item.pop("imageData", None)
    outline = item.pop("segmentation", None)
    if outline and not item.get("bbox") and isinstance(outline, list):
        item["outline"] = outline
    return item


def read_json(file: Path) -> Any:
    try:
        return json.loads(read_limited(file, MAX_JSON_BYTES), object_hook=_lighter)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not readable JSON: {error}. Mend or remove it.") from error


def checked(content: Any, kind: Any, file: Path, format_name: str) -> Any:
    try:
        return msgspec.convert(content, kind, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{file} is not a valid {format_name} file: {error}.") from error


def _read_xml(file: Path) -> Element:
    try:
        return ElementTree.fromstring(read_limited(file, MAX_XML_BYTES))
    except DefusedXmlException as error:
        raise UserError(f"{file} declares an XML entity, and those are never expanded.") from error
    except (ParseError, ValueError, LookupError) as error:
        raise UserError(f"{file} is not readable XML: {error}. Mend or remove it.") from error
