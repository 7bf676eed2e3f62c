import numpy as np
import onnx
import onnxruntime
import pytest

from deploy_rcnn import contract, workflows
from deploy_rcnn.detector import open_backend
from deploy_rcnn.engine.lowering import PLUGIN_FREE, PLUGINS, lower
from deploy_rcnn.engine.op_models import one_node_model
from deploy_rcnn.engine.plan import compile_graph
from tests.support.op_backends import random_boxes
from tests.support.pictures import assert_same_outputs, network_input
from tests.support.plugin_graph import PluginGraph

DATA_DEPENDENT = {"If", "NonZero", "NonMaxSuppression", "RoiAlign"}


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


@pytest.mark.parametrize(("batch", "size"), [(1, (128, 224)), (3, (224, 128))])
def test_all_four_forms_of_a_trained_model_agree(trained, compiling_tensorrt, tmp_path, batch, size):
    inputs = network_input(size, batch)
    feeds = dict(zip(contract.INPUTS, inputs, strict=True))
    paths = {
        lowering: workflows.build(
            trained.onnx, tmp_path / f"{lowering}.onnx", batch=batch, lowering=lowering, lower_only=True
        ).path
        for lowering in (PLUGIN_FREE, PLUGINS)
    }
    plugin_free = onnxruntime.InferenceSession(paths[PLUGIN_FREE], providers=["CPUExecutionProvider"])
    expected = open_backend(trained.checkpoint, "cpu").infer(*inputs)
    for actual in (
        open_backend(trained.onnx, "cpu").infer(*inputs),
        dict(zip(contract.OUTPUTS, plugin_free.run(None, feeds), strict=True)),
        PluginGraph(compiling_tensorrt, onnx.load(paths[PLUGINS])).run(feeds),
    ):
        assert_same_outputs(expected, actual)


@pytest.mark.parametrize(("lowering", "also_absent"), [(PLUGIN_FREE, set()), (PLUGINS, {"Loop", "TopK"})])
def test_tensorrt_is_given_no_shape_that_depends_on_the_data(trained, lowering, also_absent):
    model = lower(onnx.load(trained.onnx), lowering)
    op_types = {node.op_type for node in all_nodes(model.graph)}
    assert "Conv" in op_types
    assert not op_types & (DATA_DEPENDENT | also_absent)
    assert not model.functions


def hard_nodes():
    anchors, starts = random_boxes(np.random.default_rng(0), (17100,)), np.array([0, 17100], "i4")
    dense = [np.zeros((1, 17100), "f4"), np.zeros((1, 17100, 4), "f4"), anchors, starts, np.zeros((1, 2), "i4")]
    pooling = {"strides": [16], "min_areas": [0.0], "crop_size": 14, "sampling_ratio": 0, "aligned": 1}
    nms = {"iou_threshold": 0.7, "score_threshold": 0.0, "max_output": 1000}
    return {
        "top 6000": (contract.SELECT_PROPOSALS, dense, {"top_k": 6000, "min_size": 0.0}),
        "NMS of 6000": (contract.BATCHED_NMS, [np.zeros((2, 1, 6000, 4), "f4"), np.zeros((2, 1, 6000), "f4")], nms),
        "RoIPool": (
            contract.ROI_POOL,
            [np.zeros((2, 64, 38, 50), "f4"), np.zeros((2, 300, 4), "f4")],
            {"strides": [16], "min_areas": [0.0], "crop_size": 7},
        ),
        "adaptive FP16": (contract.ROI_ALIGN, [np.zeros((2, 64, 38, 50), "f2"), np.zeros((2, 300, 4), "f4")], pooling),
    }


@pytest.mark.parametrize("name", hard_nodes())
def test_tensorrt_builds_what_its_own_layers_refuse(toolchain, name):
    assert len(compile_graph(one_node_model(*hard_nodes()[name])[0], PLUGIN_FREE, toolchain)) > 1000
