import shutil

import numpy as np
import onnxruntime
import psutil
import pytest
from PIL import Image

from deploy_rcnn import Detector, UserError, workflows
from deploy_rcnn.data.shapes import SHAPES, draw_shapes
from deploy_rcnn.runtime import onnx_runtime
from deploy_rcnn.runtime.cuda import find_gpu
from tests.support.pictures import assert_same, picture


@pytest.fixture(
    scope="module",
    params=[
        "checkpoint cpu",
        "onnx cpu",
        *(pytest.param(f"{kind} cuda", marks=pytest.mark.gpu) for kind in ("checkpoint", "onnx", "engine")),
    ],
)
def detector(request, trained, tmp_path_factory):
    kind, device = request.param.split()
    if request.param == "onnx cuda" and "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    if kind == "engine":
        request.getfixturevalue("toolchain")
        path = workflows.build(trained.onnx, tmp_path_factory.mktemp("engine") / "m.engine", batch=2).path
    else:
        path = getattr(trained, kind)
    with Detector(path, device) as opened:
        opened._backend.batch_size = 2 if kind == "engine" else 5  # on a CPU it would be 1
        yield opened


@pytest.mark.parametrize("size", [(600, 800), (400, 300)])
def test_finds_drawn_shapes_in_the_pictures_own_pixels(detector, size):
    image, drawn = draw_shapes(np.random.default_rng(5), size)
    found = detector(image)[: len(drawn)]  # whether it also finds what is not there is for AP to say
    assert (found.scores > 0.8).sum() == len(drawn) > 1
    for label, box in drawn:
        errors = np.abs(found.boxes - box).max(1)
        assert errors.min() < 0.15 * (box[2] - box[0])
        assert found.names[errors.argmin()] == SHAPES[label]


def test_a_path_an_image_and_an_array_give_the_same(detector, tmp_path):
    picture().save(tmp_path / "é 1.png")
    for source in (tmp_path / "é 1.png", str(tmp_path / "é 1.png"), np.asarray(picture())):
        assert_same(detector(picture()), detector(source))


@pytest.mark.parametrize(
    "sizes", [[(240, 320)] * 2, [(240, 320)] * 5, [(240, 320), (240, 330), (320, 240), (100, 180), (240, 320)]]
)
def test_each_image_of_a_list_is_as_it_is_alone(detector, sizes):
    images = [picture(size, seed) for seed, size in enumerate(sizes)]
    for image, found in zip(images, detector(images), strict=True):
        assert_same(detector(image), found)


def test_a_blank_image_between_busy_ones_has_no_detection(detector):
    first, blank, last = detector([picture(seed=1), Image.new("RGB", (320, 240), (50, 50, 50)), picture(seed=2)])
    assert (len(blank), blank.boxes.shape, list(blank.names)) == (0, (0, 4), [])
    assert_same(detector(picture(seed=1)), first)
    assert_same(detector(picture(seed=2)), last)


def test_a_threshold_cuts_the_results(trained):
    everything = Detector(trained.onnx)(picture())
    assert len(everything) > 1
    assert_same(everything[:1], Detector(trained.onnx, threshold=float(everything.scores[0]))(picture()))


@pytest.mark.skipif(find_gpu() is not None, reason="needs a machine with no GPU")
@pytest.mark.parametrize("kind", ["checkpoint", "onnx"])
def test_cuda_with_no_gpu_is_an_error(trained, kind):
    with pytest.raises(UserError, match="--device cpu"):
        Detector(getattr(trained, kind), "cuda")


@pytest.mark.slow
def test_memory_levels_off_over_2000_images_of_mixed_sizes(trained):
    whole, rng = np.asarray(picture((400, 400))), np.random.default_rng(0)
    images = (whole[:height, :width].copy() for height, width in rng.integers(40, 400, (2000, 2)))
    used = [psutil.Process().memory_info().rss for _ in Detector(trained.onnx).stream(images)]
    assert len(used) == 2000
    assert used[-1] - used[500] < 30e6  # the pixels alone are 200 MB


def test_a_small_model_runs_an_image_on_each_core_with_the_same_results(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_runtime, "CORES", 2)
    monkeypatch.setattr(onnx_runtime, "CPU_LANES", 2)
    detector = Detector(shutil.copy(trained.onnx, tmp_path), "cpu")
    (tmp_path / trained.onnx.name).unlink()
    alone = [detector(path) for path in trained.images]
    assert detector._backend._sessions._narrow is None
    for expected, found in zip(alone * 3, detector(trained.images * 3), strict=True):
        assert_same(expected, found)
    assert detector._backend._sessions._narrow.get_session_options().intra_op_num_threads == 1
