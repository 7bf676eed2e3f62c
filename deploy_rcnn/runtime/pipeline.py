"""From pictures to detections, for any backend."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import replace
from itertools import chain, groupby, islice
from typing import Any

import numpy as np

from deploy_rcnn import contract
from deploy_rcnn.detections import Detections
from deploy_rcnn.errors import UserError
from deploy_rcnn.prefetch import prefetch
from deploy_rcnn.preprocess import ImageSource, Prepared, pad_batch, prepare, snapshot
from deploy_rcnn.runtime.backend import Arrays, Backend


def detect(backend: Backend, images: Iterable[ImageSource | UserError]) -> Iterator[Detections]:
    """Each image's detections in its own pixels, in order."""
    for found in try_to_detect(backend, images):
        if isinstance(found, UserError):
            raise found
        yield found


def try_to_detect(backend: Backend, images: Iterable[ImageSource | UserError]) -> Iterator[Detections | UserError]:
    """The same, but an image that cannot be read gives its error, and the rest go on.

    Threads decode and resize ahead of the network. A GPU is given two batches at a time, so that one is padded and
    copied while the other computes; a small ONNX model on a CPU, an image for each core.
    """

    def load(image: ImageSource | UserError) -> Prepared | UserError:
        try:
            return image if isinstance(image, UserError) else prepare_for(backend, image)
        except UserError as error:
            return error

    def run(batch: list[Any]) -> Sequence[Detections | UserError]:
        return batch if isinstance(batch[0], UserError) else finish(backend, batch, infer(backend, batch))

    if isinstance(images, Sized) and len(images) == 1:  # there is nothing to overlap, and threads take time to start
        return iter(run(list(map(load, images))))
    if not isinstance(images, list | tuple):  # an iterator may overwrite an image while a thread has yet to read it
        images = (image if isinstance(image, UserError) else snapshot(image) for image in images)
    batches = _batched(prefetch(load, images, backend.threads), backend.batch_size)
    return chain.from_iterable(prefetch(run, batches, backend.lanes) if backend.lanes > 1 else map(run, batches))


def _batched(images: Iterable[Prepared | UserError], size: int) -> Iterator[list[Prepared | UserError]]:
    """Padding moves results near the border, so only images of one input size share a call."""
    for _, alike in groupby(images, key=lambda image: getattr(image, "input_size", None)):
        while batch := list(islice(alike, size)):
            yield batch


def prepare_for(backend: Backend, image: ImageSource) -> Prepared:
    return prepare(image, backend.description.config.resize, backend.input_sizes)


def finish(backend: Backend, batch: Sequence[Prepared], outputs: Arrays) -> list[Detections]:
    rows = zip(batch, unpack(outputs, backend.description.classes), strict=True)
    value_range = backend.description.config.resize.value_range
    return [
        replace(found, boxes=image.to_original(found.boxes), image=image.file, value_range=value_range)
        for image, found in rows
    ]


def padded(batch: Sequence[Prepared]) -> tuple[np.ndarray, np.ndarray]:
    return pad_batch([image.pixels for image in batch], batch[0].input_size)


def named_inputs(batch: Sequence[Prepared]) -> Arrays:
    return dict(zip(contract.INPUTS, padded(batch), strict=True))


def infer(backend: Backend, batch: Sequence[Prepared]) -> Arrays:
    return backend.infer(*padded(batch))


def unpack(outputs: Arrays, classes: tuple[str, ...]) -> list[Detections]:
    """The real rows of each image, in the network's pixels."""
    return [
        Detections(boxes[:count], scores[:count], labels[:count], classes, full=bool(count == len(scores)))
        for (count,), boxes, scores, labels in zip(*(outputs[name] for name in contract.OUTPUTS), strict=True)
    ]
