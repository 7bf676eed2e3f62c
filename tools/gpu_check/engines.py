"""Real engines: both lowerings of the whole model, and our plugins beside TensorRT's own layers."""

import statistics
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import torch

from deploy_rcnn import contract, workflows
from deploy_rcnn.engine.lowering import PLUGIN_FREE, PLUGINS
from deploy_rcnn.engine.toolchain import NoTensorRT, find_toolchain
from deploy_rcnn.graph.builder import Builder, Value
from deploy_rcnn.model.checkpoint import save_checkpoint
from deploy_rcnn.runtime.backend import Arrays
from tools.gpu_check.ops import NMS_PASSES, op_calls
from tools.gpu_check.setting import CannotRun, Row, Setting
from tools.op_graphs import engine_of, model_of, one_node_model

Graph = tuple[onnx.ModelProto, Arrays]


def engines(setting: Setting) -> Iterator[Row]:
    try:
        toolchain = find_toolchain()
    except NoTensorRT as cause:
        raise CannotRun(cause) from cause
    if not toolchain.gpu:
        raise CannotRun("Running an engine needs a GPU.")
    model = setting.models()[1]
    if not toolchain.why_no_plugins:
        yield from layers(setting, op_calls(setting, model))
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


def layers(setting: Setting, calls: dict[str, Any]) -> Iterator[Row]:
    levels, boxes = calls["roi_align"].args
    settings = calls["roi_align"].keywords
    cases: dict[str, tuple] = {"RoiAlign": (contract.ROI_ALIGN, [*levels, boxes], settings, own_roi_align)}
    cases |= {name: (contract.BATCHED_NMS, calls[name].args, calls[name].keywords, own_nms) for name in NMS_PASSES}
    for name, (op_type, tensors, settings, own_layer) in cases.items():
        inputs = [torch.nan_to_num(x).cpu().contiguous().numpy() for x in tensors]
        ours = _milliseconds(one_node_model(op_type, inputs, settings))
        yield setting.against(f"plugins; TensorRT's {name}", ours, _milliseconds(own_layer(*inputs, **settings)))


def _milliseconds(graph: Graph) -> float:
    with closing(engine_of(*graph, PLUGINS)) as engine:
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
