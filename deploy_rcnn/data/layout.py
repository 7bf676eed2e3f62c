"""Recognising what a folder or an annotation file holds."""

import logging
from pathlib import Path

from deploy_rcnn.data.coco import read_coco
from deploy_rcnn.data.dataset import Dataset, assemble
from deploy_rcnn.data.image_index import ImageIndex
from deploy_rcnn.data.voc import read_voc
from deploy_rcnn.errors import UserError, require_file
from deploy_rcnn.preprocess import IMAGE_SUFFIXES, find_images, visible_files

log = logging.getLogger(__name__)

READERS = {"COCO": read_coco, "Pascal VOC": read_voc}
SHOWN_PROBLEMS = 10


def read_dataset(path: Path, images: Path | None = None) -> Dataset:
    """Read a data set's folder, or one annotation file. Its images are in `images`, or else around it."""
    if not path.is_dir():
        require_file(path)
    root, files = (path, visible_files(path)) if path.is_dir() else (path.parent, [path])
    if images is None:
        images = root.absolute().parent if root.absolute().name.lower() == "annotations" else root
    elif not images.is_dir():
        raise UserError(f"{images} is not a folder.")
    index = ImageIndex(images, files if images == path else visible_files(images))
    found = {name: annotations for name, read in READERS.items() if (annotations := read(root, files, index))}
    if not found:
        raise UserError(f"Found no {' or '.join(READERS)} annotations in {path}.")
    if len(found) > 1:
        raise UserError(f"{path} holds both {' and '.join(found)} annotations. Give the file or the folder of one.")
    return assemble(path, *found.values())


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
