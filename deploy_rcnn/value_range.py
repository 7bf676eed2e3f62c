"""From deep pixels, of more than 8 bits, to the 8 that the network takes.

A 16-bit file does not say whether it holds 10, 12 or 16 bits, or a thermal camera's narrow band. So a model stores
the range of values that it was trained on. Deep pixels are [H, W] for grey, [H, W, 3] for RGB and [H, W, 4] for RGBA.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .config import ValueRange

FULL_16_BITS = (0.0, 65535.0)
USUAL_MAXIMA = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
NO_DATA = (0, 65535, -9999, -32768)  # what mosaics and sensors write where they measured nothing
FLOAT_NO_DATA = 1e30  # and above, of either sign
MARGIN = 0.05  # of a band's width, on each side


def extent(pixels: np.ndarray) -> ValueRange | None:
    """The least and the greatest value, leaving out stuck pixels and missing data. None if nothing is left."""
    import cv2

    values = np.nan_to_num(_colours(pixels).astype(np.float32), copy=False)
    if _has_alpha(pixels) and pixels[..., 3].any():
        values[pixels[..., 3] == 0] = 0
    found = None
    for each in (cv2.medianBlur(np.ascontiguousarray(values), 3), values):  # the filter also removes thin lines
        if (measured := each[~np.isin(each, NO_DATA) & (np.abs(each) < FLOAT_NO_DATA)]).size:
            found = float(measured.min()), float(measured.max())
            if found[0] < found[1]:
                break
    return found


def fit_range(extents: Sequence[ValueRange]) -> ValueRange:
    """For a data set, from the extents of its pictures. A rare picture with extreme values does not widen it."""
    lows, highs = np.transpose(extents)
    low, high = np.percentile(lows, 2, method="lower"), np.percentile(highs, 98, method="higher")
    return _range_around(float(low), float(high), min_share=1 / 2)


def guess_range(pixels: np.ndarray) -> ValueRange:
    """For one picture, where no model gives a range."""
    if found := extent(pixels):
        return _range_around(*found, min_share=1 / 4)
    return FULL_16_BITS


def _range_around(low: float, high: float, min_share: float) -> ValueRange:
    """The whole range of a usual bit depth, if the values span `min_share` of it; or else their own band."""
    maximum = next((maximum for maximum in USUAL_MAXIMA if high <= maximum), None)
    if maximum and low >= 0 and (low == high or high - low >= min_share * maximum):
        return 0.0, float(maximum)
    margin = MARGIN * (high - low or abs(high))
    return float(f"{low - margin:.7g}"), float(f"{high + margin:.7g}")


def suits(value_range: ValueRange, found: ValueRange, min_shown: float = 0.5) -> bool:
    """Whether values of the extent `found` keep their contrast: `min_shown` of it is not clipped, nor is it crushed."""
    shown = min(found[1], value_range[1]) - max(found[0], value_range[0])
    crushed = 0 < shown < (value_range[1] - value_range[0]) / 12  # as 12 bits are in a range of 16
    return shown >= min_shown * (found[1] - found[0]) and not crushed


def to_8_bits(pixels: np.ndarray, value_range: ValueRange) -> NDArray[np.uint8]:
    """In 256 even steps, clipped. For the whole range of a bit depth, that keeps the top 8 bits."""
    low, high = value_range

    def levels(values: np.ndarray) -> NDArray[np.uint8]:
        steps = (np.nan_to_num(values.astype(np.float64), nan=low).clip(low, high) - low) * (256 / (high - low))
        return np.minimum(steps, 255).astype(np.uint8)

    colours = _colours(pixels)
    shallow = levels(np.arange(2**16))[colours] if pixels.dtype == np.uint16 else levels(colours)
    if not _has_alpha(pixels):
        return shallow
    alpha = np.nan_to_num(pixels[..., 3])  # whose own bit depth is as unknown as that of the colours
    return np.dstack([shallow, (alpha / (alpha.max() or 1) * 255).clip(0, 255).round().astype(np.uint8)])


def _has_alpha(pixels: np.ndarray) -> bool:
    return pixels.shape[2:] == (4,)


def _colours(pixels: np.ndarray) -> np.ndarray:
    return pixels[..., :3] if _has_alpha(pixels) else pixels
