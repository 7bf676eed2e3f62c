"""Real engines: both lowerings of the whole model, and our plugins beside TensorRT's own layers."""

import statistics
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
import torch

from deploy_rcnn import contract, workflows
from deploy_rcnn.engine.lowering import PLUGIN_FREE, PLUGINS
from deploy_rcnn.engine.op_models import Node, engine_of, model_of, one_node_model
from deploy_rcnn.engine.toolchain import NoTensorRT, find_toolchain
from deploy_rcnn.graph import adaptive_roi_align, nms
from deploy_rcnn.graph.builder import Builder, Value
from deploy_rcnn.model.checkpoint import save_checkpoint
from deploy_rcnn.runtime.backend import Arrays
from tools.gpu_check.ops import NMS_PASSES, op_calls
from tools.gpu_check.setting import CannotRun, Row, Setting

Graph = tuple[onnx.ModelProto, Arrays]

# For an op of the plugin-free graph: a constant that changes no result, and the other values to time.
GRAPH_CANDIDATES = {
    NMS_PASSES[0]: (nms, "GROUP_ROUNDS", (16,)),
    NMS_PASSES[1]: (nms, "CHUNK_ROUNDS", (6,)),
    "adaptive roi_align": (adaptive_roi_align, "LIST_SHARE", (1.0,)),
}


def engines(setting: Setting) -> Iterator[Row]:
    try:
        toolchain = find_toolchain()
    except NoTensorRT as cause:
        raise CannotRun(cause) from cause
    if not toolchain.gpu:
        raise CannotRun("Running an engine needs a GPU.")
    model = setting.models()[1]
    size = model.description.config.resize.padded(setting.size)
    with TemporaryDirectory() as folder:
        save_checkpoint(model, checkpoint := Path(folder, "model.safetensors"))
        exported = workflows.export(checkpoint, Path(folder, "model.onnx"), size=size)
        lowerings = [PLUGIN_FREE] if toolchain.why_no_plugins else [PLUGINS, PLUGIN_FREE]
        for precision, lowering in product(("fp32", "fp16"), lowerings):
            built = workflows.build(exported, Path(folder, "model.engine"), precision=precision, lowering=lowering)
            assert built.check
            timing = asdict(workflows.bench(built.path, seconds=setting.seconds or 0.1)[0].timing)
            yield {
                "what": f"{toolchain}, {lowering}",
                "parity": built.check.verdict,
                "found": built.check.summary,
                **timing,
            }
    nodes = op_nodes(op_calls(setting, model))
    if not toolchain.why_no_plugins:
        yield from layers(setting, nodes)
    yield from plugin_free_candidates(nodes)


def op_nodes(calls: dict[str, Any]) -> dict[str, Node]:
    def node(op_type: str, tensors: Any, settings: dict[str, Any]) -> Node:
        return op_type, [torch.nan_to_num(x).cpu().contiguous().numpy() for x in tensors], settings

    (levels, boxes), settings = calls["roi_align"].args, calls["roi_align"].keywords
    return {
        "roi_align": node(contract.ROI_ALIGN, [*levels, boxes], settings),
        "adaptive roi_align": node(contract.ROI_ALIGN, [*levels, boxes], settings | {"sampling_ratio": 0}),
        **{name: node(contract.BATCHED_NMS, calls[name].args, calls[name].keywords) for name in NMS_PASSES},
    }


def layers(setting: Setting, nodes: dict[str, Node]) -> Iterator[Row]:
    for name, (op_type, inputs, settings) in nodes.items():
        own_layer: Any = own_roi_align if op_type == contract.ROI_ALIGN else own_nms
        ours = _milliseconds(one_node_model(op_type, inputs, settings))
        yield setting.against(f"{name}: plugins; TensorRT's layer", ours, _milliseconds(own_layer(*inputs, **settings)))


def plugin_free_candidates(nodes: dict[str, Node]) -> Iterator[Row]:
    for name, (module, constant, others) in GRAPH_CANDIDATES.items():
        times = {}
        for value in (getattr(module, constant), *others):
            with patch.object(module, constant, value):
                times[value] = _milliseconds(one_node_model(*nodes[name]), PLUGIN_FREE)
        yield {"what": f"{name}, plugin-free", "setting": constant, "ms": times}


def _milliseconds(graph: Graph, lowering: str = PLUGINS) -> float:
    with closing(engine_of(*graph, lowering)) as engine:
        return round(1000 * statistics.median(engine.run((), graph[1])[1] for _ in range(20)), 4)


def own_roi_align(
    *inputs: np.ndarray, strides: list[int], min_areas: list[float], crop_size: int, sampling_ratio: int, aligned: bool
) -> Graph:
    """One layer a level, at its best: the boxes come already sorted into their levels, and the crops stay so."""
    *levels, (boxes,) = inputs
    chosen = np.searchsorted(min_areas, (boxes[:, 2:] - boxes[:, :2]).prod(1), "right") - 1
    g, outputs = Builder("value"), {}
    feeds: Arrays = {}
    for level in np.unique(chosen):
        names = (f"features{level}", f"boxes{level}")
        own = boxes[chosen == level].astype(levels[0].dtype)
        feeds |= dict(zip(names, (levels[level], own), strict=True))
        crops = g.RoiAlign(
            *(Value(g, name) for name in names),
            np.zeros(len(own), np.int64),
            output_height=crop_size,
            output_width=crop_size,
            sampling_ratio=sampling_ratio,
            spatial_scale=1 / strides[level],
            coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        )
        outputs[crops.name] = own.dtype
    return model_of(g.nodes, feeds, outputs), feeds


def own_nms(
    boxes: np.ndarray, scores: np.ndarray, iou_threshold: float, score_threshold: float, max_output: int
) -> Graph:
    """Each group is an image to it. It only counts the survivors, where ours also picks and gathers the best."""
    g = Builder("value")
    feeds = {"boxes": boxes[0], "scores": scores[0, :, None]}
    kept = g.NonMaxSuppression(*(Value(g, name) for name in feeds), [max_output], [iou_threshold], [score_threshold])
    count = kept.size(0).int32()
    return model_of(g.nodes, feeds, {count.name: np.int32}), feeds
