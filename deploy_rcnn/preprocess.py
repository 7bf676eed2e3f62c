"""From a picture to the network's input, and from the network's boxes back to the picture.

A serving bundle ships this file for its client, with those that it imports. That is why they import each other by
relative names, and nothing else of the package.
"""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .config import Resize, Size, ValueRange
from .decoding import Decoded, Encoded, decode, name_of, size_in_header
from .errors import UserError
from .value_range import FULL_16_BITS, extent, guess_range, suits, to_8_bits

log = logging.getLogger(__name__)

ImageSource = Encoded | Image.Image | np.ndarray

NEARLY_WHITE = 224
CHECKED_SIDE = 256  # the pixels a side that show whether a picture suits its model's value range
_warned: WeakValueDictionary[int, Resize] = WeakValueDictionary()  # by id: each opened model warns once


def upright_size(path: Path) -> Size:
    """The size that `load_image` would give, from the file's header."""
    return size_in_header(path)


def load_image(source: ImageSource, value_range: ValueRange | None = None) -> Image.Image:
    """An upright 8-bit RGB picture. With no `value_range`, a deep picture gets one that shows its own values."""
    picture = _decoded(source, value_range)
    if isinstance(picture, np.ndarray):
        picture = Image.fromarray(to_8_bits(picture, value_range or guess_range(picture)))
    return _to_rgb(picture)


def decoding_problems(paths: Iterable[Path]) -> Iterator[str | None]:
    """For each file, why it does not decode."""
    from deploy_rcnn.prefetch import prefetch  # which a bundle neither has nor needs

    def problem(path: Path) -> str | None:
        try:
            decode(path)
        except UserError as error:
            return str(error)
        return None

    return prefetch(problem, paths)


def snapshot(source: ImageSource) -> ImageSource:
    """The picture as it is now, for one that is read later. Cameras and video readers reuse their buffers."""
    if isinstance(source, np.ndarray):
        return source.copy()
    if isinstance(source, Image.Image):
        return decode(source)
    return bytes(source) if isinstance(source, bytearray | memoryview) else source


def _decoded(source: ImageSource, value_range: ValueRange | None) -> Decoded:
    if isinstance(source, Encoded | Image.Image):
        return decode(source)
    if not isinstance(source, np.ndarray):
        raise UserError(
            f"An image is a path, a file's bytes, a PIL image or an RGB array, not {type(source).__name__}."
        )
    pixels = source[..., 0] if source.shape[2:] == (1,) else source
    # With no range to say otherwise, colour in floats is likely to be a tensor that was normalised for a network.
    typed = pixels.dtype in (np.uint8, np.uint16) or (pixels.dtype.kind in "iuf" and (value_range or pixels.ndim == 2))
    if not typed or not pixels.size or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
        raise UserError(f"An image array is uint8 [height, width, 3], not {source.dtype} {list(source.shape)}.")
    return Image.fromarray(pixels) if pixels.dtype == np.uint8 else pixels


