import json

import pytest
from PIL import Image

from deploy_rcnn import workflows
from deploy_rcnn.data import Sample, read_dataset
from deploy_rcnn.data.shapes import write_shapes
from deploy_rcnn.engine import toolchain
from deploy_rcnn.presets import PRESETS
from deploy_rcnn.train import setup


def test_the_demo_finds_shapes_in_images_that_it_did_not_train_on(demo):
    assert (demo.test.split, demo.test.metrics.images) == ("test", 48)
    assert demo.test.metrics.ap50 >= 0.9
    assert demo.run.parity.verdict == "pass"
    drawing, original = (
        Image.open(path / "test_0000.jpg") for path in (demo.drawings, demo.drawings.with_name("data") / "test")
    )
    assert drawing.size == original.size
    assert drawing.tobytes() != original.tobytes()


def test_the_onnx_file_scores_as_the_checkpoint_does(demo, trained, command):
    for model in (trained.checkpoint, trained.onnx):
        result = command("eval", model, trained.data, "--split", "val", "--json").json
        assert result["ap"] == pytest.approx(demo.run.validation.ap, abs=0.001)
        assert set(result["per_class"]) == {"circle", "square", "triangle"}


def test_with_no_split_and_no_tensorrt_train_makes_one_and_skips_the_other(tmp_path, command, monkeypatch):
    monkeypatch.setattr(toolchain, "find_spec", lambda name: None)
    write_shapes(tmp_path / "data", {"pictures": 40})
    words = (
        "train",
        tmp_path / "data",
        "--out",
        tmp_path / "run",
        "--model",
        "tiny",
        "--epochs",
        8,
        "--size",
        "96x128",
    )
    result = command(*words)
    assert result.status == 0
    assert "Skipped the engine" in result.err
    assert "deploy-rcnn build" in result.out
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == [
        "best.safetensors",
        "model.onnx",
        "split.json",
    ]
    split = json.loads((tmp_path / "run/split.json").read_text())
    assert (len(split["train"]), len(split["val"]), len({*split["train"], *split["val"]})) == (34, 6, 40)

    weights = (tmp_path / "run/best.safetensors").read_bytes()
    again = command(*words)
    assert (again.status, "never overwritten" in again.err) == (2, True)
    assert (tmp_path / "run/best.safetensors").read_bytes() == weights


def test_the_limit_on_detections_is_fitted_to_crowded_images(trained):
    dataset = read_dataset(trained.data)
    crowded = Sample(None, (240, 320), [0] * 330, None, None, None)
    config = setup.describe(PRESETS["mobile"].config, dataset, [crowded]).config
    assert (config.max_detections, config.proposals) == (500, 1000)


@pytest.mark.gpu
def test_training_on_a_gpu(trained, tmp_path):
    run = workflows.train(trained.data, tmp_path, model="tiny", epochs=6, device="cuda")
    assert (run.validation.ap50 > 0.9, run.parity.verdict) == (True, "pass")
