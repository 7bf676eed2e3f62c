import json

import pytest

from deploy_rcnn import Detector
from tests.support.models import changed_checkpoint


@pytest.fixture(scope="module")
def results(trained, tmp_path_factory):
    """Rounded, as many scripts write them."""
    rows = [
        {
            "image_id": number,
            "category_id": label + 1,
            "bbox": [round(v, 1) for v in (x1, y1, x2 - x1, y2 - y1)],
            "score": round(score, 3),
        }
        for number, found in enumerate(Detector(trained.checkpoint)(trained.images[:12]))
        for (x1, y1, x2, y2), score, label in zip(
            found.boxes.tolist(), found.scores.tolist(), found.labels.tolist(), strict=True
        )
    ]
    path = tmp_path_factory.mktemp("results") / "results.json"
    path.write_text(json.dumps(rows))
    return path


@pytest.mark.parametrize(
    ("settings", "status"),
    [({}, 0), ({"aligned": False}, 1), ({"delta_weights": (5, 5, 5, 5)}, 1), ({"nms_iou": 0.95}, 1)],
)
def test_a_results_file_tells_a_right_convention_from_a_wrong_one(
    trained, results, tmp_path, command, settings, status
):
    model = changed_checkpoint(trained.checkpoint, tmp_path / "m.safetensors", **settings)
    assert command("parity", results, model, "--data", trained.data / "test").status == status


def test_an_empty_results_file_proves_nothing(trained, tmp_path, command):
    (tmp_path / "none.json").write_text("[]")
    assert command("parity", tmp_path / "none.json", trained.onnx, "--data", trained.data).status == 3


def test_ids_that_fit_several_splits_and_files_of_another_kind_are_refused(trained, results, command):
    for reference, message in (
        (results, "fit the splits"),
        (trained.data / "test/annotations.json", "not a COCO results"),
    ):
        result = command("parity", reference, trained.onnx, "--data", trained.data)
        assert (result.status, message in result.err) == (2, True)
