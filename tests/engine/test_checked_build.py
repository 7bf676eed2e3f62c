import hashlib
import json
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import onnx
import pytest

from deploy_rcnn import Detector, UserError, workflows
from deploy_rcnn.description import Description
from deploy_rcnn.engine import toolchain as toolchains
from deploy_rcnn.engine.plan import BuildFailed, timing_cache_path
from deploy_rcnn.model.checkpoint import save_checkpoint
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.presets import PRESETS
from deploy_rcnn.runtime.cuda import Gpu
from tests.support.models import change_weight, changed_onnx
from tests.support.pictures import assert_same, picture


def damage(model):
    change_weight(model, "box_head.deltas.bias", lambda bias: bias + 0.5)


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


@pytest.mark.parametrize("fault", ["wrong", "refused"])
def test_plugins_that_fail_give_way_to_plugin_free(trained, stand_in, tmp_path, command, fault):
    def spoil(model, lowering):
        if lowering == "plugins" and fault == "refused":
            raise BuildFailed("no such plugin")
        if lowering == "plugins":
            damage(model)

    stand_in.spoil = spoil
    result = command("build", trained.onnx, "-o", tmp_path / "m.engine")
    assert (result.status, "The plugins did not work" in result.err) == (0, True)
    assert json.loads((tmp_path / "m.engine.json").read_text())["lowering"] == "plugin-free"


def test_an_engine_that_fails_its_check_does_not_get_the_name(trained, stand_in, tmp_path, command):
    assert "plugins" in command("build", trained.onnx, "-o", tmp_path / "m.engine").out
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    stand_in.spoil = lambda model, lowering: damage(model)
    result = command("build", trained.onnx, "-o", tmp_path / "m.engine", "--lowering", "plugins")
    assert (result.status, "first part at: head outputs" in result.err) == (1, True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.slow
@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_exports_agrees_and_builds(toolchain, tmp_path, preset):
    names = tuple(f"class {number}" for number in range(80 if preset == "r50-fpn" else 3))
    model = FasterRCNN(Description(PRESETS[preset].config, names, tuple(range(len(names)))))
    model.box_head.logits.bias.data[0] = 3  # so that it finds something
    save_checkpoint(model, tmp_path / "m.safetensors")
    exported = workflows.export(tmp_path / "m.safetensors", tmp_path / "m.onnx")
    onnx.checker.check_model(exported)
    (compared,) = workflows.parity(tmp_path / "m.safetensors", exported, data=[picture()], stages=True).comparisons
    assert [stage.agrees for stage in compared.stages] == [True] * 5
    built = workflows.build(exported, tmp_path / "m.engine")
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
    assert "batch 1 to 3, input 96x96 to 224x224" in result.out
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
