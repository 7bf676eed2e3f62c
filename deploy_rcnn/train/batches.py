"""From samples to augmented, padded batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from deploy_rcnn.config import Resize
from deploy_rcnn.data import Sample
from deploy_rcnn.prefetch import prefetch
from deploy_rcnn.preprocess import load_image, pad_batch
from deploy_rcnn.train.targets import Truth

MAX_ZOOM = 1.25  # in, with a crop; or out
MIN_VISIBLE = 0.3  # a box that the crop leaves less of is dropped


@dataclass(frozen=True)
class Batch:
    images: Tensor
    image_sizes: Tensor
    truth: Truth
    files: list[Path]


def augment(sample: Sample, resize: Resize, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pixels, boxes and labels after a random zoom and mirror. The result is never larger than at inference."""
    original, target = np.array(sample.size[::-1]), np.array(resize.resized(sample.size)[::-1])  # width first
    zoom = MAX_ZOOM ** rng.uniform(-1, 1)
    window = original / max(zoom, 1)
    corner = rng.uniform(size=2) * (original - window)
    size = np.maximum(np.rint(target * min(zoom, 1)), 1).astype(int)
    region = (*corner, *np.minimum(corner + window, original))
    pixels = np.asarray(load_image(sample.image).resize(tuple(size), Image.Resampling.BILINEAR, region))

    whole = (sample.boxes.reshape(-1, 2, 2) - corner) * (size / window)  # [box, corner, x and y]
    boxes = whole.clip(0, size)
    visible = np.diff(boxes, axis=1).prod(2)[:, 0] / np.diff(whole, axis=1).prod(2)[:, 0]
    if rng.random() < 0.5:
        pixels = pixels[:, ::-1]
        boxes[:, :, 0] = size[0] - boxes[:, ::-1, 0]
    kept = (visible >= MIN_VISIBLE) & ~sample.crowd
    return pixels, boxes[kept].reshape(-1, 4), sample.labels[kept]


def make_batch(job: tuple[Sequence[Sample], np.random.Generator], resize: Resize) -> Batch:
    samples, rng = job
    pixels, boxes, labels = zip(*(augment(sample, resize, rng) for sample in samples), strict=True)
    images, sizes = pad_batch(pixels, resize.padded((max(x.shape[0] for x in pixels), max(x.shape[1] for x in pixels))))
    most = max(1, *map(len, labels))
    truth = Truth(torch.zeros(len(samples), most, 4), torch.full((len(samples), most), -1))
    for row, (own_boxes, own_labels) in enumerate(zip(boxes, labels, strict=True)):
        truth.boxes[row, : len(own_boxes)] = torch.from_numpy(own_boxes)
        truth.labels[row, : len(own_labels)] = torch.from_numpy(own_labels)
    return Batch(torch.from_numpy(images), torch.from_numpy(sizes), truth, [sample.image for sample in samples])


def epoch_order(samples: Sequence[Sample], batch_size: int, rng: np.random.Generator) -> list[list[Sample]]:
    """Every sample once. Wide and upright images go into different batches, which then need less padding."""
    shuffled = sorted((samples[i] for i in rng.permutation(len(samples))), key=lambda s: s.size[0] > s.size[1])
    batches = [shuffled[start : start + batch_size] for start in range(0, len(shuffled), batch_size)]
    return [batches[i] for i in rng.permutation(len(batches))]


def endless_batches(samples: Sequence[Sample], resize: Resize, batch_size: int, seed: int) -> Iterator[Batch]:
    """Each batch has a random stream of its own, so the threads' timing does not matter."""
    jobs = (
        (members, np.random.default_rng([seed, epoch, step + 1]))
        for epoch in count()
        for step, members in enumerate(epoch_order(samples, batch_size, np.random.default_rng([seed, epoch])))
    )
    return prefetch(partial(make_batch, resize=resize), jobs)
