"""What TensorRT gets from the plugins, at the standard model's size. The kernels' numbers are tested in tests/ops."""

import re
import subprocess

import numpy as np
import pytest

from deploy_rcnn import contract
from deploy_rcnn.config import ModelConfig
from deploy_rcnn.engine.lowering import PLUGINS, lower
from rcnn_plugins import EMPTY
from rcnn_plugins.tuning import CANDIDATES
from tests.support import eager_kernels, real_tensorrt
from tools.op_graphs import one_node_model

triton = pytest.importorskip("triton", reason="Triton is for Linux only")

CONFIG = ModelConfig()
MAX_SHARED_BYTES = 48 * 1024  # more needs an opt-in that a plugin cannot make


def standard_nodes(dtype):
    starts = np.cumsum([0, 201600, 50400, 12600, 3150, 819], dtype="i4")
    dense = np.empty((1, starts[-1]), dtype), np.empty((1, starts[-1], 4), dtype), np.empty((starts[-1], 4), "f4")
    features = [np.empty((1, 256, 800 // stride, 1344 // stride), dtype) for stride in CONFIG.strides]
    pooling = {"strides": CONFIG.strides, "min_areas": CONFIG.level_areas, "crop_size": 7}
    yield contract.SELECT_PROPOSALS, [*dense, starts, np.empty((1, 2), "i4")], {"top_k": 1000, "min_size": 1e-3}
    for sampling_ratio, aligned in ((2, 0), (0, 1)):
        settings = {**pooling, "sampling_ratio": sampling_ratio, "aligned": aligned}
        yield contract.ROI_ALIGN, [*features, np.empty((1, 1000, 4), "f4")], settings
    for groups, score, kept in ((5, EMPTY, 1000), (80, 0.05, 100)):
        settings = {"iou_threshold": 0.5, "score_threshold": score, "max_output": kept}
        yield (
            contract.BATCHED_NMS,
            [np.empty((1, groups, 1000, 4), dtype), np.empty((1, groups, 1000), dtype)],
            settings,
        )


def compiled(worker, node, capability):
    model, _ = one_node_model(*node)
    feeds = {f"x{number}": x for number, x in enumerate(node[1])}
    return worker.submit(real_tensorrt.compile_graph, lower(model, PLUGINS, capability), feeds).result()


def assert_assembles(code, folder, name):
    (folder / "kernel.ptx").write_text(code)
    target = re.search(r"\.target (\w+)", code)[1]
    ptxas = [triton.knobs.nvidia.ptxas.path, "-v", f"--gpu-name={target}", "kernel.ptx"]
    assembled = subprocess.run(ptxas, cwd=folder, capture_output=True, text=True)
    assert assembled.returncode == 0, assembled.stderr
    assert " 0 bytes spill stores" in assembled.stderr, f"{name}: {assembled.stderr}"


def test_every_plugin_is_in_tensorrts_own_registry(compiling_tensorrt):
    version, names = compiling_tensorrt.submit(real_tensorrt.registered).result()
    assert version.startswith("11.")
    used = {n.op_type for node in standard_nodes("f4") for n in lower(one_node_model(*node)[0], PLUGINS).graph.node}
    assert set(names) == used - {"Identity"}
    assert len(names) == 8


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [
        (75, "f2"),
        (90, "f4"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(75, "f4"), (80, "f2"), (86, "f4"), (89, "f2"), (90, "f2")]
        ),
    ],
)
def test_ptx_assembles_and_takes_the_arguments_that_tensorrt_passes(compiling_tensorrt, tmp_path, capability, dtype):
    for kernel in (k for node in standard_nodes(dtype) for k in compiled(compiling_tensorrt, node, capability)):
        parameters = re.findall(r"\.param \.(\w+)[^,)]*_param_\d+", kernel.code)
        assert parameters == ["u64"] * len(kernel.formats) + ["u32"] * len(kernel.scalars) + ["u64"] * len(
            kernel.outputs
        )
        assert re.search(rf"\.reqntid {kernel.launch.block_x}\b", kernel.code)
        assert kernel.launch.shared_mem <= MAX_SHARED_BYTES
        assert ".py" not in kernel.code

        assert f".target sm_{capability}" in kernel.code
        assert_assembles(kernel.code, tmp_path, kernel.name)


@pytest.mark.parametrize(("dtype", "layout"), [("f2", "HWC8"), ("f4", "HWC")])
def test_roi_align_reads_channel_last_features_16_bytes_at_a_time(compiling_tensorrt, dtype, layout):
    (kernel,) = compiled(compiling_tensorrt, list(standard_nodes(dtype))[1], 75)
    assert kernel.formats == [layout] * 4 + ["LINEAR"]
    assert kernel.outputs == [([1, 1000, 7, 7, 256], np.dtype(dtype))]
    assert "ld.global.v4.b32" in kernel.code


@pytest.mark.parametrize(("capability", "architecture"), [(75, 75), (87, 86), (90, 90), (100, 89), (120, 89)])
def test_other_gpus_get_ptx_that_runs_on_later_ones(capability, architecture):
    from rcnn_plugins.ptx import architecture_for

    assert architecture_for(capability) == architecture


@pytest.mark.slow
@pytest.mark.parametrize("op", CANDIDATES)
def test_every_tuning_candidate_fits_a_plugin(compiling_tensorrt, tmp_path, op):
    """So that whichever wins can be taken."""
    for name, value in ((name, value) for name, values in CANDIDATES[op].items() for value in values[1:]):
        for ptx in compiling_tensorrt.submit(eager_kernels.compiled, op, 90, {name: value}).result():
            assert ptx.shared_bytes <= MAX_SHARED_BYTES, (name, value)
            assert_assembles(ptx.text, tmp_path, f"{ptx.entry} with {name} {value}")


@pytest.mark.parametrize("capability", [75, *(pytest.param(c, marks=pytest.mark.slow) for c in (80, 86, 89, 90))])
@pytest.mark.parametrize("op", ["candidates", "roi_align backward"])
def test_the_kernels_that_only_pytorch_launches_assemble(compiling_tensorrt, tmp_path, capability, op):
    for dtype in ("fp16", "bf16")[: 1 + (capability >= 80)]:
        (ptx,) = compiling_tensorrt.submit(eager_kernels.compiled, op, capability, {}, dtype).result()
        assert_assembles(ptx.text, tmp_path, ptx.entry)
