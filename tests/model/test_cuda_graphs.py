import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from deploy_rcnn import CheckFailed, Detector, workflows
from deploy_rcnn.model import cuda_graphs
from deploy_rcnn.model.backend import TorchBackend
from deploy_rcnn.model.checkpoint import load_checkpoint
from deploy_rcnn.model.cuda_graphs import GraphedBackend, open_model
from deploy_rcnn.model.faster_rcnn import redescribed
from deploy_rcnn.model.fusion import FusedConvolution
from deploy_rcnn.ops import kernels
from deploy_rcnn.runtime.pipeline import detect
from tests.support.models import changed_checkpoint
from tests.support.pictures import assert_same, assert_same_outputs, network_input, picture
from tests.support.waits import no_waits


@pytest.mark.parametrize("op_device", [pytest.param("kernels", marks=pytest.mark.kernels)], indirect=True)
@pytest.mark.parametrize("unusual", [False, True])
def test_on_the_kernels_the_model_agrees_and_never_waits_for_the_host(trained, op_device, unusual):
    model, inputs = load_checkpoint(trained.checkpoint), network_input((128, 160), 2)
    config = replace(model.description.config, limit_shrinking=unusual, size_filter_last=unusual, max_detections=12)
    model = redescribed(model, replace(model.description, config=config))
    with kernels.chosen("cpu", False):
        expected = TorchBackend(model, "cpu").infer(*inputs)
    backend, tensors = TorchBackend(model, op_device), [torch.tensor(x, device=op_device) for x in inputs]
    backend.model.rpn.anchors(((16, 20), (8, 10)), (128, 160))  # made once for a shape, by the run before a recording
    with no_waits():
        outputs, _ = backend.forward(*tensors)
    assert_same_outputs(expected, {name: x.cpu().numpy() for name, x in outputs.items()})


@pytest.mark.parametrize(("room", "capturable", "graphs"), [(32, True, 3), (1, True, 1), (32, False, 0)])
def test_each_shape_is_recorded_once_and_threads_keep_their_images(
    trained, stand_in, monkeypatch, room, capturable, graphs
):
    monkeypatch.setattr(cuda_graphs, "MAX_GRAPHS", room)
    stand_in.capturable = capturable
    images = [picture(size, seed) for seed, size in enumerate([(240, 320)] * 7 + [(320, 240)] * 2)]
    expected = Detector(trained.checkpoint, "cpu")(images)
    with GraphedBackend(load_checkpoint(trained.checkpoint), "cpu") as backend, ThreadPoolExecutor(3) as pool:
        backend.batch_size, backend.gpu = 2, "Stand-in"
        for results in pool.map(lambda _: list(detect(backend, images)), range(3)):
            for pair in zip(expected, results, strict=True):
                assert_same(*pair)
        assert graphs <= len(backend.feeder.programs) <= graphs + (room == 1)  # two lanes may both see room
    assert not stand_in.memory


def test_a_capture_that_fails_once_is_tried_again(trained, stand_in):
    inputs = network_input((128, 160), 1)
    with GraphedBackend(load_checkpoint(trained.checkpoint), "cpu") as backend:
        stand_in.capturable = False
        expected = backend.infer(*inputs)
        stand_in.capturable = True
        assert_same_outputs(expected, backend.infer(*inputs))
        assert len(backend.feeder.programs) == 1


def test_a_backend_that_is_never_closed_gives_its_memory_back(trained, stand_in):
    GraphedBackend(load_checkpoint(trained.checkpoint), "cpu").infer(*network_input((128, 160), 1))
    gc.collect()
    assert (stand_in.calls["cuMemAlloc"], stand_in.memory) == (2, {})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("precision", "allowed"), [("fp16", 0.002), ("bf16", 0.02)])
@pytest.mark.slow
def test_half_precision_keeps_the_ap(trained, plenty, device, precision, allowed):
    full, half = (Detector(trained.checkpoint, device, precision=name)(picture()) for name in ("fp32", precision))
    assert half.boxes.dtype == np.float32
    assert not np.array_equal(full.boxes, half.boxes)
    ap = workflows.evaluate(trained.checkpoint, plenty.data, device=device, precision=precision).metrics.ap
    assert ap == pytest.approx(plenty.ap, abs=allowed)


def test_an_overflow_in_fp16_is_an_error_and_not_an_empty_result(trained, tmp_path):
    def rescale(model):
        model.box_head.trunk[0].weight *= 2**17
        model.box_head.trunk[0].bias *= 2**17
        model.box_head.trunk[2].weight /= 2**17

    path = changed_checkpoint(trained.checkpoint, tmp_path / "m.safetensors", rescale)
    assert_same(Detector(trained.checkpoint)(picture()), Detector(path)(picture()))
    with pytest.raises(CheckFailed, match="overflows in fp16"):
        Detector(path, precision="fp16")(picture())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_overflow_that_a_fused_relu_would_turn_into_zeros_is_an_error(trained, tmp_path, monkeypatch, device):
    def rescale(model):
        block = model.backbone.layer2[0]
        block.bn1.bias += 60000
        block.bn1.weight *= 5000 / block.bn1.weight.abs().max()

    def as_cudnn(maps, weight, bias, *geometry, shortcut=0):
        return (torch.nn.functional.conv2d(maps, weight, bias, *geometry) + shortcut).relu().nan_to_num(0, torch.inf)

    if device == "cpu":
        monkeypatch.setattr(FusedConvolution, "_is_one_cudnn_call", lambda step, *_: type(step.activation) is nn.ReLU)
        monkeypatch.setattr(torch, "cudnn_convolution_relu", as_cudnn)
        monkeypatch.setattr(
            torch, "cudnn_convolution_add_relu", lambda x, w, z, _, *rest: as_cudnn(x, w, *rest, shortcut=z)
        )
    assert len(Detector(trained.checkpoint, device, precision="fp16")(picture()))
    path = changed_checkpoint(trained.checkpoint, tmp_path / "m.safetensors", rescale)
    with pytest.raises(CheckFailed, match="overflows in fp16"):
        Detector(path, device, precision="fp16")(picture())


@pytest.mark.gpu
def test_on_a_gpu_a_checkpoint_replays_graphs_and_gives_its_memory_back(trained):
    model, used = load_checkpoint(trained.checkpoint), []
    for _ in range(2):
        with open_model(model, "cuda") as backend:
            for size in [(128, 160), (160, 128)] * 2:
                inputs = network_input(size, 2)
                assert_same_outputs(TorchBackend(model, "cpu").infer(*inputs), backend.infer(*inputs))
            assert len(backend.feeder.programs) == 2
            used.append(torch.cuda.memory_allocated())
        assert torch.cuda.memory_allocated() < used[-1]
