"""From samples to augmented, padded batches."""

import logging
import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from deploy_rcnn.config import Resize
from deploy_rcnn.data import Sample
from deploy_rcnn.errors import UserError
from deploy_rcnn.prefetch import prefetch
from deploy_rcnn.preprocess import pad_batch, prepare
from deploy_rcnn.train.settings import Settings
from deploy_rcnn.train.targets import Truth

log = logging.getLogger(__name__)

MIN_VISIBLE = 0.3  # a box that the crop leaves less of is dropped
CACHED_BYTES = 2 * 10**9


@dataclass(frozen=True)
class Batch:
    images: Tensor
    image_sizes: Tensor
    truth: Truth
    files: list[Path]


def augment(
    pixels: np.ndarray, sample: Sample, settings: Settings, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pixels, boxes and labels, from an image that is resized as for inference. The result is never larger."""
    full = np.array(pixels.shape[1::-1])  # width first
    zoomed = np.maximum(np.rint(full * (settings.zoom or 1) ** rng.uniform(-1, 1)), 1).astype(int)
    size = np.minimum(zoomed, full)
    left, top = corner = rng.integers(zoomed - size + 1)
    pixels = cv2.resize(pixels, zoomed.tolist())[top : top + size[1], left : left + size[0]]

    whole = sample.boxes.reshape(-1, 2, 2) * (zoomed / sample.size[::-1]) - corner  # [box, corner, x and y]
    boxes = whole.clip(0, size)
    visible = np.diff(boxes, axis=1).prod(2)[:, 0] / np.diff(whole, axis=1).prod(2)[:, 0]
    for axis, wanted in enumerate((settings.mirror, settings.flip)):
        if wanted and rng.random() < 0.5:
            pixels = cv2.flip(pixels, 1 - axis)
            boxes[:, :, axis] = size[axis] - boxes[:, ::-1, axis]
    if colour := settings.colour:
        gains = 1 + colour * (0.7 * rng.uniform(-1, 1) + 0.3 * rng.uniform(-1, 1, 3))
        pixels = cv2.LUT(pixels, (np.arange(256)[:, None, None] * gains).round().clip(0, 255).astype(np.uint8))
    kept = (visible >= MIN_VISIBLE) & ~sample.crowd & (np.diff(boxes.astype(np.float32), axis=1) > 0).all((1, 2))
    return pixels, boxes[kept].reshape(-1, 4), sample.labels[kept]


class Loader:
    """Each batch has a random stream of its own, so neither the threads' timing nor a resume changes it."""

    def __init__(
        self, samples: Sequence[Sample], resize: Resize, settings: Settings, rank: int = 0, processes: int = 1
    ) -> None:
        assert settings.batch_size
        self.samples = samples
        self.resize = resize
        self.settings = settings
        self.rank = rank
        self.processes = processes
        self.together = settings.batch_size * processes
        self.steps_an_epoch = math.ceil(len(samples) / self.together)
        self._resized: dict[Path, np.ndarray] = {}
        self._room = CACHED_BYTES

    def from_step(self, step: int, pinned: bool = False) -> Generator[Batch, None, None]:
        """Without end."""
        seed = self.settings.seed or 0
        first, skipped = divmod(step, self.steps_an_epoch)
        jobs = (
            (members, np.random.default_rng([seed, epoch, number, self.rank]))
            for epoch in count(first)
            for number, members in enumerate(self._epoch(np.random.default_rng([seed, epoch])), start=1)
        )
        return prefetch(lambda job: self._batch(*job, pinned), islice(jobs, skipped, None))

    def _epoch(self, rng: np.random.Generator) -> list[list[Sample]]:
        """This process's part of every step. Wide and upright images go apart, and then need less padding."""
        shuffled = sorted(
            (self.samples[i] for i in rng.permutation(len(self.samples))), key=lambda x: x.size[0] > x.size[1]
        )
        steps = [shuffled[start : start + self.together] for start in range(0, len(shuffled), self.together)]
        return [steps[i][self.rank :: self.processes] or steps[i][:1] for i in rng.permutation(len(steps))]

    def _augmented(self, sample: Sample, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        if (pixels := self._resized.get(sample.image)) is None:
            try:
                pixels = prepare(sample.image, self.resize).pixels
            except UserError as error:
                log.warning("%s A blank image takes its place.", error)
                return np.zeros((32, 32, 3), np.uint8), sample.boxes[:0], sample.labels[:0]
            if pixels.nbytes <= self._room:
                self._resized[sample.image] = pixels
                self._room = self._room - pixels.nbytes
        return augment(pixels, sample, self.settings, rng)

    def _batch(self, samples: Sequence[Sample], rng: np.random.Generator, pinned: bool) -> Batch:
        pixels, boxes, labels = zip(*(self._augmented(sample, rng) for sample in samples), strict=True)
        size = self.resize.padded((max(x.shape[0] for x in pixels), max(x.shape[1] for x in pixels)))
        most = max(1, *map(len, labels))
        all_boxes = np.zeros((len(samples), most, 4), np.float32)
        all_labels = np.full((len(samples), most), -1)
        for row, (own_boxes, own_labels) in enumerate(zip(boxes, labels, strict=True)):
            all_boxes[row, : len(own_boxes)] = own_boxes
            all_labels[row, : len(own_labels)] = own_labels
        tensors = [torch.from_numpy(x) for x in (*pad_batch(pixels, size), all_boxes, all_labels)]
        images, sizes, *truth = (x.pin_memory() if pinned else x for x in tensors)
        return Batch(images, sizes, Truth(*truth), [sample.image for sample in samples])
