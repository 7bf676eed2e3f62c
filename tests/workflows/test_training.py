import csv
import json
import shutil

import pytest
from PIL import Image

from deploy_rcnn import workflows
from deploy_rcnn.data.shapes import write_shapes
from deploy_rcnn.engine import toolchain
from deploy_rcnn.model.checkpoint import load_checkpoint
from deploy_rcnn.train.settings import read_settings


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


@pytest.mark.slow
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
    assert [path.name for path in (tmp_path / "run").glob("model.*")] == ["model.onnx"]
    split = json.loads((tmp_path / "run/split.json").read_text())
    assert (len(split["train"]), len(split["val"]), len({*split["train"], *split["val"]})) == (34, 6, 40)

    weights = (tmp_path / "run/best.safetensors").read_bytes()
    again = command(*words)
    assert (again.status, "Give --resume" in again.err) == (2, True)
    assert (tmp_path / "run/best.safetensors").read_bytes() == weights


def test_a_run_holds_its_settings_metrics_and_plots(demo):
    folder = demo.run.checkpoint.parent
    settings, config = read_settings(folder / "settings.yaml"), load_checkpoint(demo.run.checkpoint).description.config
    assert (settings.model, settings.epochs, settings.anchor_sizes) == ("tiny", 6, config.anchor_sizes)
    rows = list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))
    assert float(rows[-1]["epoch"]) == 6
    assert float(rows[-1]["class_loss"]) < float(rows[0]["class_loss"]) / 3
    assert max(float(row["ap"] or 0) for row in rows) == pytest.approx(demo.run.validation.ap, abs=1e-5)
    plots = {path.stem: Image.open(path).convert("L").getextrema() for path in (folder / "plots").iterdir()}
    assert {name for name, (dark, light) in plots.items() if dark < light} == {
        "losses",
        "ap",
        "precision-recall",
        "detections",
    }

    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    scores = events.EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("ap")
    assert [x.value for x in scores] == pytest.approx([float(row["ap"]) for row in rows if row["ap"]], abs=1e-5)


def test_eval_writes_coco_results_that_pycocotools_scores_alike(trained, tmp_path, command):
    coco = pytest.importorskip("pycocotools.coco")
    from pycocotools.cocoeval import COCOeval

    data = shutil.copytree(trained.data / "val", tmp_path / "data")
    document, ids = json.loads((data / "annotations.json").read_text()), {1: 90, 2: 0, 3: 7}
    for row in document["categories"]:
        row["id"] = ids[row["id"]]
    for row in document["annotations"]:
        row |= {"category_id": ids[row["category_id"]], "area": row["bbox"][2] * row["bbox"][3], "iscrowd": 0}
    (data / "annotations.json").write_text(json.dumps(document))
    ours = command("eval", trained.onnx, data, "--coco", tmp_path / "r.json", "--json").json
    truth = coco.COCO(data / "annotations.json")
    theirs = COCOeval(truth, truth.loadRes(str(tmp_path / "r.json")), "bbox")
    for stage in (theirs.evaluate, theirs.accumulate, theirs.summarize):
        stage()
    assert (ours["ap"], ours["by_size"]["medium"]) == pytest.approx(theirs.stats[[0, 4]], abs=1e-6)
    assert "is an input" in command("eval", trained.onnx, data, "--coco", data / "annotations.json").err


@pytest.mark.gpu
def test_training_on_a_gpu(trained, tmp_path):
    run = workflows.train(trained.data, tmp_path, model="tiny", epochs=6, device="cuda")
    assert (run.validation.ap50 > 0.9, run.parity.verdict) == (True, "pass")
