import errno
import hashlib
import json
import os
import re
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx
import pytest

from deploy_rcnn import Detector, UserError, workflows
from deploy_rcnn.description import Description
from deploy_rcnn.engine import toolchain as toolchains
from deploy_rcnn.engine.plan import BuildFailed, compile_graph, timing_cache_path
from deploy_rcnn.model.checkpoint import save_checkpoint
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.precision.gate import Drop, Gate
from deploy_rcnn.presets import PRESETS
from deploy_rcnn.runtime.cuda import Gpu
from deploy_rcnn.runtime.onnx_file import describe
from tests.support.engine_faults import damage, spoil_plugins
from tests.support.models import changed_onnx
from tests.support.pictures import assert_same, picture


def test_a_real_engine_is_a_plain_plan_with_its_description_beside_it(demo, toolchain):
    plan = demo.run.engine.path.read_bytes()
    described = json.loads(demo.run.engine.path.with_suffix(".engine.json").read_text())
    assert plan[1:4] == b"trt"
    assert described["plan_sha256"] == hashlib.sha256(plan).hexdigest()
    assert (described["library_version"], described["onnx"]) == (toolchain.version, "model.onnx")
    assert described["input_sizes"] == [[128, 192], [128, 224], [224, 128]]  # the training images', wide, upright


def test_building_and_predicting_need_no_pytorch(trained, toolchain, tmp_path):
    script = "import sys; sys.modules['torch'] = None; from deploy_rcnn.cli import main; main()"
    build = ["build", trained.onnx, "-o", tmp_path / "m.engine", "--size", "96x128", "--batch", "3"]
    for words, expected in ((build, "batch 3, input 96x128"), (["predict", trained.onnx, trained.images[0]], "found")):
        assert expected in subprocess.check_output([sys.executable, "-c", script, *words], text=True)


def test_data_chooses_the_tight_size(trained, tmp_path):
    picture((300, 300)).save(tmp_path / "square.png")
    assert workflows.build(trained.onnx, tmp_path / "m.onnx", data=tmp_path, lower_only=True).input_sizes[0] == (
        128,
        128,
    )


def test_a_graph_that_tensorrt_refuses_gives_its_reason(trained, toolchain, tmp_path):
    def add_unknown_op(model):
        next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Nonesuch"

    with pytest.raises(BuildFailed, match="Nonesuch"):
        workflows.build(changed_onnx(trained.onnx, tmp_path / "m.onnx", add_unknown_op), tmp_path / "m.engine")


def test_with_no_tensorrt_the_message_has_the_install_command(trained, tmp_path, command, monkeypatch):
    monkeypatch.setattr(toolchains, "find_spec", lambda name: None)
    result = command("build", trained.onnx, "-o", tmp_path / "m.engine")
    assert (result.status, list(tmp_path.iterdir())) == (2, [])
    assert "pip install tensorrt-rtx" in result.err


@pytest.mark.parametrize(
    ("library", "version", "plugins"),
    [
        ("tensorrt", "10.3.0", False),
        ("tensorrt", "10.9.0.34", True),
        ("tensorrt", "10.13.2", True),
        ("tensorrt_rtx", "11.0", False),
    ],
)
def test_plugins_need_full_tensorrt_10_9(library, version, plugins):
    pytest.importorskip("triton", reason="Triton is for Linux only")
    assert (toolchains.Toolchain(library, version, None).why_no_plugins is None) == plugins


def saved_lowering(folder):
    return json.loads((folder / "m.engine.json").read_text())["lowering"]


@pytest.mark.parametrize("faster", ["plugins", "plugin-free"])
def test_the_faster_lowering_is_kept_and_both_times_are_printed(trained, stand_in, tmp_path, command, faster):
    stand_in.milliseconds = {"plugins fp32": 7.5, "plugin-free fp32": 7.5, f"{faster} fp32": 2.25}
    result = command("build", trained.onnx, "-o", tmp_path / "m.engine", "--size", "128x192")
    assert (result.status, saved_lowering(tmp_path)) == (0, faster)
    assert re.search(rf"{faster} +fp32 +2.25 +kept", result.out)
    assert re.search(r"fp32 +7.50\n", result.out)


