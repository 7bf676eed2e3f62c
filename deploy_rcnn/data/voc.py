"""Pascal VOC: one XML file an image, with splits in ImageSets/Main or in the names of folders."""

from pathlib import Path
from xml.etree import ElementTree

from deploy_rcnn.data.dataset import UNSPLIT, Annotations, Label, Record, split_named_in
from deploy_rcnn.data.image_index import ImageIndex
from deploy_rcnn.errors import UserError
from deploy_rcnn.preprocess import IMAGE_SUFFIXES

_LISTS = {"train", "val", "valid", "validation", "test", "trainval"}


def read_voc(root: Path, files: list[Path], images: ImageIndex) -> Annotations | None:
    """Read the VOC annotations among `files`, if there are any. Coordinates are taken as written."""
    documents = {file: _parse(file) for file in files if file.suffix.lower() == ".xml"}
    documents = {file: document for file, document in documents.items() if document.tag == "annotation"}
    if not documents:
        return None
    found, listed = Annotations(), _listed_splits(files)
    for file, document in documents.items():
        labels = [_label(element, file) for element in document.iterfind("object")]
        size = (_side(document, "height"), _side(document, "width"))
        by_folder = split_named_in(*file.relative_to(root).parent.parts[::-1])
        for split in listed.get((file.parent.parent, file.stem), [by_folder]):
            try:
                # Renaming a pair of files leaves <filename> stale, so the annotation's own name comes first.
                names = [file.stem, document.findtext("filename", "").strip()]
                if Path(names[1]).stem == file.stem:
                    names.reverse()
                found.records.append(Record(file, images.find(names, file, split), split, size, labels, file.stem))
            except UserError as error:
                found.problems.append(f"{error} The image is left out.")
    annotated = {(file.parent.parent, file.stem) for file in documents}
    found.problems += [
        f"{folder / 'ImageSets'} lists {stem}, which has no XML file. The image is left out."
        for folder, stem in listed
        if (folder, stem) not in annotated
    ]
    names = sorted({label.name for record in found.records for label in record.labels})
    found.categories = {name: number for number, name in enumerate(names, start=1)}
    return found


def _parse(file: Path) -> ElementTree.Element:
    try:
        return ElementTree.parse(file).getroot()
    except (ElementTree.ParseError, OSError, ValueError, LookupError) as error:
        raise UserError(f"{file} is not readable XML: {error}. Mend or remove it.") from error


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
    try:
        return Label(name, tuple(map(float, corners)))
    except ValueError as error:
        raise UserError(f"{file}: the <bndbox> of a {name} needs four numbers, and has {corners}.") from error


def _listed_splits(files: list[Path]) -> dict[tuple[Path, str], list[str]]:
    """The splits of each (VOC folder, image name) that ImageSets/Main lists."""
    splits: dict[tuple[Path, str], list[str]] = {}
    for file in files:
        if [part.lower() for part in file.parts[-3:-1]] == ["imagesets", "main"] and file.stem.lower() in _LISTS:
            try:
                lines = file.read_text(encoding="utf-8-sig").splitlines()
            except (UnicodeError, OSError) as error:
                raise UserError(f"Cannot read {file} as UTF-8 text: {error}") from error
            for line in dict.fromkeys(filter(None, map(str.strip, lines))):
                stem = Path(line).stem if Path(line).suffix.lower() in IMAGE_SUFFIXES else line
                splits.setdefault((file.parents[2], stem), []).append(split_named_in(file.stem))
    # trainval.txt names no one split: it only adds, as training images, those that no other list has.
    return {key: [name for name in names if name != UNSPLIT] or ["train"] for key, names in splits.items()}
