"""YOLO: a text file of boxes beside each image or in a parallel folder, in shares of the image's size."""

from pathlib import Path

from deploy_rcnn.data import outlines
from deploy_rcnn.data.documents import Documents
from deploy_rcnn.data.image_index import AmbiguousName
from deploy_rcnn.data.namesakes import find_strays
from deploy_rcnn.data.records import Annotations, Label, Record
from deploy_rcnn.data.yolo_project import NAME_LISTS, Project, read_project
from deploy_rcnn.errors import UserError
from deploy_rcnn.text_files import read_lines

MOST_A_SHARE = 2.0  # a coordinate past this is no share of the image, even of a box that sticks out


def read_yolo(documents: Documents) -> Annotations | None:
    found = Annotations()
    project = read_project(documents, found.problems)
    documents = project.documents
    by_image, ambiguous = _label_files(project, found.problems)
    if not project.names and not any(map(_holds_boxes, by_image.values())):
        return None

    # An image with no file of its own is background, but only among images that have one.
    folders = {image.parent for image in by_image}
    splits = project.splits or {x: documents.images.split_of(x) for x in documents.images if x.parent in folders}
    if unlisted := [image for image in by_image if image not in splits]:
        found.problems.append(f"No split lists {len(unlisted)} labelled images, such as {unlisted[0]}: left out.")
    for image, split in splits.items():
        if image not in by_image and image.stem in ambiguous:  # it may have boxes, so it is no background
            continue
        labels = _labels(by_image[image], project) if image in by_image else []
        found.records.append(
            Record(by_image.get(image, image), image, split, (0, 0), labels, image.stem, in_shares=True)
        )
    names = project.names
    if not names:
        found.problems.append(f"{documents.root} has no data.yaml or obj.names, so classes are named by their numbers.")
        names = {number: str(number) for number in sorted({int(x.name) for r in found.records for x in r.labels})}
    found.categories = {name: number for number, name in names.items()}
    return found


def _label_files(project: Project, problems: list[str]) -> tuple[dict[Path, Path], set[str]]:
    """By their images; and the stems of those that fit several."""
    documents = project.documents
    matches, reasons, ambiguous = [], {}, set()
    for file in documents.named(".txt"):
        if file.name.lower() in NAME_LISTS or file in project.lists:
            continue
        try:
            matches.append(documents.images.find([file.stem], file, documents.split_of(file)))
        except UserError as error:
            reasons[file] = str(error)
            if isinstance(error, AmbiguousName):
                ambiguous.add(file.stem)
    reasons |= {match.source: reason for match, reason in find_strays(matches).items()}
    problems += [f"{reason} Its boxes are left out." for file, reason in reasons.items() if _holds_boxes(file)]
    by_image: dict[Path, Path] = {}
    for image, file, *_ in matches:
        if file not in reasons and by_image.setdefault(image, file) != file:
            raise UserError(f"{by_image[image]} and {file} both label {image}. Give the folder of one.")
    return by_image, ambiguous


def _holds_boxes(file: Path) -> bool:
    try:
        return len([float(word) for word in read_lines(file)[0].split()]) >= 5
    except (UserError, IndexError, ValueError):
        return False


def _labels(file: Path, project: Project) -> list[Label]:
    labels = []
    for line in read_lines(file):
        try:
            number, *values = map(float, line.split())
        except ValueError:
            number, values = 0, []
        if len(values) in (4, 5) or (project.keypoints and len(values) > 4):  # a fifth is a score
            x, y, width, height = values[:4]
            box: tuple[float, ...] = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        elif len(values) >= 6 and len(values) % 2 == 0:
            box = outlines.around(outlines.paired(values))
        else:
            raise UserError(f"{file}: the row '{line[:80]}' is not a class number with a box or a polygon.")
        if max(box) > MOST_A_SHARE:
            raise UserError(f"{file}: the row '{line[:80]}' is not in shares of the image, from 0 to 1.")
        if not number.is_integer() or number < 0 or (project.names and number not in project.names):
            raise UserError(
                f"{file}: the class {number:g} is not among the {len(project.names)} named, which count from 0."
            )
        labels.append(Label(project.names.get(int(number), str(int(number))), box))
    return labels
