"""Drawn inputs, and the check that two results on them agree."""

import numpy as np

from deploy_rcnn.config import Resize
from deploy_rcnn.data.shapes import SHAPES, draw_shapes
from deploy_rcnn.preprocess import pad_batch
from deploy_rcnn.runtime.pipeline import unpack


def picture(size=(240, 320), seed=0):
    return draw_shapes(np.random.default_rng(seed), size)[0]


def network_input(size, batch, seed=0):
    """A mosaic of drawings at the scale that the demo's model knows, which leaves some padding on both sides."""
    rng, (height, width) = np.random.default_rng(seed), size
    images = []
    for _ in range(batch):
        rows = [
            np.hstack([draw_shapes(rng, (128, 128))[0] for _ in range(0, width, 128)]) for _ in range(0, height, 128)
        ]
        images.append(np.vstack(rows)[: height - 3, : width - 7])
    return pad_batch(images, Resize().padded(size))


def assert_same(expected, actual, at_least=1):
    """To 0.01 pixel and 1e-4 in score, in any order. This does not use the product's own matching."""
    assert len(actual) == len(expected) >= at_least
    close = np.abs(expected.boxes[:, None] - actual.boxes).max(2, initial=0) <= 0.01
    close &= (np.abs(expected.scores[:, None] - actual.scores) <= 1e-4) & (expected.labels[:, None] == actual.labels)
    assert (close.sum(0) == 1).all()
    assert (close.sum(1) == 1).all()


def assert_same_outputs(expected, actual):
    for first, second in zip(unpack(expected, SHAPES), unpack(actual, SHAPES), strict=True):
        assert_same(first, second)


def found_in(backend, pixels):
    """What a backend finds in pixels that are already resized."""
    size = backend.description.config.resize.padded(pixels.shape[:2])
    return unpack(backend.infer(*pad_batch([pixels], size)), backend.description.classes)[0]
