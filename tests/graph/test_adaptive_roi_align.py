import numpy as np
import pytest
import torch
import torchvision

from deploy_rcnn.contract import ROI_ALIGN
from deploy_rcnn.engine.lowering import PLUGIN_FREE
from deploy_rcnn.engine.op_models import one_node_model
from deploy_rcnn.engine.plan import compile_graph
from tests.support.op_backends import random_boxes
from tools.graph_counts import run_counted


def trips_of_exact_crops(boxes, size=(60, 90), crop_size=7, aligned=True, dtype="f4"):
    """Holds the crops of one level of stride 1 to torchvision's, and gives the trips."""
    boxes = np.array(boxes, "f4")
    features = np.random.default_rng(0).normal(size=(len(boxes), 3, *size)).astype(dtype)
    settings = {"strides": [1], "min_areas": [0.0], "crop_size": crop_size, "sampling_ratio": 0, "aligned": aligned}
    counted = run_counted(ROI_ALIGN, [features, boxes], settings)
    expected = torchvision.ops.roi_align(
        torch.from_numpy(features).float(), list(torch.from_numpy(boxes)), crop_size, 1, 0, aligned
    )
    assert expected.abs().max() > 0.01
    (crops,) = counted.outputs
    assert crops.dtype == dtype
    expected = expected.permute(0, 2, 3, 1).reshape(crops.shape)
    np.testing.assert_allclose(crops, expected, atol=1e-5, rtol=np.finfo(dtype).eps)
    return counted.trips


@pytest.mark.parametrize(("smallest", "trips"), [(7, 0), (14, 1)])  # only the finest level has sides under 14 cells
def test_boxes_of_the_sizes_that_a_pyramid_gives_a_level_take_a_trip_at_most(smallest, trips):
    rng = np.random.default_rng(0)
    sides = smallest * (28 / smallest) ** rng.random((2, 200, 1)) * 2 ** (rng.uniform(-0.5, 0.5, (2, 200, 1)) * [1, -1])
    corners = rng.uniform(0, 40, (2, 200, 2))
    assert trips_of_exact_crops(np.concatenate([corners, corners + sides], 2)) <= trips


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_more_large_boxes_than_the_list_holds_take_more_trips(dtype):
    boxes = random_boxes(np.random.default_rng(0), (3, 21), extent=40, largest=12)
    boxes[1, :, 2:] += 25  # between two images that need no trip
    boxes[2, -1, 2:] += 50  # but for this box, which the spare places also go to
    assert trips_of_exact_crops(boxes, dtype=dtype) > 2


@pytest.mark.parametrize(("box", "aligned"), [([0, 3, 300, 4.5], False), ([-200, -20, 500, 30], True)])
def test_a_long_or_huge_box_takes_more_trips(box, aligned):
    assert trips_of_exact_crops([[[1, 1, 9, 9], box, [0, 0, 0, 0]]], (8, 300), 7, aligned) > 0


def test_trips_follow_the_cells_on_the_map_and_not_the_size_of_the_box():
    assert trips_of_exact_crops([[[-60, -60, 60, 60]]], (4, 4)) == 0


@pytest.mark.parametrize(("size", "aligned"), [((1, 1), True), ((2, 9), False), ((13, 11), True)])
def test_samples_on_cells_on_borders_and_past_them(size, aligned):
    corners = np.random.default_rng(0).integers(-12, 72, (1, 100, 2, 2)) / 4
    corners.sort(2)
    trips_of_exact_crops(corners.reshape(1, -1, 4), size, 4, aligned)


def test_a_box_that_is_inside_out_has_no_samples_and_so_a_crop_of_zeros():
    boxes = np.array([[[30, 2, 3, 30], [30, 30, 2, 2], [2, 2, 30, 30]]], "f4")
    settings = {"strides": [1], "min_areas": [0.0], "crop_size": 7, "sampling_ratio": 0, "aligned": True}
    (crops,) = run_counted(ROI_ALIGN, [np.ones((1, 1, 40, 40), "f4"), boxes], settings).outputs
    np.testing.assert_allclose(crops.reshape(3, -1), np.tile([[0], [0], [1]], 49), rtol=1e-6)


@pytest.mark.slow
def test_tensorrt_builds_it_for_a_range_of_batches_and_sizes(toolchain):
    inputs = [np.zeros((1, 8, 40, 60), "f2"), np.zeros((1, 8, 20, 30), "f2"), np.zeros((1, 50, 4), "f4")]
    settings = {"strides": [4, 8], "min_areas": [0.0, 900.0], "crop_size": 7, "sampling_ratio": 0, "aligned": True}
    model, _ = one_node_model(ROI_ALIGN, inputs, settings)
    profile = {}
    for tensor, x in zip(model.graph.input, inputs, strict=True):
        dynamic = [0, 2, 3] if x.ndim == 4 else [0]
        for axis in dynamic:
            tensor.type.tensor_type.shape.dim[axis].dim_param = f"{tensor.name}_{axis}" if axis else "batch"
        profile[tensor.name] = (
            x.shape,
            tuple(size * 2 if axis in dynamic else size for axis, size in enumerate(x.shape)),
        )
    assert len(compile_graph(model, PLUGIN_FREE, toolchain, [profile])) > 1000
