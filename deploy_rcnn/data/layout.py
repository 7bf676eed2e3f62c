"""Recognising what a folder or an annotation file holds."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from deploy_rcnn.data.assembly import assemble
from deploy_rcnn.data.box_csv import read_box_csv
from deploy_rcnn.data.coco import read_coco
from deploy_rcnn.data.createml import read_createml
from deploy_rcnn.data.cvat import read_cvat
from deploy_rcnn.data.dataset import Dataset
from deploy_rcnn.data.documents import Documents
from deploy_rcnn.data.image_index import ImageIndex
from deploy_rcnn.data.label_studio import read_label_studio
from deploy_rcnn.data.labelme import read_labelme
from deploy_rcnn.data.records import Annotations
from deploy_rcnn.data.via import read_via
from deploy_rcnn.data.voc import read_voc
from deploy_rcnn.data.yolo import read_yolo
from deploy_rcnn.data.yolo_project import PROJECT_SUFFIXES
from deploy_rcnn.errors import UserError, require_file
from deploy_rcnn.folders import IMAGE_SUFFIXES, find_images, visible_files
from deploy_rcnn.process import without_garbage_collection

log = logging.getLogger(__name__)

# Folders often hold a conversion beside the original, and then the first row's formats are taken.
READERS: tuple[dict[str, Callable[[Documents], Annotations | None]], ...] = (
    {"COCO": read_coco, "Pascal VOC": read_voc},
    {"CVAT": read_cvat, "labelme": read_labelme, "Label Studio": read_label_studio},
    {"YOLO": read_yolo},
    {"VIA": read_via, "Create ML": read_createml},
    {"CSV": read_box_csv},
)
SHOWN_PROBLEMS = 10


class NoAnnotations(UserError):
    """There may be images, but nothing labels them."""


@without_garbage_collection()  # a large file is millions of objects with no cycles, to be searched again and again
def read_dataset(path: Path, images: Path | None = None) -> Dataset:
    """Read a data set's folder, or one annotation file. Its images are in `images`, or else around it."""
    if not path.is_dir():
        require_file(path)
    root = path if path.is_dir() else path.parent
    if images is None:
        images = root.absolute().parent if root.absolute().name.lower() in ("annotations", "labels") else root
    elif not images.is_dir():
        raise UserError(f"{images} is not a folder.")
    files = _files_meant_by(path)
    documents = Documents(root, files, ImageIndex(images, files if images == path else visible_files(images)))
    unlabelled = None  # such as a list of YOLO's classes, beside labels in a later format
    for rank, readers in enumerate(READERS):
        found = {name: annotations for name, read in readers.items() if (annotations := read(documents))}
        if len(found) > 1:
            raise UserError(f"{path} holds both {' and '.join(found)} annotations. Give the file or the folder of one.")
        for name, annotations in found.items():
            if any(record.labels for record in annotations.records):
                annotations.problems += _passed_over(documents, rank, name, annotations)
                annotations.problems += [*documents.unread.values(), *(unlabelled[1].problems if unlabelled else ())]
                return assemble(path, name, annotations)
            unlabelled = unlabelled or (name, annotations)
    if unlabelled:
        return assemble(path, *unlabelled)
    names = [name for readers in READERS for name in readers]
    summary = f"Found no {', '.join(names[:-1])} or {names[-1]} annotations in {path}."
    raise NoAnnotations(" ".join([summary, *list(documents.unread.values())[:1]]))


def _passed_over(documents: Documents, rank: int, taken: str, annotations: Annotations) -> Iterator[str]:
    """Names the images that only a later format labels."""
    used = {record.image for record in annotations.records}
    if not (unused := set(documents.images) - used):
        return
    done = {image.stem for image in used} - {image.stem for image in unused}
    documents.files = [file for file in documents.files if file.stem not in done]
    for name, read in (pair for readers in READERS[rank + 1 :] for pair in readers.items()):
        with suppress(UserError):  # a fault in files that are not used stops nothing
            other = read(documents) or Annotations()
            if missed := [record for record in other.records if record.labels and record.image in unused]:
                yield (
                    f"{len(missed)} images, such as {missed[0].image}, are labelled only in {name} format "
                    f"({missed[0].source}): left out. Convert those labels to {taken}."
                )


def _files_meant_by(path: Path) -> list[Path]:
    if path.is_dir():
        return visible_files(path)
    if not path.name.lower().endswith(PROJECT_SUFFIXES):
        return [path]
    # A YOLO project file stands for the text files round it.
    return [path, *(x for x in visible_files(path.parent) if x != path and x.suffix.lower() in (".txt", ".names"))]


def log_problems(dataset: Dataset) -> None:
    for problem in dataset.problems[:SHOWN_PROBLEMS]:
        log.warning(problem)
    if (more := len(dataset.problems) - SHOWN_PROBLEMS) > 0:
        log.warning("There are %d more problems. `deploy-rcnn data %s` lists them all.", more, dataset.path)


def find_unlabelled(path: Path, images: Path | None = None) -> list[Path]:
    """The images of a folder, or those that an annotation file names, for jobs that need no labels."""
    if images is None and (path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES):
        return find_images(path)
    return [sample.image for sample in read_dataset(path, images).samples]
