"""Deep, transparent, many-paged and very large pictures."""

import io
import struct
import threading
import warnings
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image
from PIL.TiffImagePlugin import AppendingTiffWriter

from deploy_rcnn.config import Resize
from deploy_rcnn.decoding import count_pages, decode, decode_pages, is_deep
from deploy_rcnn.errors import UserError
from deploy_rcnn.preprocess import load_image, prepare, upright_size
from deploy_rcnn.value_range import extent, fit_range
from tests.support.deep_pictures import write_deep
from tests.support.pictures import picture

COLOUR = np.asarray(picture((96, 128)))
GREY = np.asarray(picture((96, 128)).convert("L"))


def seen(source, value_range=None):
    return prepare(source, Resize(keep_size=True, value_range=value_range)).pixels.astype(int)


def as_rgb(pixels):
    return pixels if pixels.ndim == 3 else np.dstack([pixels] * 3)


def write_tiff(path, pixels, planar=False, orientation=1):
    """Uncompressed RGB, which no library here writes with these tags."""
    height, width, _ = pixels.shape
    strips = [plane.tobytes() for plane in (pixels.transpose(2, 0, 1) if planar else [pixels])]
    content = b"".join(strips)
    lists = struct.pack("<3H", *[8 * pixels.itemsize] * 3) + struct.pack("<3H", *[3 if pixels.dtype == "f4" else 1] * 3)
    lists += struct.pack("<6I", *(8 + n * len(strips[0]) for n in range(3)), *[len(strips[0])] * 3)
    at = 8 + len(content)
    tags = [
        *((256, 4, 1, width), (257, 4, 1, height), (258, 3, 3, at), (259, 3, 1, 1), (262, 3, 1, 2)),
        *(
            (273, 4, len(strips), at + 12 if planar else 8),
            (274, 3, 1, orientation),
            (277, 3, 1, 3),
            (278, 4, 1, height),
        ),
        *((279, 4, len(strips), at + 24 if planar else len(content)), (284, 3, 1, 1 + planar), (339, 3, 3, at + 6)),
    ]
    directory = struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHII", *tag) for tag in tags) + bytes(4)
    path.write_bytes(b"II*\0" + struct.pack("<I", at + len(lists)) + content + lists + directory)
    return path


