"""Training on copies of the drawn data with more than 8 bits."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from deploy_rcnn import workflows
from deploy_rcnn.data import read_dataset
from deploy_rcnn.data.shapes import write_shapes
from deploy_rcnn.model.checkpoint import load_checkpoint
from deploy_rcnn.presets import PRESETS
from deploy_rcnn.train.batches import Loader
from deploy_rcnn.train.fitting import Machine, config_of, fit
from deploy_rcnn.train.settings import Settings, read_settings
from deploy_rcnn.workflows.training import DEMO_EPOCHS, learn_only
from tests.support.deep_pictures import write_deep


def twelve_bits(pixels):
    return (pixels * (4095 / 255)).round().astype("u2")


def thermal(pixels):
    """A band of ten degrees, in hundredths of a kelvin."""
    return pixels.astype("u2") * 4 + 29000


def deep_copy(data, folder, deepen, splits=("train", "val")):
    for split in splits:
        (folder / split).mkdir(parents=True)
        document = json.loads((data / split / "annotations.json").read_text())
        for image in document["images"]:
            pixels = deepen(np.asarray(Image.open(data / split / image["file_name"])))
            image["file_name"] = image["file_name"].replace(".jpg", ".tif")
            write_deep(folder / split / image["file_name"], pixels)
        (folder / split / "annotations.json").write_text(json.dumps(document))
    return folder


def fitted(data, inherited=None, **given):
    preset = replace(PRESETS["tiny"], config=PRESETS["tiny"].config.adjusted(value_range=inherited))
    samples = read_dataset(data).splits["train"]
    settings = fit(Settings(**given), preset, samples, Machine())
    return settings, Loader(samples, config_of(settings, preset.config).resize, settings)


@pytest.fixture
def few(tmp_path):
    write_shapes(tmp_path / "8", {"train": 8, "val": 2}, (96, 128))
    return tmp_path / "8"


@pytest.mark.parametrize(
    ("deepen", "value_range"),
    [(twelve_bits, (0, 4095)), (lambda x: x.astype("u2") * 257, (0, 65535)), (lambda x: x.astype("f4") / 255, (0, 1))],
    ids=["12 bits", "16 bits", "floats"],
)
def test_a_usual_bit_depth_trains_on_the_very_batches_of_8_bits(few, tmp_path, deepen, value_range):
    (shallow, expected), (deep, loader) = fitted(few), fitted(deep_copy(few, tmp_path / "deep", deepen))
    assert (shallow.value_range, deep) == (None, replace(shallow, value_range=value_range))
    np.testing.assert_array_equal(next(loader.from_step(0)).images, next(expected.from_step(0)).images)


def test_a_band_is_fitted_and_saved_unless_one_is_given_or_an_inherited_one_suits(few, tmp_path):
    settings = fitted(data := deep_copy(few, tmp_path / "deep", thermal))[0]
    assert settings.value_range == pytest.approx((29000, 30020), abs=80)
    (tmp_path / "settings.yaml").write_bytes(settings.to_yaml())
    assert read_settings(tmp_path / "settings.yaml") == settings
    assert fitted(data, value_range=(1, 2))[1].resize.value_range == (1, 2)
    assert fitted(data, inherited=(28500, 31000))[1].resize.value_range == (28500, 31000)
    assert fitted(data, inherited=(0, 4095))[1].resize.value_range == settings.value_range


@pytest.mark.slow
def test_thermal_data_trains_to_the_ap_of_8_bits(trained, plenty, tmp_path, caplog):
    """The demo is the same run on 8 bits. 12 bits need no run here, as they give the same batches."""
    learn_only(deep_copy(trained.data, tmp_path / "data", thermal), tmp_path / "run", model="tiny", epochs=DEMO_EPOCHS)
    best = tmp_path / "run/best.safetensors"
    assert load_checkpoint(best).description.config.resize.value_range == pytest.approx((29000, 30020), abs=80)
    ap = workflows.evaluate(best, deep_copy(plenty.data, tmp_path / "test", thermal, ["test"]), device="cpu").metrics.ap
    assert plenty.ap > 0.5
    assert ap == pytest.approx(plenty.ap, abs=0.02)
    assert "--value-range" not in caplog.text
