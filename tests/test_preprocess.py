import struct

import numpy as np
import pytest
from PIL import Image

from deploy_rcnn.config import Resize
from deploy_rcnn.errors import UserError
from deploy_rcnn.preprocess import load_image, prepare, upright_size
from tests.support.pictures import picture


@pytest.mark.parametrize(
    ("size", "resized", "input_size"),
    [
        ((480, 640), (800, 1067), (800, 1088)),
        ((1920, 1080), (1333, 750), (1344, 768)),
        ((1, 9000), (1, 1333), (32, 1344)),
    ],
)
def test_the_short_side_is_800_unless_the_long_one_would_pass_1333(size, resized, input_size):
    image = prepare(np.zeros(size, np.uint8), Resize())
    assert (image.pixels.shape, image.input_size) == ((*resized, 3), input_size)


def test_boxes_come_back_from_a_fixed_input():
    image = prepare(Image.new("RGB", (1920, 1080)), Resize(fixed=(768, 1344)))
    assert image.to_original(np.array([[70, 70, 140, 140]], "f4")).tolist() == [[100, 100, 200, 200]]


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_exif_orientation_6_is_turned_upright(tmp_path, suffix):
    upright, exif, path = picture((120, 80)), Image.Exif(), tmp_path / f"turned{suffix}"
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, **{"quality": 95} if suffix != ".tif" else {})
    assert upright_size(path) == (120, 80)
    for source in (path, opened := Image.open(path), opened, load_image(path)):
        assert np.abs(np.asarray(load_image(source), int) - np.asarray(upright)).mean() < 4


def test_a_mistyped_exif_tag_does_not_stop_a_photo_from_being_turned(tmp_path):
    orientation = struct.pack("<HHII", 0x0112, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    picture((20, 30)).save(path := tmp_path / "a.jpg", exif=exif)
    assert load_image(path).size == load_image(Image.open(path)).size == (20, 30)


@pytest.mark.parametrize(("mode", "suffix"), [("L", ".png"), ("P", ".png"), ("RGBA", ".png"), ("CMYK", ".tif")])
def test_other_modes_are_read_as_their_rgb_form(tmp_path, mode, suffix):
    colours = np.array([[[0, 0, 0], [255, 255, 255], [51, 51, 51] if mode == "L" else [255, 51, 0]]], np.uint8)
    Image.fromarray(colours).convert(mode).save(tmp_path / f"image{suffix}")
    np.testing.assert_array_equal(load_image(tmp_path / f"image{suffix}"), colours)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pgm"])
def test_16_bits_are_scaled_not_clipped(tmp_path, suffix):
    deep = np.array([[0, 100 * 257, 65535]], np.uint16)
    Image.fromarray(deep).save(tmp_path / f"deep{suffix}")
    for source in (tmp_path / f"deep{suffix}", deep):
        assert np.asarray(load_image(source)).tolist() == [[[0] * 3, [100] * 3, [255] * 3]]


@pytest.mark.parametrize("array", [np.zeros((8, 8, 3), "f4"), np.zeros((3, 8, 8), "u1"), np.zeros((0, 8, 3), "u1")])
def test_an_array_that_is_no_rgb_image_is_refused(array):
    with pytest.raises(UserError, match=r"uint8 \[height, width, 3\]"):
        load_image(array)


@pytest.mark.parametrize("method", ["pillow", "opencv", "torchvision"])
def test_a_box_comes_back_from_any_resize_to_where_its_pixels_were(method):
    rng = np.random.default_rng(0)
    for _ in range(20):
        (height, width), (x, y) = rng.integers(100, 300, 2), rng.integers(10, 40, 2)
        pixels = np.zeros((height, width, 3), np.uint8)
        pixels[y : y + 40, x : x + 50] = 255
        image = prepare(pixels, Resize(int(rng.integers(300, 500)), 900, (320, 480) if x % 2 else None, method=method))
        rows, columns = (image.pixels[..., 0] > 127).nonzero()
        seen = np.float32([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]])
        np.testing.assert_allclose(image.to_original(seen), [[x, y, x + 50, y + 40]], atol=0.6)
        np.testing.assert_allclose(image.to_network(image.to_original(seen)), seen, atol=1e-3)


@pytest.mark.parametrize("method", ["pillow", "opencv", "torchvision"])
def test_an_array_in_any_memory_order_is_resized_as_its_picture_is(method):
    image, resize = picture(), Resize(100, 200, method=method)
    pixels = np.asarray(image)
    for view in (pixels, np.asfortranarray(pixels), pixels[..., ::-1].copy()[..., ::-1]):
        np.testing.assert_array_equal(prepare(view, resize).pixels, prepare(image, resize).pixels)
