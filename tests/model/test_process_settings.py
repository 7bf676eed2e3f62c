"""What belongs to the program around us stays as it set it, on every thread."""

import gc
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from deploy_rcnn import Detector
from deploy_rcnn.data.shapes import write_shapes
from deploy_rcnn.description import Description
from deploy_rcnn.export.to_onnx import _quiet
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.model.fp32 import FullPrecision
from deploy_rcnn.model.fusion import fused
from deploy_rcnn.model.seeding import OwnGenerator
from deploy_rcnn.presets import PRESETS
from deploy_rcnn.process import without_garbage_collection
from deploy_rcnn.runtime.onnx_runtime import _DivertedStdout
from deploy_rcnn.train import allocator
from deploy_rcnn.train.loop import _deferred_interrupts
from deploy_rcnn.workflows.training import learn_only


def on_another_thread(work, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work, *arguments).result()


class Convolutions(TorchDispatchMode):
    """Whether each may use TF32, as cuDNN would be told."""

    def __init__(self):
        super().__init__()
        self.allowed = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket is torch.ops.aten._convolution:
            self.allowed.append(args[-1])
        elif operator.overloadpacket is torch.ops.aten.convolution:
            self.allowed.append(torch.backends.cudnn.allow_tf32)
        return operator(*args, **kwargs or {})


def test_two_checkpoints_on_two_threads_keep_fp32_and_leave_the_flag_alone(trained, monkeypatch):
    image = trained.images[0]
    first, second = (Detector(trained.checkpoint, "cpu") for _ in range(2))
    expected = first(image)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    second_began, first_ended = threading.Event(), threading.Event()
    flags = []

    def run_second():
        with Convolutions() as convolutions:
            return second(image), convolutions.allowed

    def wait_for_first(*_):
        flags.append(torch.backends.cudnn.allow_tf32)
        second_began.set()
        first_ended.wait(60)

    with ThreadPoolExecutor(1) as pool:
        started = []

        def start_second(*_):
            started.append(pool.submit(run_second))
            second_began.wait(60)

        first._backend.model.register_forward_pre_hook(start_second)
        second._backend.model.register_forward_pre_hook(wait_for_first)
        first(image)
        first_ended.set()
        found, allowed = started[0].result()
    assert set(allowed) == {False}
    assert [*flags, torch.backends.cudnn.allow_tf32] == [True, True]
    assert len(found) and np.array_equal(found.boxes, expected.boxes)


@pytest.fixture
def rounded_products():
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_layers_keep_their_bits_in_a_program_that_allows_rounding(device, rounded_products):
    torch.manual_seed(0)
    maps = torch.randn(4, 64, 32, 64, device=device)
    layers = nn.Conv2d(64, 64, 3, (1, 2), 1), nn.Conv2d(64, 64, 3, padding="same"), nn.Linear(64, 256)
    layers += (nn.ConvTranspose2d(64, 64, 2, 2),)
    for layer in (*(layer.to(device) for layer in layers), lambda x: x @ x.mT):
        with FullPrecision():
            result = layer(maps)
        exact = (layer.double() if layer in layers else layer)(maps.double())
        assert result.dtype == torch.float32
        assert (result - exact).abs().max() < 1e-5 * exact.abs().max()  # TF32 misses by 3e-4


def test_a_detector_is_fp32_under_the_programs_autocast_and_matmul_precision(trained, request):
    detector = Detector(trained.checkpoint, "cpu")
    expected = detector(trained.images[0])
    request.getfixturevalue("rounded_products")
    with torch.autocast("cpu"):
        found = detector(trained.images[0])
    assert len(found) and np.allclose(found.boxes, expected.boxes, rtol=0, atol=1e-3)
    assert torch.get_float32_matmul_precision() == "medium"


def test_another_threads_module_runs_while_a_model_is_being_opened():
    other, pixels, results = nn.Conv2d(3, 4, 1), torch.ones(1, 3, 2, 2), []

    class Traced(nn.Module):
        def forward(self, maps):
            results.append(on_another_thread(other, pixels))
            return maps + 1

    assert isinstance(fused(Traced()), torch.fx.GraphModule)
    assert torch.equal(results[0], other(pixels))


def test_a_model_of_our_own_seed_is_the_one_that_the_global_seed_gives():
    description = Description.numbered(PRESETS["tiny"].config, 2)
    torch.manual_seed(5)
    expected = FasterRCNN(description).state_dict()
    before = torch.get_rng_state()
    with OwnGenerator(5):
        made = FasterRCNN(description).state_dict()
    assert torch.equal(torch.get_rng_state(), before)
    assert all(torch.equal(made[name], expected[name]) for name in expected)


def test_training_and_opening_a_checkpoint_leave_the_programs_random_numbers_alone(tmp_path):
    write_shapes(tmp_path / "data", {"train": 4, "val": 2})
    torch.manual_seed(123)
    before = torch.get_rng_state()
    learn_only(tmp_path / "data", tmp_path / "run", model="tiny", epochs=1, device="cpu")
    Detector(tmp_path / "run" / "best.safetensors", "cpu")
    assert torch.equal(torch.get_rng_state(), before)


def test_the_collector_comes_back_when_the_last_of_two_pauses_ends():
    reading, capture = without_garbage_collection(), without_garbage_collection()
    reading.__enter__()
    capture.__enter__()
    reading.__exit__(None, None, None)
    during_the_capture = gc.isenabled()
    capture.__exit__(None, None, None)
    assert (during_the_capture, gc.isenabled()) == (False, True)


def test_a_collector_that_the_program_turned_off_stays_off():
    gc.disable()
    try:
        with without_garbage_collection():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_the_allocator_is_not_tuned_under_other_threads(monkeypatch):
    monkeypatch.setattr(allocator.ctypes, "CDLL", lambda _: pytest.fail("it was tuned"))

    def train():
        with allocator.keeping_freed_memory():
            return "trained"

    assert on_another_thread(train) == "trained"


def test_the_programs_own_signal_handler_is_called_once_the_step_is_saved():
    calls = []
    before = signal.signal(signal.SIGTERM, lambda number, _: calls.append(number))
    try:
        with _deferred_interrupts() as received:
            signal.raise_signal(signal.SIGTERM)
            assert (received, calls) == ([signal.SIGTERM], [])
        assert calls == [signal.SIGTERM]
    finally:
        signal.signal(signal.SIGTERM, before)


def test_other_threads_print_while_onnx_runtime_is_silenced(capsys):
    with redirect_stdout(_DivertedStdout()):
        sys.stdout.write("ours")
        on_another_thread(sys.stdout.write, "theirs")
    assert capsys.readouterr().out == "theirs"


def test_an_export_silences_only_its_own_thread_and_keeps_the_filters_that_others_add():
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        before = list(warnings.filters)
        with _quiet():
            warnings.warn("the exporter's", FutureWarning, stacklevel=1)
            on_another_thread(warnings.warn, "the program's", FutureWarning)
            on_another_thread(warnings.simplefilter, "error", BytesWarning)
        assert warnings.filters == [("error", None, BytesWarning, None, 0), *before]
    assert [str(warning.message) for warning in shown] == ["the program's"]