def _to_rgb(image: Image.Image) -> Image.Image:
    """What is transparent lies on white, as in a viewer; or on black, if all that is drawn would vanish on white."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image.convert("RGBA")
    if image.getchannel("A").getextrema() in ((255, 255), (0, 0)):  # screen captures leave an unused channel at 0
        return image.convert("RGB")

    def on(colour: str) -> Image.Image:
        return Image.alpha_composite(Image.new("RGBA", image.size, colour), image).convert("RGB")

    on_white = on("white")
    return on_white if np.asarray(on_white).min() < NEARLY_WHITE else on("black")


def _as_the_model_sees(source: ImageSource, resize: Resize) -> Image.Image:
    picture = _decoded(source, resize.value_range)
    if isinstance(picture, np.ndarray):
        picture = Image.fromarray(to_8_bits(picture, _range_for(picture, resize, name_of(source))))
    return _to_rgb(picture)


def _range_for(pixels: np.ndarray, resize: Resize, name: str) -> ValueRange:
    """The model's range, or else a guess. It warns where the model may not see the picture as it was trained to."""
    if stored := resize.value_range:
        step = max(1, min(pixels.shape[:2]) // CHECKED_SIDE)
        if id(resize) not in _warned and (found := extent(pixels[::step, ::step])) and not suits(stored, found):
            _warn_once(
                resize,
                f"The image {name} has values from {found[0]:g} to {found[1]:g}, and the model's range is "
                f"{stored[0]:g} to {stored[1]:g}, in which it is clipped or has little contrast.",
            )
        return stored
    guessed = guess_range(pixels)
    if guessed != FULL_16_BITS:
        _warn_once(
            resize,
            f"The image {name} has more than 8 bits, and the model stores no value range, so each such image is "
            f"scaled by its own values: this one from {guessed[0]:g} to {guessed[1]:g}.",
        )
    return guessed


def _warn_once(resize: Resize, finding: str) -> None:
    if id(resize) not in _warned:
        _warned[id(resize)] = resize
        log.warning("%s `deploy-rcnn export --value-range LOW,HIGH` sets the model's range.", finding)


@dataclass(frozen=True, eq=False)
class Prepared:
    """A resized image."""

    pixels: NDArray[np.uint8]  # [height, width, 3]
    original_size: Size
    input_size: Size  # what it is to be padded to
    file: Path | None = None

    def to_network(self, boxes: NDArray[Any]) -> NDArray[np.float32]:
        """[N, 4] boxes, from the original's pixels to the network's."""
        return (boxes * np.tile(np.divide(self.pixels.shape[:2], self.original_size)[::-1], 2)).astype(np.float32)

    def to_original(self, boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        """[N, 4] boxes, from the network's pixels to the original's."""
        height, width = self.original_size
        new_height, new_width = self.pixels.shape[:2]
        scaled = boxes * np.tile([width / new_width, height / new_height], 2)
        return np.minimum(scaled, np.tile([width, height], 2)).astype(np.float32)


def prepare(source: ImageSource, resize: Resize, input_sizes: Sequence[Size] = ()) -> Prepared:
    """Decode and resize. With `input_sizes`, the image goes into the smallest of them that holds it."""
    image = source if isinstance(source, np.ndarray) and _is_rgb(source) else _as_the_model_sees(source, resize)
    original = (image.height, image.width) if isinstance(image, Image.Image) else (image.shape[0], image.shape[1])
    height, width = resize.resized(original)
    input_size = resize.input_size(original)
    if input_sizes:
        holding = [size for size in input_sizes if size[0] >= height and size[1] >= width]
        if not holding:  # only a model that does not resize can be given too much
            raise UserError(
                f"This model does not resize, and an image of {height}x{width} is too large for its engine. "
                "Build it with a range of sizes that holds the image, as in --size 480x640-{}x{}.".format(*input_size)
            )
        input_size = min(holding, key=lambda size: size[0] * size[1])
    return Prepared(
        _resample(image, (width, height), resize.method),
        original,
        input_size,
        Path(source) if isinstance(source, str | os.PathLike) else None,
    )


def _is_rgb(pixels: np.ndarray) -> bool:
    """Such an array, as from a video, need not go through Pillow on its way to OpenCV."""
    return pixels.dtype == np.uint8 and pixels.shape[2:] == (3,) and pixels.size > 0


def _resample(image: Image.Image | np.ndarray, width_height: tuple[int, int], method: str) -> NDArray[Any]:
    if method == "pillow":
        picture = image if isinstance(image, Image.Image) else Image.fromarray(image)
        return np.asarray(picture.resize(width_height, Image.Resampling.BILINEAR))
    import cv2

    if method == "opencv":
        return cv2.resize(np.asarray(image), width_height)
    return cv2.convertScaleAbs(cv2.resize(np.asarray(image, np.float32), width_height))


def pad_batch(images: Sequence[NDArray[np.uint8]], size: Size) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
    """The two inputs of the graph contract."""
    batch = np.zeros((len(images), *size, 3), np.uint8)
    for slot, image in zip(batch, images, strict=True):
        slot[: image.shape[0], : image.shape[1]] = image
    return batch, np.array([image.shape[:2] for image in images], np.int32)
