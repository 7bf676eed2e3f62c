import subprocess
import sys

import pytest

from deploy_rcnn import workflows
from tests.support.models import change_weight, changed_checkpoint, changed_onnx
from tests.support.pictures import picture


@pytest.fixture(scope="module")
def saved(trained, tmp_path_factory):
    path, images = tmp_path_factory.mktemp("saved") / "reference.npz", [*trained.images[:6], picture((300, 200))]
    assert workflows.parity(trained.checkpoint, data=images, save=path).verdict == "saved"
    return path


def test_a_machine_with_no_pytorch_and_no_images_checks_against_it(trained, saved):
    script = "import sys; sys.modules['torch'] = None; from deploy_rcnn.cli import main; main()"
    output = subprocess.check_output([sys.executable, "-c", script, "parity", saved, trained.onnx], text=True)
    assert "on 7 images agree" in output


def test_it_serves_an_engine_that_pads_more_and_any_precision(trained, reduced, saved, stand_in, tmp_path):
    engine = workflows.build(trained.onnx, tmp_path / "m.engine").path
    assert workflows.parity(saved, engine, reduced["fp16"], reduced["int8"]).verdict == "pass"


def test_a_fault_fails_at_the_stages_that_it_holds(trained, saved, tmp_path):
    faulty = changed_onnx(
        trained.onnx, tmp_path / "m.onnx", lambda x: change_weight(x, "head.deltas.bias", lambda b: b + 0.1)
    )
    (result,) = workflows.parity(saved, faulty).comparisons
    assert (result.verdict, result.stage) == ("fail", "head outputs")


def test_a_close_call_is_still_told_from_a_fault(trained, saved, tmp_path):
    lowest = min(
        float(x.detections.scores.min()) for x in workflows.predict(trained.onnx, trained.images[:6], threshold=0)
    )
    stricter = changed_checkpoint(trained.checkpoint, tmp_path / "m.safetensors", score_threshold=lowest + 1e-5)
    workflows.parity(stricter, data=trained.images[:6], save=tmp_path / "r.npz")
    (result,) = workflows.parity(tmp_path / "r.npz", trained.onnx).comparisons
    assert (result.verdict, result.borderline) == ("pass", 1)


def test_another_size_and_a_cut_file_are_refused(trained, saved, stand_in, tmp_path, command):
    engine = workflows.build(trained.onnx, tmp_path / "m.engine", size=(160, 160)).path
    assert "was not saved for" in command("parity", saved, engine).err
    assert (
        command("parity", trained.checkpoint, engine, "--data", trained.images[0], "--save", tmp_path / "r.npz").status
        == 0
    )
    assert command("parity", tmp_path / "r.npz", engine).status == 0
    (tmp_path / "r.npz").write_bytes(saved.read_bytes()[:9000])
    assert "r.npz is not a whole file" in command("parity", tmp_path / "r.npz", engine).err
