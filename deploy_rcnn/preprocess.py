"""From a picture to the network's input, and from the network's boxes back to the picture."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from deploy_rcnn.config import Resize, Size
from deploy_rcnn.errors import UserError, require_file
from deploy_rcnn.prefetch import prefetch

ImageSource = str | os.PathLike | Image.Image | np.ndarray


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    require_file(path)
    try:
        with Image.open(path) as image:
            yield image
    except Exception as error:  # on a damaged file, Pillow's parsers raise nearly every kind
        raise UserError(f"Cannot read the image {path}: {error}") from error


def upright_size(path: Path) -> Size:
    """The size that `load_image` would give, from the file's header."""
    with _opened(path) as image:
        # Pillow has already turned a TIFF's size.
        turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return image.size if turned else image.size[::-1]


def load_image(source: ImageSource) -> Image.Image:
    """An upright 8-bit RGB picture."""
    if isinstance(source, np.ndarray):
        return _from_array(source)
    if isinstance(source, Image.Image):
        return _to_rgb(_turned_upright(source.copy()))
    if not isinstance(source, str | os.PathLike):
        raise UserError(f"An image is a path, a PIL image or an RGB array, not {type(source).__name__}.")
    with _opened(Path(source)) as image:
        return _to_rgb(_turned_upright(image))


def _turned_upright(image: Image.Image) -> Image.Image:
    image.getexif()  # which the image remembers
    image.info.pop("exif", None)  # or Pillow would write the other tags back, and fail on those that a camera mistyped
    ImageOps.exif_transpose(image, in_place=True)
    return image


def decoding_problems(paths: Iterable[Path]) -> Iterator[str | None]:
    """For each file, why it does not decode."""

    def problem(path: Path) -> str | None:
        try:
            load_image(path)
        except UserError as error:
            return str(error)
        return None

    return prefetch(problem, paths)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        pixels = np.asarray(image)
        if pixels.dtype.kind == "f" or pixels.min() < 0 or pixels.max() > 0xFFFF:
            raise UserError("Floating-point and 32-bit pixels have no fixed range. Save the image with 8 or 16 bits.")
        return _from_array(pixels.astype(np.uint16))
    return image if image.mode == "RGB" else image.convert("RGB")


def _from_array(pixels: np.ndarray) -> Image.Image:
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    shaped = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (3, 4))
    if pixels.dtype not in (np.uint8, np.uint16) or not shaped or not pixels.size:
        raise UserError(f"An image array is uint8 [height, width, 3], not {pixels.dtype} {list(pixels.shape)}.")
    return _to_rgb(Image.fromarray((pixels >> 8).astype(np.uint8) if pixels.dtype == np.uint16 else pixels))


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
    image = source if isinstance(source, np.ndarray) and _is_rgb(source) else load_image(source)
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
