"""From pictures to detections, for any backend."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, islice

from deploy_rcnn import contract
from deploy_rcnn.detections import Detections
from deploy_rcnn.prefetch import prefetch
from deploy_rcnn.preprocess import ImageSource, Prepared, pad_batch, prepare
from deploy_rcnn.runtime.backend import Arrays, Backend


def detect(backend: Backend, images: Iterable[ImageSource]) -> Iterator[Detections]:
    """Each image's detections in its own pixels, in order.

    Padding moves results near the border, so only images of one input size share a call.
    """
    load = partial(prepare, resize=backend.description.config.resize, input_sizes=backend.input_sizes)
    for _, alike in groupby(prefetch(load, images), key=lambda image: image.input_size):
        while batch := list(islice(alike, backend.batch_size)):
            for image, found in zip(batch, unpack(infer(backend, batch), backend.description.classes), strict=True):
                yield replace(found, boxes=image.to_original(found.boxes))


def infer(backend: Backend, batch: Sequence[Prepared]) -> Arrays:
    return backend.infer(*pad_batch([image.pixels for image in batch], batch[0].input_size))


def unpack(outputs: Arrays, classes: tuple[str, ...]) -> list[Detections]:
    """The real rows of each image, in the network's pixels."""
    return [
        Detections(boxes[:count], scores[:count], labels[:count], classes, full=bool(count == len(scores)))
        for (count,), boxes, scores, labels in zip(*(outputs[name] for name in contract.OUTPUTS), strict=True)
    ]