@pytest.mark.parametrize("pixels", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize("suffix", [".png", ".tif", ".pnm"])
@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_any_bit_depth_is_seen_as_in_8_bits_and_a_guess_is_named(tmp_path, caplog, pixels, suffix, bits):
    path = write_deep(tmp_path / f"a{suffix}", (pixels / 255 * (2**bits - 1)).round().astype("u2"))
    assert is_deep(path)
    for source in (path, path.read_bytes(), Image.open(path)):
        np.testing.assert_array_equal(seen(source, (0, 2**bits - 1)), as_rgb(pixels))
    assert not caplog.text
    np.testing.assert_array_equal(seen(path), as_rgb(pixels))
    assert (f"{path} has more than 8 bits" in caplog.text) == (bits < 16)


@pytest.mark.parametrize("pixels", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i2"])
def test_a_tiff_of_floats_or_signed_values_is_read(tmp_path, pixels, dtype):
    path = tmp_path / "a.tif"
    assert cv2.imwrite(str(path), (pixels.astype(dtype) - 40)[..., :: -1 if pixels.ndim == 3 else 1], [259, 1])
    assert (is_deep(path), upright_size(path)) == (True, (96, 128))
    np.testing.assert_array_equal(seen(path, (-40, 215)), as_rgb(pixels))


@pytest.mark.parametrize("fault", [None, 0, 65535, np.nan, -3.4e38, "stuck"])
def test_a_thermal_band_keeps_its_contrast_beside_stuck_pixels_and_missing_data(caplog, fault):
    thermal = GREY.astype("f4") * 4 + 29000
    if fault == "stuck":
        thermal[3::17, 5::19] = 60000
    elif fault is not None:
        thermal[:, :9] = fault
    sound = thermal == GREY.astype("f4") * 4 + 29000
    shown = seen(thermal)[..., 0][sound]
    assert np.ptp(shown) > 200
    assert np.corrcoef(shown, GREY[sound])[0, 1] > 0.999
    assert "stores no value range" in caplog.text


@pytest.mark.parametrize(("gain", "value_range"), [(16, (0, 65535)), (257, (0, 4095)), (16, (29000, 31000))])
def test_a_picture_that_the_stored_range_crushes_or_clips_is_named_once(caplog, gain, value_range):
    resize = Resize(64, 128, value_range=value_range)
    for _ in range(3):
        prepare(GREY.astype("u2") * gain, resize)
    assert caplog.text.count("the model's range is") == 1


def test_one_picture_of_a_fire_does_not_widen_the_fitted_range():
    low, high = fit_range([extent(GREY.astype("u2") * 4 + 29000)] * 99 + [(29000, 60000)])
    assert 28900 < low < 29000 + 4 * int(GREY.min()) < 29000 + 4 * int(GREY.max()) < high < 30100


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_colour_is_turned_upright_as_8_bits_are(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(COLOUR).save(tmp_path / "shallow.png", exif=exif)
    expected = seen(tmp_path / "shallow.png")
    png, chunk = write_deep(tmp_path / "a.png", COLOUR.astype("u2") * 16).read_bytes(), b"eXIf" + exif.tobytes()[6:]
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    (tmp_path / "a.png").write_bytes(png[:33] + chunk + png[33:])
    tiffs = [write_tiff(tmp_path / f"{x}.tif", COLOUR.astype(x) * 16, orientation=orientation) for x in ("u2", "f4")]
    for path in (tmp_path / "a.png", *tiffs):
        assert upright_size(path) == expected.shape[:2]
        np.testing.assert_array_equal(seen(path, (0, 4095)), expected)


def test_deep_colour_in_separate_planes_is_read_right_or_refused(tmp_path):
    try:
        pixels = seen(write_tiff(tmp_path / "a.tif", COLOUR.astype("u2") * 16, planar=True), (0, 4095))
    except UserError as error:
        assert "Save them interleaved" in str(error)
    else:
        np.testing.assert_array_equal(pixels, COLOUR)


@pytest.mark.parametrize("kind", ["RGBA", "LA", "P", "deep", "array", "gif"])
@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (255, 0)])
def test_lines_on_a_transparent_ground_are_seen(tmp_path, kind, ink, ground):
    source = np.full((16, 16, 4), ink, np.uint8)
    source[..., 3] = 255 * np.eye(16)
    path = tmp_path / ("a.gif" if kind == "gif" else "a.png")
    if kind == "deep":
        source = write_deep(path, source.astype("u2") * 257)
    elif kind in ("P", "gif"):
        indexed = Image.fromarray(np.eye(16, dtype="u1"))
        indexed.putpalette([ink] * 6)
        indexed.save(source := path, transparency=0, optimize=False)
    elif kind != "array":
        Image.fromarray(source).convert(kind).save(source := path)
    np.testing.assert_array_equal(seen(source), as_rgb(np.where(np.eye(16), ink, ground)))


def test_half_transparent_pixels_are_blended_and_an_unused_alpha_channel_is_ignored():
    assert seen(np.array([[[0, 0, 200, 51]]], "u1")).tolist() == [[[204, 204, 244]]]
    np.testing.assert_array_equal(seen(np.dstack([COLOUR, 0 * GREY])), COLOUR)


@pytest.mark.parametrize("suffix", [".tif", ".gif", ".png", ".webp"])
def test_every_page_is_read(tmp_path, caplog, suffix):
    first, *rest = (Image.new("RGB", (8, 8), (10 * n,) * 3) for n in range(24))
    first.save(path := tmp_path / f"a{suffix}", save_all=True, append_images=rest, lossless=True)
    assert [seen(page)[0, 0, 0] for page in list(decode_pages(path))] == list(range(0, 240, 10))
    load_image(path)
    assert "has 24 pages" in caplog.text


@pytest.mark.parametrize("pixels", [GREY, COLOUR], ids=["grey", "colour"])
def test_every_deep_page_is_read(tmp_path, pixels):
    pages = [np.roll(pixels, n, 0).astype("u2") * 16 for n in range(3)]
    cv2.imwritemulti(str(tmp_path / "a.tif"), [x[..., ::-1] if x.ndim == 3 else x for x in pages])
    np.testing.assert_array_equal(list(decode_pages(tmp_path / "a.tif")), pages)


def test_thumbnails_and_a_phones_second_frame_are_not_pages(tmp_path):
    with AppendingTiffWriter(tmp_path / "a.tif", new=True) as file:
        for size, kind in (((24, 32), 1), ((96, 128), 0), ((48, 64), 1)):
            picture(size).save(file, "TIFF", tiffinfo={254: kind})
            file.newFrame()
    picture((96, 128)).save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[picture((24, 32))])
    for path in (tmp_path / "a.tif", tmp_path / "a.jpg"):
        assert (count_pages(path), upright_size(path), load_image(path).size) == (1, (96, 128), (128, 96))


@pytest.mark.parametrize(
    ("suffix", "options"), [(".png", {"compress_level": 1}), (".tif", {"compression": "packbits"})]
)
def test_100_megapixels_give_no_warning_and_the_programs_own_pillow_still_does(tmp_path, suffix, options):
    Image.new("L", (10_000, 10_000)).save(path := tmp_path / f"a{suffix}", **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert upright_size(path) == decode(path).size == (10_000, 10_000)
        with pytest.raises(Image.DecompressionBombWarning):
            Image.open(path)


def test_another_thread_is_still_warned_while_we_read(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10_000)
    content, opened, original = write_deep(tmp_path / "a.png", GREY).read_bytes(), [], Image.open

    def open_here_and_in_another_thread(file):
        (thread := threading.Thread(target=lambda: opened.append(original(io.BytesIO(content))))).start()
        thread.join()
        return original(file)

    monkeypatch.setattr(Image, "open", open_here_and_in_another_thread)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        load_image(content)
    assert len(caught) == len(opened) == 1
