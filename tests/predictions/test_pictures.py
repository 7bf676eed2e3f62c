"""Pages, frames, unread formats and the model's value range, through `predict` and the bundle's client."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from PIL import Image, ImageSequence

from deploy_rcnn import Detector, workflows
from deploy_rcnn.decoding import decode_pages
from deploy_rcnn.folders import find_images
from deploy_rcnn.runtime.onnx_file import describe, description_of
from deploy_rcnn.runtime.onnx_runtime import OnnxBackend
from deploy_rcnn.runtime.pipeline import padded, prepare_for
from deploy_rcnn.video import timed_frames
from tests.support.deep_pictures import write_deep
from tests.support.models import changed_onnx
from tests.support.pictures import assert_same, picture
from tests.support.videos import VARYING, write_video

THERMAL = (29000, 29000 + 4 * 255)


def with_range(value_range, model):
    stored = description_of(model)
    describe(model, replace(stored, config=stored.config.adjusted(value_range=value_range)))


@pytest.fixture(scope="module")
def detector(trained):
    with Detector(trained.onnx, "cpu", threshold=0.5) as opened:
        yield opened


@pytest.fixture(scope="module")
def thermal_model(trained, tmp_path_factory):
    return changed_onnx(trained.onnx, tmp_path_factory.mktemp("thermal") / "m.onnx", partial(with_range, THERMAL))


def test_12_bits_give_what_8_do_with_a_remark(trained, detector, tmp_path, command):
    path = write_deep(tmp_path / "a.png", np.asarray(picture(), "u2") * 16)
    result = command("predict", trained.onnx, path, "--json")
    assert [x["box"] for x in result.json[0]["detections"]] == detector(picture()).boxes.tolist() != []
    assert "--value-range" in result.err


def test_the_stored_range_serves_detections_and_drawings(thermal_model, detector, tmp_path, caplog):
    path = write_deep(tmp_path / "a.png", np.asarray(picture(), "u2") * 4 + 29000)
    (prediction,) = workflows.predict(thermal_model, path, draw=tmp_path / "out", device="cpu")
    assert_same(expected := detector(picture()), prediction.detections)
    np.testing.assert_array_equal(Image.open(tmp_path / "out/a.png"), expected.draw(picture()))
    assert not caplog.text


@pytest.mark.parametrize(("name", "drawn"), [("a.tif", "a.tif"), ("a.png", "a.png.tif")])
def test_every_page_is_predicted_and_drawn(trained, detector, tmp_path, name, drawn):
    pages = [picture((96, 128 + seed), seed) if name == "a.tif" else picture((96, 128), seed) for seed in range(6)]
    pages[0].save(tmp_path / name, save_all=True, append_images=pages[1:])
    for _ in range(2):  # the second run knows the drawing as ours
        predictions = workflows.predict(trained.onnx, tmp_path / name, draw=tmp_path / "out", device="cpu")
    assert [(x.frame, x.time) for x in predictions] == [(number, None) for number in range(6)]
    for page, prediction, drawing in zip(pages, predictions, decode_pages(tmp_path / "out" / drawn), strict=True):
        assert_same(detector(page), prediction.detections)
        np.testing.assert_array_equal(drawing, prediction.detections.draw(page))


def test_heic_and_raw_files_are_named(trained, tmp_path, command, caplog):
    picture().save(tmp_path / "a.jpg")
    for name in ("b.HEIC", "c.dng"):
        (tmp_path / name).write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    for given in (tmp_path, tmp_path / "*"):
        result = command("predict", trained.onnx, given, "--json")
        assert (len(result.json), "b.HEIC" in result.err, "c.dng" in result.err) == (1, True, True)
    assert "Convert it" in command("predict", trained.onnx, tmp_path / "b.HEIC").err
    caplog.clear()
    assert (find_images(tmp_path), "b.HEIC" in caplog.text) == ([tmp_path / "a.jpg"], True)


def test_a_video_with_a_varying_rate_and_longer_sound_is_listed_and_drawn_at_its_times(trained, tmp_path, command):
    video = write_video(tmp_path / "v.mkv", "ffv1", times := VARYING[:36], sound=4)
    result = command("predict", trained.onnx, video, "--json", "--draw", tmp_path / "out")
    listed = [x["time"] for x in result.json]
    assert result.status == 0
    np.testing.assert_allclose(listed, times, atol=0.025)  # the sound starts first, by its encoder's delay
    np.testing.assert_allclose([x.time for x in timed_frames(tmp_path / "out/v.mkv.mp4")], listed, atol=0.001)


@pytest.mark.parametrize("kind", ["array", "pillow", "sequence"])
def test_frames_that_reuse_one_buffer_give_what_a_plain_loop_does(detector, tmp_path, kind):
    pictures = [picture((96, 128), seed) for seed in range(20)]

    def frames():
        array, image = np.empty((96, 128, 3), np.uint8), Image.new("RGB", (128, 96))
        for each in pictures:
            array[:] = each
            image.paste(each)
            yield array if kind == "array" else image

    pictures[0].save(tmp_path / "a.tif", save_all=True, append_images=pictures[1:])
    with Image.open(tmp_path / "a.tif") as file:
        streamed = list(detector.stream(ImageSequence.Iterator(file) if kind == "sequence" else frames()))
    for each, found in zip(pictures, streamed, strict=True):
        assert_same(detector(each), found)


def test_a_files_bytes_give_its_detections(trained, detector):
    content = trained.images[0].read_bytes()
    for given in (content, bytearray(content), memoryview(content)):
        assert_same(detector(trained.images[0]), detector(given))


def test_predicting_a_picture_does_not_import_pyav(trained):
    code = "import sys; from deploy_rcnn import workflows; workflows.predict(*sys.argv[1:], device='cpu')"
    arguments = [f"{code}; assert 'av' not in sys.modules", trained.onnx, trained.images[0]]
    subprocess.run([sys.executable, "-c", *arguments], check=True)


CLIENT = """
import sys, numpy as np
sys.modules["deploy_rcnn"] = None
import client

