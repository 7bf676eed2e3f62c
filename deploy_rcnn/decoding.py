"""From an image file to its upright pixels, at their own depth.

Pillow reads all that it can read whole. It keeps only 8 bits of 16-bit colour and opens no floating-point colour, so
OpenCV reads those.
"""

import io
import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, TiffImagePlugin, UnidentifiedImageError

from .config import Size
from .errors import UserError, require_file

log = logging.getLogger(__name__)

Encoded = str | os.PathLike | bytes | bytearray | memoryview
"""An image file, or its content."""
Decoded = Image.Image | np.ndarray
"""A picture of 8 bits in any of Pillow's modes, or deep pixels as an array."""

ANIMATED_FORMATS = {"AVIF", "GIF", "PNG", "WEBP"}  # the further frames of a JPEG are previews and depth maps
Tag = ExifTags.Base

_reading = ContextVar("reading", default=False)


class _OnlyWhileReading(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return _reading.get() and category is Image.DecompressionBombWarning


class _LargePictureWarning(Warning, metaclass=_OnlyWhileReading):
    """Pillow warns from 89 megapixels, which cameras exceed, and refuses from 179, which is limit enough.

    Warning filters hold for every thread, and `catch_warnings` is not thread-safe. A filter for this category matches
    only in a thread that is inside `_opened`, so the program's own use of Pillow still warns.
    """


@contextmanager
def _opened(source: Encoded) -> Iterator[BinaryIO]:
    if isinstance(source, str | os.PathLike):
        require_file(Path(source))
    if not warnings.filters or warnings.filters[0][2] is not _LargePictureWarning:
        warnings.filterwarnings("ignore", category=_LargePictureWarning)
    _reading.set(True)
    try:
        with Path(source).open("rb") if isinstance(source, str | os.PathLike) else io.BytesIO(source) as file:
            yield file
    except UnidentifiedImageError as error:
        raise UserError(
            f"Cannot read the image {name_of(source)}: it is damaged, or in a format that Pillow does not read, "
            "such as HEIC or a camera's raw one. Convert it to JPEG, PNG or TIFF."
        ) from error
    except Exception as error:  # on a damaged file, Pillow's parsers raise nearly every kind
        raise UserError(f"Cannot read the image {name_of(source)}: {error}") from error
    finally:
        _reading.set(False)


def name_of(source: object) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "in memory"


class _Pages:
    """The pictures in one file: usually one, or a TIFF's pages, or the frames of an animation."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.tags = _tiff_directories(file)
        self.image: Image.Image | None = None
        try:
            self.image = Image.open(file)
        except UnidentifiedImageError:
            if not self.tags or not _is_deep_tiff(self.tags[0]):
                raise
        if self.tags:  # bit 0 marks a thumbnail or a level of a pyramid, and bit 2 a mask
            self.numbers = [n for n, tags in enumerate(self.tags) if not tags.get(Tag.NewSubfileType, 0) & 0b101] or [0]
        else:
            assert self.image
            self.numbers = list(
                range(getattr(self.image, "n_frames", 1) if self.image.format in ANIMATED_FORMATS else 1)
            )

    def size(self) -> Size:
        if self.tags:
            tags = self.tags[self.numbers[0]]
            height, width, orientation = tags[Tag.ImageLength], tags[Tag.ImageWidth], tags.get(Tag.Orientation)
        else:
            assert self.image
            height, width, orientation = self.image.height, self.image.width, self.image.getexif().get(Tag.Orientation)
        return (width, height) if orientation in (5, 6, 7, 8) else (height, width)

    def read(self, number: int) -> Decoded:
        if self.image is None:
            return self._through_opencv(number)
        if number:
            self.image.seek(number)
        if _is_deep_colour(self.image):
            return self._through_opencv(number)
        return _upright(self.image.copy() if len(self.numbers) > 1 else self.image)

    def _through_opencv(self, number: int) -> np.ndarray:
        import cv2

        tags = self.tags[number] if self.tags else {}
        count, limit = tags.get(Tag.ImageLength, 1) * tags.get(Tag.ImageWidth, 1), Image.MAX_IMAGE_PIXELS
        if limit and count > 2 * limit:  # Pillow's own limit, for the files that it has not opened
            raise ValueError(f"its {count} pixels exceed the limit of {2 * limit}")
        content = np.frombuffer(self.file.getvalue(), "u1") if isinstance(self.file, io.BytesIO) else None
        content = np.memmap(self.file, mode="r") if content is None else content
        read, pages = cv2.imdecodemulti(content, cv2.IMREAD_UNCHANGED, range=(number, number + 1))
        if not read:
            raise ValueError("its pixels do not decode")
        pixels: np.ndarray = pages[0] if pages[0].ndim == 2 else pages[0][..., [2, 1, 0, 3][: pages[0].shape[2]]]
        planar = tags.get(Tag.PlanarConfiguration) == 2 and pixels.ndim == 3  # which some releases of OpenCV scramble
        if planar and (self.image is None or not np.array_equal(pixels >> 8, np.asarray(_upright(self.image.copy())))):
            raise ValueError("its deep channels are stored as separate planes. Save them interleaved")
        if self.tags or self.image is None:  # OpenCV turns a TIFF upright itself
            return pixels
        return _oriented(pixels, self.image.getexif().get(Tag.Orientation))


def _tiff_directories(file: BinaryIO) -> list[Mapping[int, Any]]:
    """The tags of each picture in a TIFF, whether Pillow can decode it or not. Empty for another format."""
    header = file.read(16)
    if header[:4] not in TiffImagePlugin.PREFIXES:
        return []
    header = header if header[2] == 43 else header[:8]  # 43 is BigTIFF
    found: dict[int, Mapping[int, Any]] = {}
    offset = TiffImagePlugin.ImageFileDirectory_v2(header).next
    while offset and offset not in found:
        file.seek(offset)
        found[offset] = tags = TiffImagePlugin.ImageFileDirectory_v2(header)
        tags.load(file)
        offset = tags.next
    return list(found.values())


def _is_deep_tiff(tags: Mapping[int, Any]) -> bool:
    return np.max(tags.get(Tag.BitsPerSample, 1)) > 8


def _is_deep_colour(image: Image.Image) -> bool:
    """Of a file that Pillow has opened and not yet decoded."""
    if image.mode not in ("RGB", "RGBA") or not isinstance(image, ImageFile.ImageFile) or not image.tile:
        return False
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return _is_deep_tiff(image.tag_v2)
    return image.format in ("PNG", "PPM") and image.tile[0][3] in ("RGB;16B", "RGBA;16B", "LA;16B", ("RGB", 65535))


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _upright(image: Image.Image) -> Decoded:
    """It turns `image` itself."""
    image.getexif()  # which the image remembers
    image.info.pop("exif", None)  # or Pillow would write the other tags back, and fail on those that a camera mistyped
    ImageOps.exif_transpose(image, in_place=True)
    return np.asarray(image) if _is_deep_grey(image) else image


def _oriented(pixels: np.ndarray, orientation: int | None) -> np.ndarray:
    """As EXIF's eight orientations say."""
    turned = pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels
    return turned[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def decode(source: Encoded | Image.Image) -> Decoded:
    """One picture, which shares no memory with `source`."""
    if isinstance(source, Image.Image):
        if _is_deep_colour(source) and (filename := getattr(source, "filename", None)):
            with _opened(filename) as file:
                return _Pages(file).read(source.tell())
        return _upright(source.copy())
    with _opened(source) as file:
        pages = _Pages(file)
        if (count := len(pages.numbers)) > 1:  # labelling tools show the first
            log.warning("The image %s has %d pages, of which only `predict` reads all.", name_of(source), count)
        return pages.read(pages.numbers[0])


def decode_pages(source: Encoded) -> Iterator[Decoded]:
    with _opened(source) as file:
        pages = _Pages(file)
        for number in pages.numbers:
            page = pages.read(number)
            _reading.set(False)  # the caller's own code runs until the next page is asked for
            yield page
            _reading.set(True)


def count_pages(source: Encoded) -> int:
    """From the headers. An unreadable file counts as one, and gives its error when it is decoded."""
    with suppress(UserError), _opened(source) as file:
        return len(_Pages(file).numbers)
    return 1


def is_deep(path: Path) -> bool:
    """Whether a readable file has more than 8 bits a channel, from its header."""
    with suppress(UserError), _opened(path) as file:
        image = _Pages(file).image
        return image is None or _is_deep_grey(image) or _is_deep_colour(image)
    return False


def size_in_header(path: Path) -> Size:
    with _opened(path) as file:
        return _Pages(file).size()
