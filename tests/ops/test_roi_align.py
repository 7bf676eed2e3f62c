import math
import re

import numpy as np
import pytest
import torch
import torchvision

from deploy_rcnn.config import ModelConfig
from deploy_rcnn.contract import ROI_ALIGN, ROI_POOL
from deploy_rcnn.ops.roi_align import differentiable_roi_align
from tests.support.op_backends import BACKENDS, random_boxes

STANDARD = ModelConfig()


def bilinear(plane, y, x):
    _, height, width = plane.shape
    if not (-1 <= y <= height and -1 <= x <= width):
        return 0
    y, x = min(max(y, 0), height - 1), min(max(x, 0), width - 1)
    taps = [(row, column) for row in (int(y), int(y) + 1) for column in (int(x), int(x) + 1)]
    return sum((1 - abs(y - r)) * (1 - abs(x - c)) * plane[:, r, c] for r, c in taps if r < height and c < width)


def crop_by_loop(plane, box, stride, size, sampling_ratio, aligned):
    x1, y1, x2, y2 = (value / stride - 0.5 * aligned for value in box.tolist())
    height, width = (side / size if aligned else max(side, 1) / size for side in (y2 - y1, x2 - x1))
    rows, columns = sampling_ratio or math.ceil(height), sampling_ratio or math.ceil(width)
    crop = np.zeros((size, size, len(plane)))
    for i, j, row, column in np.ndindex(size, size, rows, columns):
        y, x = y1 + (i + (row + 0.5) / rows) * height, x1 + (j + (column + 0.5) / columns) * width
        crop[i, j] += bilinear(plane, y, x) / (rows * columns)
    return crop


def crop(run_op, features, boxes, strides, min_areas, size, sampling_ratio=2, aligned=True):
    settings = {"crop_size": size, "sampling_ratio": sampling_ratio, "aligned": aligned}
    return run_op(ROI_ALIGN, *features, np.array(boxes, "f4"), strides=list(strides), min_areas=min_areas, **settings)[
        0
    ]


