"""Pascal VOC: one XML file an image, with splits in ImageSets/Main or in the names of folders."""

import re
from pathlib import Path
from xml.etree import ElementTree

from deploy_rcnn.data import outlines
from deploy_rcnn.data.documents import Documents
from deploy_rcnn.data.image_index import stem_of
from deploy_rcnn.data.records import Annotations, Label, names_for
from deploy_rcnn.data.splits import UNSPLIT, split_named_in
from deploy_rcnn.errors import UserError
from deploy_rcnn.text_files import read_lines

_LISTS = {"train", "val", "valid", "validation", "test", "trainval"}


def read_voc(files: Documents) -> Annotations | None:
    """Coordinates are taken as written."""
    documents = {file: document for file, document in files.xml.items() if document.tag == "annotation"}
    if not documents:
        return None
    found = Annotations()
    listed = _listed_splits(files.named(".txt"))
    with_training = {folder for (folder, _), splits in listed.items() if "train" in splits}
    unlisted = []
    for file, document in documents.items():
        labels = [_label(element, file) for element in document.iterfind("object")]
        size = (_side(document, "height"), _side(document, "width"))
        names = names_for(file, document.findtext("filename", ""))
        splits = listed.get((file.parent.parent, file.stem))
        if not splits and file.parent.parent in with_training:
            unlisted.append(file)
        elif (record := found.add(files.images, names, file, files.split_of(file), size, labels, file.stem)) and splits:
            found.records[-1:] = [record._replace(split=split) for split in splits]
    if unlisted:
        found.problems.append(
            f"ImageSets/Main does not list {len(unlisted)} labelled images, such as {unlisted[0]}: left out."
        )
    annotated = {(file.parent.parent, file.stem) for file in documents}
    found.problems += [
        f"{folder / 'ImageSets'} lists {stem}, which has no XML file. The image is left out."
        for folder, stem in listed
        if (folder, stem) not in annotated
    ]
    found.number_classes()
    return found


def _side(document: ElementTree.Element, name: str) -> int:
    try:
        return int(float(document.findtext(f"size/{name}", "0")))
    except (ValueError, OverflowError):
        return 0


def _label(element: ElementTree.Element, file: Path) -> Label:
    name = element.findtext("name", "").strip()
    if not name:
        raise UserError(f"{file} has an <object> with no <name>.")
    corners = [element.findtext(f"bndbox/{corner}", "") for corner in ("xmin", "ymin", "xmax", "ymax")]
    rotation = element.findtext("attributes/attribute[name='rotation']/value", "").strip()  # CVAT's
    degrees = float(rotation) if re.fullmatch(r"-?\d+(\.\d*)?", rotation) else 0
    try:
        return Label(name, outlines.turned(tuple(map(float, corners)), degrees))
    except ValueError as error:
        raise UserError(f"{file}: the <bndbox> of a {name} needs four numbers, and has {corners}.") from error


def _listed_splits(files: list[Path]) -> dict[tuple[Path, str], list[str]]:
    """The splits of each (VOC folder, image name) that ImageSets/Main lists."""
    splits: dict[tuple[Path, str], list[str]] = {}
    for file in files:
        if [part.lower() for part in file.parts[-3:-1]] == ["imagesets", "main"] and file.stem.lower() in _LISTS:
            for stem in dict.fromkeys(map(stem_of, read_lines(file))):
                splits.setdefault((file.parents[2], stem), []).append(split_named_in(file.stem))
    # trainval.txt names no one split: it only adds, as training images, those that no other list has.
    return {key: [name for name in names if name != UNSPLIT] or ["train"] for key, names in splits.items()}
