"""A live torchvision model is run from the image to its detections, and our import of it must give the same."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from deploy_rcnn.config import Size
from deploy_rcnn.data.shapes import draw_shapes
from deploy_rcnn.description import Description
from deploy_rcnn.errors import UserError
from deploy_rcnn.import_hints import ImportHints
from deploy_rcnn.importers.module_tree import descend
from deploy_rcnn.importers.torchvision_backend import TorchvisionBackend, TorchvisionModel, as_floats, normalised
from deploy_rcnn.model.backend import TorchBackend
from deploy_rcnn.model.faster_rcnn import FasterRCNN, redescribed
from deploy_rcnn.preprocess import ImageSource, Prepared, load_image, prepare
from deploy_rcnn.runtime.pipeline import infer, unpack
from deploy_rcnn.validate.borderline import could_follow
from deploy_rcnn.validate.diagnosis import diagnose
from deploy_rcnn.validate.matching import match
from deploy_rcnn.validate.stages import StageError, compare_stages

# In grey levels. Our resized pixels are whole numbers, and torchvision's are not rounded.
RESIZED_TOLERANCE = 0.6
UNRESIZED_TOLERANCE = 0.01
# The first is narrow, to be quick; and upright, since torchvision infers its strides from the first image's height.
RUN_SIZES = ((330, 110), (480, 640), (517, 500))


class _Mismatch(Exception):
    """Says where the two part."""


class _Stop(Exception):
    """Ends a forward pass once its input has been seen."""


class LiveModel:
    """A copy of the user's model, in evaluation mode on the CPU. The model itself is not touched."""

    def __init__(self, wrapper: Any, path: tuple[str, ...], own_code: list[str], hints: ImportHints) -> None:
        self.own_code = own_code
        self._remedy = f" To import only the detector in it, give model.{'.'.join(path)}." if path else ""
        with self._refusing():
            whole = deepcopy(wrapper).cpu().float().eval()
        self.model = TorchvisionModel(whole, descend(whole, path))
        transform = self.model.detector.transform  # the user may ask for other sides than the model's own
        transform.min_size = (hints.min_size,) if hints.min_size else transform.min_size
        transform.max_size = hints.max_size or transform.max_size

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        own = f" Its own code: {'; '.join(self.own_code)}." if self.own_code else ""
        try:
            yield
        except UserError:
            raise
        except _Mismatch as error:
            raise UserError(
                f"The model cannot be reproduced, and is not imported: {error}.{own}{self._remedy}"
            ) from None
        except Exception as error:  # the user's code can raise anything
            raise UserError(
                "The model is not imported, since a copy of it does not run on the CPU from a list of images to a "
                f"list of boxes, scores and labels ({type(error).__name__}: {error}).{own}{self._remedy}"
            ) from error

    def check(self, ours: FasterRCNN) -> None:
        """Raise `UserError` unless the two agree on drawn pictures, in every stage."""
        resize = ours.description.config.resize
        larger = (round(1.2 * resize.long_side), round(1.5 * resize.long_side))
        self.check_inputs(map(_picture, (resize.resized((240, 320)), (90, 70), larger)), ours.description)
        with self._refusing():
            found = self._compare(ours, RUN_SIZES if self.own_code else RUN_SIZES[:1])
            if found or not self.own_code:
                return
            # What its own code does to detections shows only where there are some.
            config = ours.description.config
            heads = self.model.detector.roi_heads
            heads.score_thresh = 0.0
            eager = redescribed(ours, replace(ours.description, config=replace(config, score_threshold=0.0)))
            found = self._compare(eager, RUN_SIZES[:1])
            heads.score_thresh = config.score_threshold
            if not found:
                raise _Mismatch("it finds nothing at any score, so there is nothing to compare")

    def check_inputs(self, images: Iterable[ImageSource], description: Description) -> None:
        """Raise `UserError` unless the model resizes, normalises and pads each image as we do."""
        for image in images:
            pixels = np.asarray(load_image(image))
            with self._refusing():
                _check_input(self._input_of(pixels), prepare(pixels, description.config.resize), description)

    @torch.no_grad()
    def _input_of(self, pixels: np.ndarray) -> Any:
        seen = []

        def stop(_module: Any, _inputs: Any, outputs: Any) -> None:
            seen.append(outputs[0])
            raise _Stop

        with self.model.detector.transform.register_forward_hook(stop), suppress(_Stop):
            try:
                self.model.whole([as_floats(pixels)])
            except NotImplementedError:  # a wrapper with no forward of its own, as for Lightning, only holds it
                self.model = TorchvisionModel(self.model.detector, self.model.detector)
                self.model.whole([as_floats(pixels)])
        if not seen:
            raise _Mismatch("it does not call its transform")
        return seen[0]

    def _compare(self, ours: FasterRCNN, sizes: Iterable[Size]) -> int:
        """Returns the number of detections that were compared."""
        description = ours.description
        config = description.config
        backend = TorchBackend(ours, "cpu", stages=True)
        compared = 0
        for pixels in map(_picture, sizes):
            image = prepare(pixels, config.resize)
            _check_input(self._input_of(pixels), image, description)
            expected, their_stages = self.model.run(pixels, image.pixels, image.input_size, description)
            expected = replace(expected, boxes=image.to_network(expected.boxes))
            our_stages = infer(backend, [image])
            if not all(error.agrees for error in compare_stages(their_stages, our_stages, config)):
                self._check_each_stage(backend, image)
            (actual,) = unpack(our_stages, description.classes)
            differing = match(expected, actual).differing
            sides = ((expected, their_stages), (actual, our_stages))
            if differing and not all(could_follow(*side, config, image.pixels.shape[:2]) for side in sides):
                raise _Mismatch(f"{differing} of {max(len(expected), len(actual))} detections differ")
            compared += len(expected)
        return compared

    def _check_each_stage(self, ours: TorchBackend, image: Prepared) -> None:
        """Ties and rounding can reorder the proposals, so each of our stages is given the model's own input."""
        theirs = TorchvisionBackend(self.model, ours.description, stages=True)

        def stage_errors() -> dict[str, StageError]:
            return {error.stage: error for error in diagnose(theirs, ours, image, "fp32", failed=False).stages}

        errors = stage_errors()
        if not errors["proposals"].agrees:
            with self.model.detector.rpn.head.register_forward_hook(_without_ties):
                errors["proposals"] = stage_errors()["proposals"]
        if parted := next((error for error in errors.values() if not error.agrees), None):
            raise _Mismatch(f"it parts from ours at the stage '{parted.stage}', by {parted.error:.2g}")


