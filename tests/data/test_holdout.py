import json
import shutil
from pathlib import Path

import pytest

from deploy_rcnn import UserError, workflows
from deploy_rcnn.data import read_dataset
from deploy_rcnn.data.holdout import split_json, training_split
from deploy_rcnn.data.shapes import write_shapes

MODEL = Path(__file__).parents[1] / "stored/0.1.0/model.onnx"
HELD = [4, 6, 19]  # of 20 images, with seed 0


def numbers(samples):
    return [int(sample.image.stem[-4:]) for sample in samples]


@pytest.fixture
def data(tmp_path):
    write_shapes(tmp_path / "data", {"pictures": 20}, (64, 96))
    return tmp_path / "data"


@pytest.fixture
def run(data, tmp_path):
    """The files that `train` leaves, with a model that needs no training."""
    dataset, folder = read_dataset(data), tmp_path / "run"
    folder.mkdir()
    shutil.copy(MODEL, folder)
    (folder / "settings.yaml").write_text(f"data: {data}")
    (folder / "split.json").write_bytes(split_json(dataset, *training_split(dataset, 0)))
    return folder


def test_a_seed_holds_out_the_images_that_it_did_in_release_020(data):
    assert numbers(training_split(read_dataset(data), 0)[1]) == HELD


def test_a_copy_of_a_held_out_image_is_not_trained_on(data):
    shutil.copy(data / f"pictures/pictures_{HELD[0]:04}.jpg", data / "pictures/pictures_0000.jpg")
    training, validation = training_split(read_dataset(data), 0)
    assert (numbers(training), numbers(validation)) == ([n for n in range(1, 20) if n not in HELD], HELD)


def test_copies_of_one_picture_cannot_be_split(data):
    first, *others = data.glob("*/*.jpg")
    for image in others:
        shutil.copy(first, image)
    with pytest.raises(UserError, match="not copies of each other"):
        training_split(read_dataset(data), 0)


def test_a_resumed_run_keeps_the_split_that_it_stored(data, tmp_path, caplog):
    names = {"train": [5, 1, 2], "val": [7]}
    stored = tmp_path / "split.json"
    stored.write_text(json.dumps({key: [f"pictures/pictures_{n:04}.jpg" for n in own] for key, own in names.items()}))
    assert list(map(numbers, training_split(read_dataset(data), 0, stored))) == list(names.values())
    assert "16 images are unused" in caplog.text


@pytest.mark.parametrize("place", ["same", "file", "copied", "moved"])
def test_eval_scores_only_what_the_run_held_out(run, data, tmp_path, place):
    if place in ("copied", "moved"):
        data = (shutil.copytree if place == "copied" else shutil.move)(data, tmp_path / "elsewhere")
    given = data / "pictures/annotations.json" if place == "file" else data
    result = workflows.evaluate(run / "model.onnx", given, coco=tmp_path / "found.json", device="cpu")
    assert (result.split, result.metrics.images) == ("val", 3)
    assert {row["image_id"] for row in json.loads((tmp_path / "found.json").read_text())} == set(HELD)


def test_eval_scores_other_data_whole_and_any_split_that_is_asked_for(run, data, tmp_path):
    write_shapes(tmp_path / "other", {"pictures": 5}, (64, 96), seed=1)
    cases = [(tmp_path / "other", None), (data, "all"), (data, "val")]
    results = [workflows.evaluate(run / "model.onnx", path, split=split, device="cpu") for path, split in cases]
    assert [(x.split, x.metrics.images) for x in results] == [("all", 5), ("all", 20), ("val", 3)]
