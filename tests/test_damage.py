"""Each reader of a model, a picture or a stored result, on seeded damage. Label files are in `data/test_formats.py`."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy

from deploy_rcnn import CheckFailed, Detector, UserError, workflows
from deploy_rcnn.data import read_dataset
from deploy_rcnn.data.coco_results import read_results
from deploy_rcnn.data.shapes import write_shapes
from deploy_rcnn.files import sha256
from deploy_rcnn.preprocess import load_image, upright_size
from deploy_rcnn.runtime.engine_file import read_engine
from deploy_rcnn.train.settings import read_settings
from deploy_rcnn.video import timed_frames, video_writer
from tests.support.pictures import picture

STORED = Path(__file__).with_name("stored")
ONNX, CHECKPOINT, PICTURE = (STORED / "0.1.0" / name for name in ("model.onnx", "model.safetensors", "picture.png"))
VALUES = [b"null", b"0", b"-1", b"7", b"1e99", b"99999999999", b"[]", b"[[]]", b"[0]", b"{}", b'"x"', b'""', b"true"]


def other_bytes(whole, rng):
    """Cut short, or with a few bytes changed, more often near either end, where headers are."""
    place = int(rng.beta(0.2, 0.4) * (len(whole) - 4))
    return whole[:place] if rng.random() < 0.2 else whole[:place] + rng.bytes(4) + whole[place + 4 :]


def other_value(whole, rng):
    """Still JSON or YAML."""
    values = list(re.finditer(rb'(?<=[:\[, ])(-?\d[\d.e-]*|true|false|null|"[^"]*"(?!:))|\[[^\[\]]*\]', whole))
    start, end = values[rng.integers(len(values))].span()
    return whole[:start] + VALUES[rng.integers(len(VALUES))] + whole[end:]


def assert_survives(whole, damage, store, read, tries=100):
    rng, refused = np.random.default_rng(0), 0
    store(whole)
    read()
    for _ in range(tries):
        store(damage(whole, rng))
        try:
            read()
        except (UserError, CheckFailed):
            refused += 1
    assert refused >= tries / 20


def detect_with(path):
    found = Detector(path, "cpu")(PICTURE)
    assert len(found.names) == len(found.boxes)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp", ".bmp", ".gif", ".ppm"])
def test_a_picture(tmp_path, suffix):
    image, path = picture((24, 32)), tmp_path / f"a{suffix}"
    image.getexif()[0x0112] = 6
    image.save(path, exif=image.getexif().tobytes())
    assert_survives(path.read_bytes(), other_bytes, path.write_bytes, lambda: (upright_size(path), load_image(path)))


def test_a_video(tmp_path):
    with video_writer(path := tmp_path / "a.mp4", 10, (48, 64)) as add:
        for seed in range(3):
            add(np.asarray(picture((48, 64), seed)))
    assert_survives(path.read_bytes(), other_bytes, path.write_bytes, lambda: list(timed_frames(path)))


@pytest.mark.parametrize("source", [ONNX, CHECKPOINT], ids=lambda path: path.suffix)
def test_a_models_bytes(tmp_path, source):
    path = tmp_path / source.name
    assert_survives(source.read_bytes(), other_bytes, path.write_bytes, lambda: detect_with(path), 40)


def test_an_onnx_files_description(tmp_path):
    model, path = onnx.load(ONNX), tmp_path / "m.onnx"

    def store(text):
        onnx.helper.set_model_props(model, {"deploy_rcnn": text.decode()})
        onnx.save(model, path)

    assert_survives(model.metadata_props[-1].value.encode(), other_value, store, lambda: detect_with(path))


def test_a_checkpoints_description(tmp_path):
    weights, path = safetensors.numpy.load_file(CHECKPOINT), tmp_path / "m.safetensors"
    with safetensors.safe_open(CHECKPOINT, "np") as file:
        whole = file.metadata()["deploy_rcnn"].encode()

    def store(text):
        safetensors.numpy.save_file(weights, path, {"deploy_rcnn": text.decode()})

    assert_survives(whole, other_value, store, lambda: detect_with(path))


@pytest.mark.parametrize("damage", [other_bytes, other_value])
def test_an_engines_description(tmp_path, damage):
    (path := tmp_path / "m.engine").write_bytes(b"plan")
    whole = json.loads((STORED / "0.1.0/model.engine.json").read_text()) | {"plan_sha256": sha256(b"plan")}

    def read():
        engine = read_engine(path)
        assert engine.rebuild_command and engine.description.shapes.accepted_sizes

    assert_survives(json.dumps(whole).encode(), damage, (tmp_path / "m.engine.json").write_bytes, read)


@pytest.mark.parametrize("damage", [other_bytes, other_value])
def test_a_runs_settings(tmp_path, damage):
    path = Path(shutil.copy(STORED / "0.2.0/run/settings.yaml", tmp_path))
    assert_survives(path.read_bytes(), damage, path.write_bytes, lambda: read_settings(path))


def test_a_saved_reference(tmp_path):
    workflows.parity(ONNX, data=[PICTURE], save=(path := tmp_path / "r.npz"))
    assert_survives(path.read_bytes(), other_bytes, path.write_bytes, lambda: workflows.parity(path, ONNX), 40)


@pytest.mark.parametrize("damage", [other_bytes, other_value])
def test_coco_results(tmp_path, damage):
    write_shapes(tmp_path / "data", {"val": 2})
    dataset, path = read_dataset(tmp_path / "data"), tmp_path / "r.json"
    whole = json.dumps([{"image_id": 1, "category_id": 2, "bbox": [1, 2, 3, 4], "score": 0.5}]).encode()
    assert_survives(whole, damage, path.write_bytes, lambda: read_results(path, dataset))


def test_coco_results_that_are_not_finite_are_refused(tmp_path):
    write_shapes(tmp_path / "data", {"val": 2})
    (tmp_path / "r.json").write_text('[{"image_id": 1, "category_id": 2, "bbox": [1, 2, 3, 4], "score": NaN}]')
    with pytest.raises(UserError, match="not finite, for the image 1"):
        read_results(tmp_path / "r.json", read_dataset(tmp_path / "data"))
