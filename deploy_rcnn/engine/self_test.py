"""Proving an installation with no model and no data: each detection op in each lowering, against ONNX Runtime."""

import statistics
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnxruntime

from deploy_rcnn import contract
from deploy_rcnn.engine import plan
from deploy_rcnn.engine.child_process import run_in_child
from deploy_rcnn.engine.lowering import LOWERINGS, PLUGINS
from deploy_rcnn.engine.op_models import Node, one_node_model
from deploy_rcnn.engine.toolchain import NoTensorRT, Toolchain
from deploy_rcnn.errors import UserError
from deploy_rcnn.progress import Progress, tracked
from deploy_rcnn.runtime.onnx_runtime import CPU
from deploy_rcnn.runtime.tensorrt import static_engine

TOLERANCE = 1e-3  # in pixels or feature values; an FP16 result may also be one step of its type away
TIMED_RUNS = 20


@dataclass(frozen=True)
class OpCheck:
    op: str
    lowering: str
    verdict: str  # pass, fail, inconclusive (built, with no GPU to run it on) or skipped
    largest_error: float | None = None
    milliseconds: float | None = None
    note: str = ""


def _boxes(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """In whole pixels, so that areas are exact. Some cross the border of a 256x320 image."""
    corners = rng.integers(-10, 240, (*shape, 2))
    return np.concatenate([corners, corners + rng.integers(4, 150, (*shape, 2))], -1).astype("f4")


def _scores(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """No two are equal: TensorRT does not promise the order of ties in its TopK."""
    count = int(np.prod(shape))
    return (rng.permutation(count).reshape(shape) / count).astype("f4")


def _proposals(rng: np.random.Generator) -> Node:
    starts = np.cumsum([0, 15360, 3840, 240], dtype="i4")
    deltas = rng.normal(0, 0.3, (2, starts[-1], 4)).astype("f4")
    sizes = np.array([[256, 320], [200, 300]], "i4")
    inputs = [_scores(rng, 2, starts[-1]) - 0.9, deltas, _boxes(rng, starts[-1]), starts, sizes]
    return contract.SELECT_PROPOSALS, inputs, {"top_k": 500, "min_size": 0.0}


def _nms(rng: np.random.Generator) -> Node:
    limits = {"iou_threshold": 0.4321, "score_threshold": 0.05, "max_output": 300}
    return contract.BATCHED_NMS, [_boxes(rng, 2, 3, 500), _scores(rng, 2, 3, 500)], limits


def _crops(op_type: str, dtype: str, rng: np.random.Generator, **sampling: int) -> Node:
    strides = [4, 8, 16]
    features = [rng.normal(size=(2, 32, 256 // stride, 320 // stride)).astype(dtype) for stride in strides]
    layout = {"strides": strides, "min_areas": [0.0, 50.0**2, 100.0**2], "crop_size": 7}
    return op_type, [*features, _boxes(rng, 2, 100)], layout | sampling


CASES: dict[str, Callable[[np.random.Generator], Node]] = {
    "proposal selection": _proposals,
    "NMS": _nms,
    "ROIAlign, FP32": partial(_crops, contract.ROI_ALIGN, "f4", sampling_ratio=2, aligned=0),
    "adaptive ROIAlign, FP16": partial(_crops, contract.ROI_ALIGN, "f2", sampling_ratio=0, aligned=1),
    "RoIPool": partial(_crops, contract.ROI_POOL, "f4"),
}


def check_ops(toolchain: Toolchain, progress: Progress) -> list[OpCheck]:
    """Each check has a process of its own, so that a kernel fault fails that one alone."""
    pairs = [(op, lowering) for op in CASES for lowering in LOWERINGS if (op, lowering) != ("RoIPool", PLUGINS)]
    checks = []
    for op, lowering in tracked(pairs, len(pairs) + 1, "Checking the detection ops", progress):
        if lowering == PLUGINS and toolchain.why_no_plugins:
            checks.append(OpCheck(op, lowering, "skipped", note=toolchain.why_no_plugins))
            continue
        try:
            checks.append(run_in_child(partial(_check, op, lowering, toolchain), progress))
        except NoTensorRT:
            raise
        except UserError as error:
            checks.append(OpCheck(op, lowering, "fail", note=str(error)))
    progress("Checking the detection ops", 1)
    return checks


def _check(op: str, lowering: str, toolchain: Toolchain, progress: Progress) -> OpCheck:
    model, feeds = one_node_model(*CASES[op](np.random.default_rng(0)))
    built = plan.compile_graph(model, lowering, toolchain, progress=progress)
    if not toolchain.runs_here:
        return OpCheck(op, lowering, "inconclusive", note="built, but there is no GPU to run it on")
    with closing(static_engine(toolchain.library, built, feeds)) as engine:
        runs = [engine.run((), feeds) for _ in range(TIMED_RUNS)]
    names = [output.name for output in model.graph.output]
    expected = onnxruntime.InferenceSession(model.SerializeToString(), providers=[CPU]).run(names, feeds)
    # Every run is compared, since a race may spoil only some.
    pairs = [(outputs[name], wanted) for outputs, _ in runs for name, wanted in zip(names, expected, strict=True)]
    agrees = all(np.allclose(x, y, rtol=np.finfo("f2").eps * (y.dtype == "f2"), atol=TOLERANCE) for x, y in pairs)
    error = float(np.max([np.abs(x.astype("f8") - y).max() for x, y in pairs]))
    milliseconds = 1000 * statistics.median(seconds for _, seconds in runs)
    return OpCheck(op, lowering, "pass" if agrees else "fail", error, milliseconds)
