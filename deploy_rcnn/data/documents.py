"""The files of a data set, each parsed once for all the readers."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import msgspec
from defusedxml import DefusedXmlException, ElementTree

from deploy_rcnn.data.image_index import ImageIndex
from deploy_rcnn.data.splits import UNSPLIT, Folder, folder_splits, split_named_in
from deploy_rcnn.errors import UserError
from deploy_rcnn.text_files import MAX_JSON_BYTES, MAX_XML_BYTES, not_utf8, read_limited

# COCO's files for other tasks, which repeat the images of the `instances` files beside them.
_OTHER_TASKS = ("captions", "image_info", "panoptic", "person_keypoints", "stuff")
_DECLARED_ENCODING = re.compile(rb"<\?xml[^>]*encoding=[\"']([\w.-]+)")


def is_instances(file: Path) -> bool:
    return file.name.startswith("instances")


class Documents:
    def __init__(self, root: Path, files: list[Path], images: ImageIndex) -> None:
        self.root = root
        self.files = files
        self.images = images
        self.unread: dict[Path, str] = {}  # files that may hold labels, each with why it was passed over
        self._has_instances = any(map(is_instances, self.named(".json")))
        inner: dict[Path, Folder] = {
            folder: folder.relative_to(root).parts if folder.is_relative_to(root) else ()
            for folder in {file.parent for file in files}
        }
        splits = folder_splits(inner.values())
        self._splits = {folder: splits[parts] for folder, parts in inner.items()}

    def named(self, *suffixes: str) -> list[Path]:
        return [file for file in self.files if file.name.lower().endswith(suffixes)]

    def split_of(self, file: Path, by_own_name: bool = False) -> str:
        """By the names of its folders. A file that is named after its image says nothing by its own name."""
        if by_own_name and (split := split_named_in(file.stem)) != UNSPLIT:
            return split
        return self._splits[file.parent]

    @contextmanager
    def reading(self, file: Path) -> Iterator[None]:
        """Beside COCO's `instances` files, a fault in another JSON file is named and stops nothing."""
        try:
            yield
        except UserError as error:
            if is_instances(file) or not self._has_instances:
                raise
            self.unread[file] = f"{error} It is not read."

    @cached_property
    def json(self) -> dict[Path, Any]:
        contents = {}
        for file in self.named(".json"):
            if not (self._has_instances and file.name.startswith(_OTHER_TASKS)):
                with self.reading(file):
                    contents[file] = read_json(file)
        return contents

    @cached_property
    def xml(self) -> dict[Path, Element]:
        return {file: _read_xml(file) for file in self.named(".xml")}


def _lighter(item: dict[str, Any]) -> dict[str, Any]:
    """Outlines and embedded pictures are most of a file, and go as it is read."""
    item.pop("imageData", None)
    outline = item.pop("segmentation", None)
    if outline and not item.get("bbox") and isinstance(outline, list):
        item["outline"] = outline
    if outline:  # its box is already upright, whatever `rotation` CVAT gives
        item.pop("attributes", None)
    return item


def read_json(file: Path) -> Any:
    try:
        return json.loads(read_limited(file, MAX_JSON_BYTES), object_hook=_lighter)
    except UnicodeError as error:
        raise not_utf8(file, error) from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not readable JSON: {error}. Mend or remove it.") from error


def checked(content: Any, kind: Any, file: Path, format_name: str) -> Any:
    try:
        return msgspec.convert(content, kind, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{file} is not a valid {format_name} file: {error}.") from error


def _read_xml(file: Path) -> Element:
    content = read_limited(file, MAX_XML_BYTES)
    declared = _DECLARED_ENCODING.match(content)  # the parser itself knows no multi-byte encoding but Unicode's
    try:
        return ElementTree.fromstring(content.decode(declared[1].decode()) if declared else content)
    except UnicodeError as error:
        raise not_utf8(file, error) from error
    except DefusedXmlException as error:
        raise UserError(f"{file} declares an XML entity, and those are never expanded.") from error
    except (ParseError, ValueError, LookupError) as error:
        raise UserError(f"{file} is not readable XML: {error}. Mend it, save it as UTF-8, or remove it.") from error