@pytest.mark.parametrize(
    ("fault", "said"),
    [("wrong", "differs from"), ("refused", "no such plugin"), ("abort", r"Aborted\). illegal address")],
)
def test_a_lowering_that_fails_costs_only_itself(trained, stand_in, tmp_path, command, fault, said):
    stand_in.spoil, stand_in.real_children = partial(spoil_plugins, fault), fault == "abort"
    stand_in.milliseconds = {"plugins fp32": 0.1}
    result = command("build", trained.onnx, "-o", tmp_path / "m.engine", "--size", "128x192")
    assert (result.status, saved_lowering(tmp_path)) == (0, "plugin-free")
    assert re.search(f"plugins +fp32 +failed: .*{said}", result.out)


@pytest.mark.parametrize(("cause", "status", "said"), [("disk", 2, "No space left"), ("gate", 1, "costs 9.00 points")])
def test_a_full_disk_or_a_failed_gate_stops_the_build(
    trained, stand_in, tmp_path, command, monkeypatch, cause, status, said
):
    tried = []

    def spoil(model, lowering):
        tried.append(lowering)
        if cause == "disk":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    stand_in.spoil = spoil
    monkeypatch.setattr(Gate, "judge", lambda gate, backend, progress: Drop(9.0 if backend.gpu else 0.0, 0.1))
    options = ["--precision", "fp16", "--data", trained.data / "val", "--size", "128x192"]
    result = command("build", trained.onnx, "-o", tmp_path / "m.engine", *options)
    assert (result.status, said in result.err, tried, list(tmp_path.iterdir())) == (status, True, ["plugins"], [])


def test_when_every_lowering_fails_each_reason_is_given(trained, stand_in, tmp_path):
    def refuse(model, lowering):
        raise BuildFailed(f"not as {lowering}")

    stand_in.spoil = refuse
    with pytest.raises(BuildFailed, match="not as plugins\nplugin-free: not as plugin-free"):
        workflows.build(trained.onnx, tmp_path / "m.engine")


@pytest.mark.parametrize(("int8", "slower"), [(3.0, True), (1.5, False)])
def test_int8_is_timed_against_fp16(reduced, stand_in, tmp_path, command, int8, slower):
    stand_in.milliseconds = {"plugins int8": int8, "plugins fp16": 2.0}
    result = command(
        "build", reduced["int8"], "-o", tmp_path / "m.engine", "--lowering", "plugins", "--size", "128x192"
    )
    assert (result.status, "INT8 is slower than FP16" in result.err) == (0, slower)
    assert re.search(r"fp16 +2.00 +timed for comparison", result.out)
    assert json.loads((tmp_path / "m.engine.json").read_text())["model"]["precision"] == "int8"


def test_a_driver_that_tensorrt_cannot_start_on_is_named(toolchain, monkeypatch):
    def null_builder(logger):
        raise TypeError("pybind11::init(): factory function returned nullptr")

    monkeypatch.setattr(f"{toolchain.library}.Builder", null_builder)
    with pytest.raises(toolchains.NoTensorRT, match=r"cannot initialise CUDA.*To fix it"):
        compile_graph(onnx.ModelProto(), "plugin-free", toolchain)


