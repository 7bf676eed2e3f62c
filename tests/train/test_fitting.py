import numpy as np
import pytest
import torch

from deploy_rcnn.data import Sample
from deploy_rcnn.errors import UserError
from deploy_rcnn.ops.anchors import cell_anchors
from deploy_rcnn.presets import PRESETS
from deploy_rcnn.train.fitting import Machine, config_of, fit
from deploy_rcnn.train.settings import Settings, read_settings


def samples(width, height, count=5, images=200, size=(480, 640)):
    sides = np.random.default_rng(0).uniform(0.8, 1.25, (images, count, 2)) * (width, height)
    labels, crowd = np.zeros(count, int), np.zeros(count, bool)
    return [Sample(None, size, np.hstack([0 * own, own]), labels, crowd, None) for own in sides]


def fitted(data, preset="mobile", machine=None, **given):
    settings = fit(Settings(**given), PRESETS[preset], data, machine or Machine())
    return settings, config_of(settings, PRESETS[preset].config)


@pytest.mark.parametrize("preset", ["mobile", "r50-fpn"])
@pytest.mark.parametrize("sides", [(7, 7), (300, 15), (10, 150), (60, 60), (400, 350)])
def test_some_anchor_fits_objects_of_any_size_and_shape(preset, sides):
    _, config = fitted(samples(*sides), preset)
    box = torch.tensor(sides) * config.resize.resized((480, 640))[0] / 480
    anchors = 2 * torch.cat([cell_anchors(row, config.anchor_ratios) for row in config.anchor_sizes])[:, 2:]
    shared = torch.minimum(anchors, box).prod(1)
    assert (shared / (anchors.prod(1) + box.prod() - shared)).max() > 0.5


def test_small_objects_get_more_pixels_and_a_finer_level_and_large_ones_keep_the_coarsest():
    small, large = (fitted(samples(side, side))[1] for side in (7, 400))
    assert (small.resize.short_side, small.strides) == (480, (4, 8, 16))
    assert (large.resize.short_side, large.strides) == (320, (8, 16, 32))
    assert fitted(samples(400, 400), minutes=1)[1].resize.short_side < 320


def test_the_limit_on_detections_is_fitted_to_crowded_images():
    _, config = fitted(samples(30, 30, count=330, images=1))
    assert (config.max_detections, config.proposals) == (500, 1000)


@pytest.mark.parametrize(("gigabytes", "images", "batch"), [(80, 5000, 16), (80, 100, 4), (6, 5000, 2)])
def test_a_gpus_batch_follows_its_memory_and_the_rate_follows_the_batch(gigabytes, images, batch):
    settings, _ = fitted(samples(90, 90, images=images), "r50-fpn", Machine("cuda", "bf16", gigabytes * 10**9))
    assert (settings.batch_size, settings.learning_rate) == (batch, pytest.approx(2e-4 * (batch / 4) ** 0.5, rel=0.05))


def test_what_the_user_sets_is_kept_and_the_saved_file_reads_back_whole(tmp_path):
    (tmp_path / "s.yaml").write_text(
        "\ufeffdata: no\r\nlearning-rate: 1e-3\r\nmirror: false\r\nsize: 256x320\r\nminutes: 2\r\nseed:\r\n"
    )
    given = read_settings(tmp_path / "s.yaml")
    assert given == Settings(data=str(tmp_path / "no"), learning_rate=1e-3, mirror=False, size=(256, 320), minutes=2)
    settings = fit(given, PRESETS["mobile"], samples(60, 60), Machine())
    assert (settings.given().items() >= given.given().items(), settings.epochs) == (True, None)
    (tmp_path / "saved.yaml").write_bytes(settings.to_yaml())
    assert read_settings(tmp_path / "saved.yaml") == settings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1", "no setting 'lr'"),
        ("batch_size: 0", "batch_size"),
        ("zoom: [1]", "zoom"),
        ("format_version: 99", "version 99"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, text, message):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        read_settings(tmp_path / "s.yaml")
