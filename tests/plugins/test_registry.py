"""What TensorRT gets from the plugins, at the standard model's size. The kernels' numbers are tested in tests/ops."""

import re
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from onnx import helper

from deploy_rcnn import contract
from deploy_rcnn.config import ModelConfig
from deploy_rcnn.engine.lowering import PLUGINS, lower
from deploy_rcnn.engine.op_models import one_node_model
from rcnn_plugins import EMPTY, NAMESPACE
from rcnn_plugins.tuning import CANDIDATES
from tests.support import eager_kernels, real_tensorrt
from tests.support.plugin_graph import kernel_of
from tests.support.ptx.program import parse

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


def lowered_nodes(node, capability=None):
    model, _ = one_node_model(*node)
    return [each for each in lower(model, PLUGINS, capability).graph.node if each.domain]


def compiled(worker, node, capability):
    """What TensorRT is handed for each of an op's plugins."""
    tensors = {f"x{number}": (x.shape, x.dtype.name) for number, x in enumerate(node[1])}
    for each in lowered_nodes(node, capability):
        kernel = kernel_of(worker, each, [tensors[name] for name in each.input])
        tensors.update(zip(each.output, kernel.outputs, strict=True))
        yield kernel


@cache
def spilled_bytes(text):
    """Of registers, once `ptxas` has assembled it."""
    target = re.search(r"\.target (\w+)", text)[1]
    with TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(text)
        ptxas = [triton.knobs.nvidia.ptxas.path, "-v", f"--gpu-name={target}", "kernel.ptx"]
        assembled = subprocess.run(ptxas, cwd=folder, capture_output=True, text=True)
    assert assembled.returncode == 0, assembled.stderr
    return int(re.search(r"(\d+) bytes spill stores", assembled.stderr)[1])


def test_every_plugin_is_in_tensorrts_own_registry(compiling_tensorrt):
    used = {each.op_type for node in standard_nodes("f4") for each in lowered_nodes(node)}
    assert used
    assert compiling_tensorrt.submit(real_tensorrt.registered).result() == used


def test_a_node_that_another_release_lowered_is_refused_with_what_to_do(compiling_tensorrt):
    op = next(standard_nodes("f4"))
    first = lowered_nodes(op)[0].op_type
    node = helper.make_node(first, [], [], plugin_namespace=NAMESPACE, aot=1, capability=75, settings='{"top_k": 1000}')
    with pytest.raises(ValueError, match=r"another release lowered this graph.*--lower-only"):
        kernel_of(compiling_tensorrt, node, [((1, 9), "float32"), ((2,), "int32")])


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [
        (75, "f2"),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(80, "f4"), (86, "f2"), (89, "f4"), (90, "f2")]),
    ],
)
def test_ptx_assembles_and_takes_the_arguments_that_tensorrt_passes(compiling_tensorrt, capability, dtype):
    kernels = [kernel for node in standard_nodes(dtype) for kernel in compiled(compiling_tensorrt, node, capability)]
    assert len({kernel.entry for kernel in kernels}) == len({kernel.text for kernel in kernels}) > 1
    for kernel in kernels:
        program = parse(kernel.text)
        sizes = [8] * len(kernel.formats) + [4] * len(kernel.scalars) + [8] * len(kernel.outputs)
        assert (list(program.parameters.values()), program.threads) == (sizes, kernel.threads)
        assert kernel.shared_bytes <= MAX_SHARED_BYTES
        assert ".py" not in kernel.text

        assert f".target sm_{capability}" in kernel.text
        assert not spilled_bytes(kernel.text), kernel.plugin


@pytest.mark.parametrize(("dtype", "layout"), [("f2", "HWC8"), ("f4", "HWC")])
def test_roi_align_reads_channel_last_features_16_bytes_at_a_time(compiling_tensorrt, dtype, layout):
    *_, kernel = compiled(compiling_tensorrt, list(standard_nodes(dtype))[1], 75)
    assert kernel.formats[:5] == [layout] * 4 + ["LINEAR"]
    assert kernel.outputs == [((1, 1000, 7, 7, 256), np.dtype(dtype).name)]
    assert "ld.global.v4.b32" in kernel.text


@pytest.mark.parametrize(("capability", "architecture"), [(75, 75), (87, 86), (90, 90), (100, 89), (120, 89)])
def test_other_gpus_get_ptx_that_runs_on_later_ones(capability, architecture):
    from rcnn_plugins.ptx import architecture_for

    assert architecture_for(capability) == architecture


@pytest.mark.slow
@pytest.mark.parametrize("op", CANDIDATES)
def test_every_tuning_candidate_fits_a_plugin(compiling_tensorrt, op):
    """So that whichever wins can be taken."""
    unfit = []
    for name, value in ((name, value) for name, values in CANDIDATES[op].items() for value in values[1:]):
        for ptx in compiling_tensorrt.submit(eager_kernels.compiled, op, 90, {name: value}).result():
            if ptx.shared_bytes > MAX_SHARED_BYTES or spilled_bytes(ptx.text):
                unfit.append(
                    f"{ptx.entry}, {name} {value}: {ptx.shared_bytes} B shared, {spilled_bytes(ptx.text)} spilled"
                )
    assert not unfit, "\n".join(unfit)


@pytest.mark.parametrize("capability", [75, *(pytest.param(c, marks=pytest.mark.slow) for c in (80, 86, 89, 90))])
@pytest.mark.parametrize("op", ["candidates", "roi_align backward"])
def test_the_kernels_that_only_pytorch_launches_assemble(compiling_tensorrt, capability, op):
    for dtype in ("fp16", "bf16")[: 1 + (capability >= 80)]:
        *_, ptx = compiling_tensorrt.submit(eager_kernels.compiled, op, capability, {}, dtype).result()
        assert not spilled_bytes(ptx.text), dtype