def test_an_engine_that_fails_its_check_does_not_get_the_name(trained, stand_in, tmp_path, command):
    assert command("build", trained.onnx, "-o", tmp_path / "m.engine", "--lowering", "plugins").status == 0
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    stand_in.spoil = lambda model, lowering: damage(model)
    result = command("build", trained.onnx, "-o", tmp_path / "m.engine", "--lowering", "plugins")
    assert (result.status, "first part at: head outputs" in result.err) == (1, True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.slow
@pytest.mark.parametrize("preset", [name for name in PRESETS if name != "tiny"])  # which the demo takes all the way
def test_every_preset_exports_agrees_and_builds(toolchain, tmp_path, preset):
    names = tuple(f"class {number}" for number in range(80 if preset == "r50-fpn" else 3))
    config = PRESETS[preset].config
    config = config.adjusted(proposals=30) if config.residual_head else config  # each runs a ResNet's last stage
    # It is compared on a small image, and built for its own sizes.
    small = replace(config, resize=replace(config.resize, short_side=192, long_side=256))
    model = FasterRCNN(Description(small, names, tuple(range(len(names)))))
    model.box_head.logits.bias.data[0] = 3  # so that it finds something
    save_checkpoint(model, tmp_path / "m.safetensors")
    exported = workflows.export(tmp_path / "m.safetensors", tmp_path / "m.onnx")
    onnx.checker.check_model(exported)
    (compared,) = workflows.parity(tmp_path / "m.safetensors", exported, data=[picture()], stages=True).comparisons
    assert [stage.agrees for stage in compared.stages] == [True] * 5
    whole = changed_onnx(exported, exported, partial(describe, description=replace(model.description, config=config)))
    built = workflows.build(whole, tmp_path / "m.engine")
    assert built.path.stat().st_size > exported.stat().st_size / 2
    assert preset != "r50-fpn" or built.input_sizes == ((800, 1344), (1344, 800))


def test_a_real_engine_builds_for_ranges_and_for_another_gpu_and_reports_its_progress(trained, toolchain, tmp_path):
    shares, ranges = [], {"size": ((96, 96), (160, 256)), "batch": (1, 4), "for_gpu": 8.9}
    workflows.build(
        trained.onnx, tmp_path / "m.engine", progress=lambda task, x: "Building" in task and shares.append(x), **ranges
    )
    described = json.loads((tmp_path / "m.engine.json").read_text())
    assert [described[key] for key in ("min_batch", "batch", "min_size")] == [1, 4, [96, 96]]
    assert described["input_sizes"] == [[160, 256], [224, 128]]  # an upright image is still not shrunk
    assert len(set(shares)) > 3
    assert toolchain.gpu or (shares == sorted(shares) and described["for_gpu"] == 89)


def test_within_its_ranges_an_engine_pads_no_more_than_the_checkpoint(trained, stand_in, tmp_path, command):
    result = command("build", trained.onnx, "-o", tmp_path / "m.engine", "--size", "96x96-224x224", "--batch", "1-3")
    assert "plugin-free, batch 1 to 3, input 96x96 to 224x224" in result.out
    assert "leaks GPU memory" in result.err
    assert stand_in.profiles == [{"images": ((1, 96, 96, 3), (3, 224, 224, 3)), "image_sizes": ((1, 2), (3, 2))}]
    images = [picture(size, seed) for seed, size in enumerate([(240, 320)] * 4 + [(240, 240), (300, 240), (240, 320)])]
    with Detector(tmp_path / "m.engine") as engine:
        for pair in zip(Detector(trained.onnx, "cpu")(images), engine(images), strict=True):
            assert_same(*pair)
        assert set(engine._backend._feeder.programs) == {(3, 128, 192), (1, 128, 192), (1, 128, 128), (1, 160, 128)}


@pytest.mark.parametrize(
    ("library", "here", "there", "later", "message"),
    [
        ("tensorrt", 90, 8.6, True, None),
        ("tensorrt", 75, 8.6, False, "both have compute capability 8.0"),
        ("tensorrt", 90, 8.7, False, "never for a Jetson"),
        ("tensorrt_rtx", 89, 12.0, False, None),
        ("tensorrt_rtx", 89, 9.0, False, "builds for compute capability 8.0"),
        ("tensorrt_rtx", 89, None, True, "needs full TensorRT"),
    ],
)
def test_only_the_portability_that_a_library_offers_is_taken(library, here, there, later, message):
    toolchain = toolchains.Toolchain(library, "11.4", Gpu("some", here))
    with pytest.raises(UserError, match=message) if message else nullcontext():
        assert toolchain.aimed_at(there, later).runs_here == (library == "tensorrt")


def test_each_gpu_and_version_has_a_timing_cache_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    kinds = [("tensorrt", version, Gpu(name, 90)) for version in ("10.9", "11.4") for name in ("H100 80/GB", "H200")]
    paths = {Path(timing_cache_path(toolchains.Toolchain(*kind))) for kind in kinds}
    assert (len(paths), {path.parent for path in paths}) == (4, {tmp_path / "deploy-rcnn"})
