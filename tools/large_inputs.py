"""Data sets and models of any size, for timing."""

import json
from collections.abc import Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from deploy_rcnn.data import Dataset
from deploy_rcnn.description import Description
from deploy_rcnn.model.checkpoint import save_checkpoint
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.preprocess import load_image, prepare
from deploy_rcnn.presets import PRESETS
from deploy_rcnn.runtime.pipeline import padded
from deploy_rcnn.video import video_writer
from tools.liven import liven

COCO_IMAGES = 120_000
COCO_BOXES = 860_000
COCO_CLASSES = 80


def _write_coco(folder: Path, sources: Sequence[Path], annotations: list[dict], classes: Sequence[str]) -> Path:
    """The images are links."""
    folder.mkdir(parents=True)
    for number, source in enumerate(sources):
        (folder / f"{number}.jpg").symlink_to(source.absolute())
    images = [{"id": number, "file_name": f"{number}.jpg"} for number in range(len(sources))]
    categories = [{"id": number, "name": name} for number, name in enumerate(classes)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "labels.json").write_text(json.dumps(document))
    return folder


def repeated(folder: Path, dataset: Dataset, images: int) -> Path:
    samples = list(islice(cycle(dataset.samples), images))
    annotations = [
        {"image_id": number, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for number, sample in enumerate(samples)
        for (x1, y1, x2, y2), label in zip(sample.boxes.tolist(), sample.labels.tolist(), strict=True)
    ]
    return _write_coco(folder, [sample.image for sample in samples], annotations, dataset.classes)


def with_random_boxes(folder: Path, images: Sequence[Path], boxes: int, classes: int) -> Path:
    """`boxes` in all, each with a polygon of 12 points. The images have at least 480 pixels a side."""
    rng = np.random.default_rng(0)
    outline = rng.uniform(0, 480, 24).round(2).tolist()
    places = rng.uniform(8, 240, (boxes, 4)).round(2).tolist()
    labels = rng.integers(classes, size=boxes).tolist()
    annotations = [
        {"id": n, "image_id": n % len(images), "category_id": labels[n], "bbox": places[n], "segmentation": [outline]}
        for n in range(boxes)
    ]
    return _write_coco(folder, images, annotations, list(map(str, range(classes))))


def like_coco(folder: Path, share: float) -> Path:
    """A share of COCO's training set."""
    Image.new("RGB", (640, 480)).save(blank := folder.with_suffix(".jpg"))
    return with_random_boxes(folder, [blank] * int(share * COCO_IMAGES), int(share * COCO_BOXES), COCO_CLASSES)


def photographs(folder: Path, dataset: Dataset, count: int) -> Path:
    """Of 12 megapixels."""
    folder.mkdir(parents=True)
    for number, sample in enumerate(dataset.samples[:count]):
        load_image(sample.image).resize((4000, 3000)).save(folder / f"{number}.jpg", quality=90)
    return folder


def film(path: Path, dataset: Dataset, frames: int) -> Path:
    with video_writer(path, 25, (480, 640)) as add:
        for sample in islice(cycle(dataset.samples), frames):
            add(np.asarray(load_image(sample.image).resize((640, 480))))
    return path


def lively_model(preset: str, classes: int, image: Path) -> FasterRCNN:
    """Random weights that give many detections."""
    torch.manual_seed(0)
    config = PRESETS[preset].config
    model = FasterRCNN(Description.numbered(config, classes)).eval()
    return liven(model, partial(model, *map(torch.tensor, padded([prepare(image, config.resize.scaled(0.5))]))))


def lively_checkpoint(path: Path, preset: str, classes: int, image: Path) -> Path:
    save_checkpoint(lively_model(preset, classes, image), path)
    return path
