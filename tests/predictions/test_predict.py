import csv
import json
import os
import shutil
from dataclasses import replace

import numpy as np
import psutil
import pytest

from deploy_rcnn import Detector, UserError, workflows
from deploy_rcnn.runtime.onnx_file import describe, description_of
from deploy_rcnn.video import length_and_rate, timed_frames, video_writer
from tests.support.models import changed_onnx
from tests.support.pictures import assert_same, picture


def write_video(path, frames, rate=12.5):
    pictures = [np.asarray(picture(seed=seed)) for seed in range(8)]
    with video_writer(path, rate, (240, 320)) as add:
        for number in range(frames):
            add(pictures[number % 8])
    return path


def test_json_and_csv_are_cut_at_the_threshold_and_coco_results_are_not(trained, tmp_path, command, monkeypatch):
    def rename(model):
        describe(model, replace(description_of(model), classes=("=1+1", 'b,"c"', "é"), category_ids=(0, 7, 90)))

    monkeypatch.chdir(tmp_path)
    model, names = changed_onnx(trained.onnx, tmp_path / "m.onnx", rename), ["000042.jpg", "@b.jpg"]
    for name, source in zip(names, trained.images, strict=False):
        shutil.copy(source, name)
    everything = Detector(model)(names)
    cut = float(np.median(everything[0].scores))
    shown = command("predict", model, "*.jpg", "--threshold", cut, "-o", "r.json", "--coco", "coco.json", "--json").json
    assert command("predict", model, "*.jpg", "--threshold", cut, "-o", "r.csv").out == "Wrote r.csv, for 2 images.\n"
    assert json.loads((tmp_path / "r.json").read_text()) == shown

    rows = list(csv.DictReader((tmp_path / "r.csv").read_text().splitlines()))
    kept = [(x["image"], row) for x in shown for row in x["detections"]]
    assert [(x["image"].lstrip("'"), x["label"].lstrip("'")) for x in rows] == [
        (name, row["label"]) for name, row in kept
    ]
    assert not any(cell.startswith(("=", "@")) for row in rows for cell in row.values())
    assert float(rows[0]["y2"]) == pytest.approx(kept[0][1]["box"][3], abs=0.01)

    results = json.loads((tmp_path / "coco.json").read_text())
    assert len(results) == sum(map(len, everything)) > len(rows)
    assert {x["image_id"] for x in results} == {42, "@b"}
    x1, y1, x2, y2 = everything[0].boxes[0]
    assert results[0]["bbox"] == pytest.approx([x1, y1, x2 - x1, y2 - y1], abs=1e-3)
    assert results[0]["category_id"] == (0, 7, 90)[everything[0].labels[0]]


def test_an_unreadable_file_is_reported_and_the_rest_are_done(trained, tmp_path, command):
    (folder := tmp_path / "in").mkdir()
    for name in ("a.jpg", os.fsdecode(b"c\xff.jpg")):
        shutil.copy(trained.images[0], folder / name)
    (folder / "b.jpg").write_bytes(trained.images[0].read_bytes()[:900])
    (tmp_path / "v.mp4").write_text("no video")
    result = command(
        "predict",
        trained.onnx,
        folder,
        tmp_path / "v.mp4",
        "--json",
        "--draw",
        tmp_path / "out",
        "-o",
        tmp_path / "r.json",
    )
    assert (result.status, len(result.json), len(list((tmp_path / "out/in").iterdir()))) == (2, 2, 2)
    assert json.loads((tmp_path / "r.json").read_text()) == result.json
    assert all(text in result.err for text in ("b.jpg", "v.mp4", "2 of the 4 files"))
    with pytest.raises(UserError, match="None of the 2"):
        workflows.predict(trained.onnx, [folder / "b.jpg", tmp_path / "v.mp4"], output=tmp_path / "r.json")
    assert json.loads((tmp_path / "r.json").read_text()) == result.json


def test_videos_give_each_frames_detections_and_a_drawn_video(trained, tmp_path):
    videos = [write_video(tmp_path / "é 1.mp4", 9), write_video(tmp_path / "b%d.avi", 3)]
    frames = [frame.pixels for frame in timed_frames(videos[0])]
    assert np.abs(frames[1].astype(int) - picture(seed=1)).mean() < 5  # so the channels are in order
    predictions = workflows.predict(trained.onnx, videos, draw=tmp_path / "out", threshold=0.2)
    assert [x.frame for x in predictions] == [*range(9), *range(3)]
    for frame, prediction in zip(frames, predictions, strict=False):
        assert_same(Detector(trained.onnx, threshold=0.2)(frame), prediction.detections)
    assert {x.name: length_and_rate(x) for x in (tmp_path / "out").iterdir()} == {
        "é 1.mp4": (9, 12.5),
        "b%d.avi.mp4": (3, 12.5),
    }
    drawn, expected = (
        next(timed_frames(tmp_path / "out/é 1.mp4")).pixels.astype(int),
        predictions[0].detections.draw(frames[0]),
    )
    assert np.abs(drawn - expected).mean() < np.abs(drawn - frames[0]).mean()


def test_a_video_that_is_cut_short_gives_its_frames_and_says_so(trained, tmp_path, command):
    whole = write_video(tmp_path / "v.avi", 40).read_bytes()
    (tmp_path / "v.avi").write_bytes(whole[: len(whole) // 2])
    result = command("predict", trained.onnx, tmp_path / "v.avi", "--json")
    assert (result.status, "of 40 frames" in result.err, 5 < len(result.json) < 30) == (2, True, True)


@pytest.mark.slow
def test_a_long_video_streams_in_flat_memory(trained, tmp_path):
    stream = workflows.stream_predictions(trained.onnx, write_video(tmp_path / "v.mp4", 700), output=tmp_path / "r.csv")
    used = [psutil.Process().memory_info().rss for _ in stream]
    assert (len(used), used[-1] - used[100] < 30e6) == (700, True)  # the frames alone are 140 MB