def _without_ties(_head: Any, _inputs: Any, outputs: Any) -> Any:
    """torchvision ranks proposals by the sigmoid, which in FP32 is the same for all very large or very small logits."""
    objectness, deltas = outputs
    largest = max(level.abs().max() for level in objectness)
    return [4 * level / largest for level in objectness], deltas


def _check_input(theirs: Any, image: Prepared, description: Description) -> None:
    size = image.pixels.shape[:2]
    ours = normalised(image.pixels, image.input_size, description.config)
    of_image = "its transform takes an image of {}x{}".format(*image.original_size)
    if (their_size := tuple(theirs.image_sizes[0])) != size:
        remedy = " (--min-size 0 imports it with no resizing)" if their_size == image.original_size else ""
        raise _Mismatch("{} to {}x{}, where its settings give {}x{}{}".format(of_image, *their_size, *size, remedy))
    if theirs.tensors.shape != ours.shape:
        raise _Mismatch(f"{of_image} to the shape {list(theirs.tensors.shape)}, not {list(ours.shape)}")
    levels = float(((theirs.tensors - ours).abs().amax((0, 2, 3)) * torch.tensor(description.config.pixel_std)).max())
    if not levels <= (UNRESIZED_TOLERANCE if size == image.original_size else RESIZED_TOLERANCE):
        raise _Mismatch(f"{of_image} to other pixels than its settings give, by up to {levels:.3g} grey levels")


def _picture(size: Size) -> np.ndarray:
    """With noise, since scores tie on a flat patch."""
    rng = np.random.default_rng(size)
    drawn = np.asarray(draw_shapes(rng, size)[0])
    return (drawn + rng.integers(-24, 25, drawn.shape, np.int16)).clip(0, 255).astype(np.uint8)