@pytest.mark.parametrize(
    ("aligned", "sampling_ratio", "dtype"),
    [(True, 2, "f4"), (False, 2, "f4"), (True, 0, "f4"), (False, 0, "f4"), (True, 2, "f2"), (True, 0, "f2")],
)
def test_agrees_with_the_loop_and_with_torchvision(run_op, aligned, sampling_ratio, dtype):
    rng, strides = np.random.default_rng(0), (4, 8, 16)
    features = [rng.normal(size=(2, 24, 96 // s, 128 // s)).astype(dtype) for s in strides]
    boxes = random_boxes(rng, (2, 14), extent=100, largest=90) - 10  # some cross each border
    boxes[0, 0], boxes[1, 0] = 0, [20, 20, 20.5, 20.5]  # padding, and less than a cell
    crops = crop(run_op, features, boxes, strides, [0.0, 28.0**2, 56.0**2], 3, sampling_ratio, aligned)
    assert (crops.shape, crops.dtype) == ((2, 14, 3, 3, 24), dtype)
    levels = set()
    for image, row in np.ndindex(2, 14):
        box = boxes[image, row]
        level = int(np.clip(math.log2(math.sqrt(np.prod(box[2:] - box[:2])) / 14 + 1e-9), 0, 2))
        plane, settings = features[level][image].astype("f4"), (sampling_ratio, aligned)
        theirs = torchvision.ops.roi_align(
            torch.tensor(plane)[None], [torch.tensor(box)[None]], 3, 1 / strides[level], *settings
        )
        for expected in (crop_by_loop(plane, box, strides[level], 3, *settings), theirs[0].permute(1, 2, 0)):
            np.testing.assert_allclose(crops[image, row], expected, atol=1e-5, rtol=np.finfo(dtype).eps)
        levels.add(level)
    assert levels == {0, 1, 2}


@pytest.mark.parametrize(("aligned", "first"), [(True, 8.25), (False, 13.75)])
def test_half_pixel_convention(run_op, aligned, first):
    ramp = np.tile(10 * np.arange(5)[:, None] + np.arange(5), (1, 8, 1, 1)).astype("f4")
    assert crop(run_op, [ramp], [[[1, 1, 3, 3]]], [1], [0.0], 4, aligned=aligned)[0, 0, 0, 0, 0] == pytest.approx(first)


@pytest.mark.parametrize("image_size", [(480, 480), (800, 1344)])
def test_levels_change_at_112_224_and_448(run_op, image_size):
    features = [np.full((1, 8, image_size[0] // s, image_size[1] // s), math.log2(s), "f4") for s in STANDARD.strides]
    boxes = [[[0, 0, side, side] for side in (111, 112, 223, 224, 447, 448)]]
    crops = crop(run_op, features, boxes, STANDARD.strides, STANDARD.level_areas, 2)
    np.testing.assert_allclose(crops[0, :, 0, 0, 0], [2, 3, 3, 4, 4, 5], rtol=1e-6)


def pool_by_loop(plane, box, stride, size):
    x1, y1, x2, y2 = (int(math.copysign(math.floor(abs(value / stride) + 0.5), value)) for value in box.tolist())
    height, width = (np.float32(max(side + 1, 1)) / np.float32(size) for side in (y2 - y1, x2 - x1))
    crop = np.zeros((size, size, len(plane)))
    for i, j in np.ndindex(size, size):
        rows = slice(max(y1 + math.floor(i * height), 0), max(y1 + math.ceil((i + 1) * height), 0))
        columns = slice(max(x1 + math.floor(j * width), 0), max(x1 + math.ceil((j + 1) * width), 0))
        crop[i, j] = plane[:, rows, columns].max((1, 2)) if plane[:, rows, columns].size else 0
    return crop


@pytest.mark.parametrize(
    "run_op",
    [backend for backend in BACKENDS if not re.search("plugin graph|plugin PTX|kernels", repr(backend))],
    indirect=True,
)
def test_roi_pool_agrees_with_the_loop(run_op):
    rng, strides = np.random.default_rng(0), [4, 8]
    features = [rng.normal(size=(2, 8, 96 // s, 128 // s)).astype("f4") for s in strides]
    boxes = (random_boxes(rng, (2, 30), extent=130, largest=90) - 20).round()  # with exact halves, and empty bins
    (crops,) = run_op(ROI_POOL, *features, boxes, strides=strides, min_areas=[0.0, 1600.0], crop_size=3)
    for image, row in np.ndindex(2, 30):
        box = boxes[image, row]
        level = int(np.prod(box[2:] - box[:2]) >= 1600)
        np.testing.assert_array_equal(crops[image, row], pool_by_loop(features[level][image], box, strides[level], 3))
    assert 0 < (crops == 0).mean() < 0.5


@pytest.mark.parametrize(("levels", "sampling_ratio", "aligned"), [(2, 2, True), (1, 0, False), (4, 1, False)])
def test_the_gradient_is_torchvisions(op_device, levels, sampling_ratio, aligned):
    torch.manual_seed(0)
    rows = 16 if sampling_ratio else 2  # adaptive sampling takes the interpreter seconds a box
    strides, areas = [4, 8, 16, 32][:levels], [0.0, 30.0**2, 45.0**2, 60.0**2][:levels]
    features = [torch.randn(2, 8, 96 // s, 128 // s, requires_grad=True) for s in strides]
    boxes = torch.from_numpy(random_boxes(np.random.default_rng(0), (2, rows), extent=100, largest=90) - 10)
    gradient, total = torch.randn(2, rows, 3, 3, 8), 0
    for image, row in np.ndindex(2, rows):
        box = boxes[image, row]
        level = sum((box[2:] - box[:2]).prod() >= area for area in areas) - 1
        crop = torchvision.ops.roi_align(
            features[level][image, None], [box[None]], 3, 1 / strides[level], sampling_ratio, aligned
        )
        total += (crop[0].permute(1, 2, 0) * gradient[image, row]).sum()
    inputs = [level.to(op_device) for level in features], boxes.to(op_device)
    crops = differentiable_roi_align(*inputs, strides, areas, 3, sampling_ratio, aligned).cpu()
    torch.testing.assert_close(torch.autograd.grad(crops, features, gradient), torch.autograd.grad(total, features))


@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_it_is_linear_in_the_features(run_op, sampling_ratio):
    rng = np.random.default_rng(sampling_ratio)
    (first, second), boxes = rng.normal(size=(2, 1, 8, 12, 16)).astype("f4"), random_boxes(rng, (1, 6), extent=50) - 8
    a, b, mixed = (crop(run_op, [x], boxes, [4], [0.0], 2, sampling_ratio) for x in (first, second, 3 * first - second))
    assert np.abs(a).max() > 0.1
    np.testing.assert_allclose(mixed, 3 * a - b, atol=1e-5)


def test_padded_rows_anywhere_get_the_crop_of_their_own_image(run_op):
    features, boxes = np.arange(3, dtype="f4")[:, None, None, None] + np.ones((3, 8, 6, 6), "f4"), np.zeros((3, 5, 4))
    boxes[0], boxes[1, 1::2] = [1, 1, 9, 9], [2, 2, 8, 8]
    crops = crop(run_op, [features], boxes, [4], [0.0], 2)
    np.testing.assert_allclose(crops, np.broadcast_to(features[:, None, :2, :2, :1], crops.shape), rtol=1e-6)


@pytest.mark.parametrize("sampling_ratio", [0, 1, 2, 3])
def test_thin_and_huge_boxes_agree_with_the_loop(run_op, sampling_ratio):
    """Their samples skip cells, crowd into one, or lie on cell borders."""
    plane = np.random.default_rng(1).normal(size=(8, 30, 40)).astype("f4")
    boxes = [
        [2, 50, 158, 53],
        [70, -30, 72, 150],
        [-40, -40, 200, 160],
        [2, 2, 50, 26],
        [157, 0, 160, 9],
    ]
    crops = crop(run_op, [plane[None]], [boxes], [4], [0.0], 3, sampling_ratio)
    for box, found in zip(np.array(boxes, "f4"), crops[0], strict=True):
        np.testing.assert_allclose(found, crop_by_loop(plane, box, 4, 3, sampling_ratio, True), atol=1e-5)


@pytest.mark.parametrize("op_device", [pytest.param("kernels", marks=pytest.mark.kernels)], indirect=True)
def test_a_map_of_over_2_to_the_31_values_is_read_at_its_far_end(op_device):
    if op_device == "cuda" and torch.cuda.mem_get_info()[0] < 6e9:
        pytest.skip("needs 6 GB on the GPU")
    features = torch.empty(1, 2048, 2048, 520, dtype=torch.float16, device=op_device)  # a CPU maps only what is touched
    features[0, -8:, -8:] = 3
    boxes = torch.tensor([[[8170.0, 8170, 8186, 8180], [8170, 8170, 8180, 8186]]], device=op_device)
    assert (differentiable_roi_align([features.permute(0, 3, 1, 2)], boxes, [4], [0.0], 2, 2, True) == 3).all()