class Server:
    def infer(self, name, inputs):
        sent.append(np.frombuffer(inputs[0]._get_content(), np.uint8).reshape(inputs[0].shape()))
        return self
    def as_numpy(self, name):
        return np.zeros((1, 1, 4) if "boxes" in name else (1, 1), int)

sent = []
for path in sys.argv[1:]:
    client.detect_in_file(Server(), client.read_model(client.Path("model.json")), client.Path(path), 0)
np.savez("../sent.npz", *sent)
"""


def test_the_bundles_client_sends_the_pixels_that_the_onnx_file_is_given(thermal_model, tmp_path):
    """The server here only records the requests. test_server.py has a real one."""
    pytest.importorskip("tritonclient.grpc")
    thermal = np.asarray(picture(), "u2") * 4 + 29000
    Image.fromarray(np.dstack([picture(), picture(seed=1).convert("L")])).save(tmp_path / "transparent.png")
    picture().save(tmp_path / "pages.tif", save_all=True, append_images=[picture(seed=1)])
    files = [
        write_deep(tmp_path / "colour.png", thermal),
        write_deep(tmp_path / "grey.tif", thermal[..., 0].astype("f4")),
        tmp_path / "transparent.png",
    ]
    folder = workflows.bundle(thermal_model, tmp_path / "bundle").folder
    assert json.loads((folder / "model.json").read_text())["resize"]["value_range"] == list(THERMAL)
    subprocess.run([sys.executable, "-c", CLIENT, *files, tmp_path / "pages.tif"], cwd=folder, check=True)
    sent = list(np.load(tmp_path / "sent.npz").values())
    with OnnxBackend(thermal_model, "cpu") as backend:
        given = [padded([prepare_for(backend, x)])[0] for x in (*files, picture(), picture(seed=1))]
    for theirs, ours in zip(sent, given, strict=True):
        np.testing.assert_array_equal(theirs, ours)
    np.testing.assert_array_equal(sent[0], sent[3])  # the thermal copy, and the 8 bits that it was made of
