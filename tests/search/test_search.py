from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from PIL import Image

from deploy_rcnn import workflows
from deploy_rcnn.model.backend import TorchBackend
from deploy_rcnn.model.checkpoint import load_checkpoint
from deploy_rcnn.precision.gate import Drop, read_two_parts
from deploy_rcnn.runtime.onnx_file import describe, description_of, read_onnx
from deploy_rcnn.search import variants
from deploy_rcnn.search.trials import Search, Trial
from tests.support.pictures import network_input


def test_the_other_levels_are_unchanged_without_the_finest(trained):
    model, inputs = load_checkpoint(trained.checkpoint), network_input((96, 128), 1)
    whole, cut = (
        TorchBackend(x, "cpu", stages=True).infer(*inputs) for x in (model, variants.without_finest_level(model))
    )
    np.testing.assert_array_equal(cut["pyramid_0"], whole["pyramid_1"])
    np.testing.assert_array_equal(cut["objectness"], whole["objectness"][:, -cut["objectness"].size :])
    assert "pyramid_1" not in cut


@pytest.mark.parametrize("folder", ["", "val"])
def test_it_confirms_on_other_images_than_it_chooses_by(trained, folder):
    first, second = read_two_parts(trained.data / folder, ["circle"])
    assert (len(first.samples), len(second.samples)) == ((16, 16) if folder else (32, 48))
    assert not set(first.scored) & set(second.scored)


@pytest.mark.parametrize(("drops", "winner"), [({1: 0.2, 2: 0.9}, 2), ({1: 0.2, 2: 1.1}, 1), ({1: 3, 2: 3}, 0)])
def test_the_fastest_that_passes_on_both_parts_wins(trained, drops, winner):
    search = Search(nullcontext, None, None, 1.0, None)
    for number, (milliseconds, drop) in enumerate([(30, 0), (20, 0.1), (10, 1), (5, 1.01)]):
        describe(model := onnx.ModelProto(model_version=number), read_onnx(trained.onnx)[1])
        search.tried.append((Trial("fp32", (32, 32), 1, 1, milliseconds, drop), model))
    chosen = search.confirm(SimpleNamespace(judge=lambda model, _: Drop(drops[model.model_version], None)))
    assert (chosen.model_version, description_of(chosen).ap_drop) == (winner, drops.get(winner, 0))
    assert [trial.chosen for trial, _ in search.tried] == [number == winner for number in range(4)]


@pytest.mark.slow
def test_optimize_writes_a_winner_within_the_drop_and_a_plot(demo, trained, shared_exports, tmp_path, command):
    result = command(
        "optimize",
        trained.checkpoint,
        "--data",
        trained.data,
        "--max-ap-drop",
        8,
        "-o",
        tmp_path / "m.onnx",
        "--json",
        "--device",
        "cpu",
    )
    trials = result.json["trials"]
    (winner,) = (trial for trial in trials if trial["chosen"])
    assert {trial["precision"] for trial in trials} == {"fp32", "int8"}
    # Which one is the fastest depends on the clock.
    passing = [x for x in trials if max(x["ap_drop"], x["confirmed_drop"] or 0) <= 8]
    assert winner["milliseconds"] == min(x["milliseconds"] for x in passing)
    assert min(x["proposals"] for x in passing) < trials[0]["proposals"]
    assert len({tuple(x["input_size"]) for x in trials}) > 1
    drop = 100 * (demo.test.metrics.ap - workflows.evaluate(tmp_path / "m.onnx", trained.data, device="cpu").metrics.ap)
    assert drop == pytest.approx(winner["confirmed_drop"], abs=1e-3)
    assert drop <= 8
    assert Image.open(tmp_path / "m.onnx.png").size == (960, 600)


@pytest.mark.slow
def test_for_an_engine_the_candidates_are_engines(trained, stand_in, shared_exports, tmp_path, monkeypatch):
    monkeypatch.setattr("deploy_rcnn.workflows.optimizing.find_toolchain", stand_in.toolchain)
    monkeypatch.setattr("deploy_rcnn.search.trials.SCALES", ())
    monkeypatch.setattr("deploy_rcnn.search.structure.leaner_models", lambda model, *_: [model])
    result = workflows.optimize(trained.checkpoint, tmp_path / "m.engine", data=trained.data, max_ap_drop=5)
    assert [trial.precision for trial in result.trials] == ["fp32", "fp16", "int8"]
    assert workflows.evaluate(result.path, trained.data).metrics.ap50 > 0.9
