import hashlib
import json
import subprocess
import sys

import onnx
import pytest

from deploy_rcnn import workflows
from deploy_rcnn.description import Description
from deploy_rcnn.engine import toolchain as toolchains
from deploy_rcnn.engine.plan import BuildFailed
from deploy_rcnn.model.checkpoint import save_checkpoint
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.presets import PRESETS
from tests.support.models import change_weight, changed_onnx
from tests.support.pictures import picture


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
