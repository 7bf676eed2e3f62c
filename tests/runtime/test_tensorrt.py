import gc
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

from deploy_rcnn import Detector, UserError, workflows
from deploy_rcnn.runtime.cuda import Gpu, Stream, find_gpu
from tests.support.pictures import assert_same, picture


@pytest.fixture
def engine(trained, stand_in, tmp_path):
    path = workflows.build(trained.onnx, tmp_path / "m.engine", batch=2, lowering="plugins").path
    stand_in.calls.clear()
    return path


@pytest.mark.parametrize("capturable", [True, False])
def test_buffers_are_made_once_replayed_and_freed(trained, stand_in, engine, capturable):
    stand_in.capturable = capturable
    images = [picture(seed=seed) for seed in range(5)]
    with Detector(engine) as detector:
        for expected, found in zip(Detector(trained.onnx, "cpu")(images), detector(images), strict=True):
            assert_same(expected, found)
    calls = stand_in.calls
    assert (calls["cuStreamCreate"], calls["cuMemAlloc"], calls["cuMemAllocHost"]) == (
        1 + 2,
        1 + 6 + 2 * 2,
        2 * 6,
    )  # 2 lanes
    assert calls["cuGraphLaunch"] == (3 if capturable else 0)
    assert calls["cuCtxPushCurrent"] == calls["cuCtxPopCurrent"]
    assert not stand_in.memory


@pytest.mark.parametrize("closed", [True, False])
def test_profiles_share_their_scratch_and_tensorrts_objects_go_before_the_stream(stand_in, engine, closed):
    detector = Detector(engine)
    del stand_in.destroyed[:], stand_in.scratch[:]
    detector([picture((240, 320)), picture((420, 240))])
    assert (len(stand_in.scratch), len(set(stand_in.scratch)), stand_in.scratch[0][1]) == (2, 1, 4096)
    if closed:
        detector.close()
    else:
        del detector
    streams = ["cuStreamDestroy", "cuDevicePrimaryCtxRelease"] * 3
    assert (stand_in.destroyed, stand_in.memory) == (["context", "context", "engine", "runtime", *streams], {})


def test_the_garbage_collector_is_off_during_a_capture(stand_in, engine, monkeypatch):
    collecting, capture = [], Stream.capture
    monkeypatch.setattr(Stream, "capture", lambda *given: collecting.append(gc.isenabled()) or capture(*given))
    Detector(engine)(picture())
    assert (collecting, gc.isenabled()) == ([False], True)


def test_tensorrt_rtx_compiles_eagerly_keeps_its_kernels_and_is_asked_before_a_capture(
    trained, stand_in, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    stand_in.play("tensorrt_rtx")
    stand_in.capturable = False
    Detector(workflows.build(trained.onnx, tmp_path / "m.engine", size=(128, 192)).path)(picture())
    first, *_, last = stand_in.configs
    assert (first.cache.read, last.cache.read) == (None, b"kernels")
    assert (last.dynamic_shapes_kernel_specialization_strategy, stand_in.calls["cuStreamBeginCapture"]) == ("eager", 0)


def test_threads_do_not_mix_their_images(engine):
    detector, images = Detector(engine), [picture(seed=seed) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        for expected, found in zip(detector(images), pool.map(detector, images), strict=True):
            assert_same(expected, found)


def test_an_upright_picture_is_resized_as_the_checkpoint_resizes_it(trained, engine):
    image = picture((420, 240))
    assert_same(Detector(trained.checkpoint, "cpu")(image), Detector(engine)(image))


def test_an_engine_from_elsewhere_names_both_sides_and_the_rebuild(stand_in, engine, command):
    stand_in.loadable, stand_in.library.__version__, stand_in.gpu = False, "10.3.0", Gpu("Orin", 87)
    with pytest.raises(UserError, match=r"11\.4\.0 for Stand-in .*8\.9.* 10\.3\.0 and Orin .*8\.7") as error:
        Detector(engine)
    assert stand_in.calls["cuStreamDestroy"] == stand_in.calls["cuStreamCreate"] > 0
    stand_in.loadable = True
    words = shlex.split(str(error.value).partition("Rebuild it here: deploy-rcnn ")[2])
    assert "batch 2" in command(*words).out


@pytest.mark.skipif(find_gpu() is not None, reason="needs a machine with no GPU")
def test_with_no_gpu_the_message_points_to_the_onnx_file(demo, toolchain):
    with pytest.raises(UserError, match=r"needs an NVIDIA GPU.*model\.onnx runs on a CPU"):
        Detector(demo.run.engine.path)


def test_the_real_bindings_have_what_the_backend_calls(toolchain):
    trt = pytest.importorskip(toolchain.library)
    rtx = toolchain.library == "tensorrt_rtx"
    called = {
        "IExecutionContext": "engine set_optimization_profile_async set_device_memory set_input_shape get_tensor_shape "
        f"set_tensor_address execute_async_v3 {'is_stream_capturable' * rtx}",
        "ICudaEngine": "num_io_tensors get_tensor_name get_tensor_dtype create_execution_context device_memory_size_v2 "
        f"{'create_runtime_config' * rtx}",
        "ExecutionContextAllocationStrategy": "USER_MANAGED",
    }
    if rtx:
        called |= {
            "IRuntimeConfig": "set_execution_context_allocation_strategy create_runtime_cache set_runtime_cache "
            "dynamic_shapes_kernel_specialization_strategy",
            "IRuntimeCache": "serialize deserialize",
            "DynamicShapesKernelSpecializationStrategy": "EAGER",
        }
    for kind, names in called.items():
        assert set(names.split()) <= set(dir(getattr(trt, kind)))


@pytest.mark.tensorrt
def test_a_plugin_engine_replays_as_a_cuda_graph(trained, tmp_path):
    built = workflows.build(trained.onnx, tmp_path / "m.engine", lowering="plugins", data=trained.data)
    assert built.check.verdict == "pass"
    detector = Detector(built.path)
    assert_same(Detector(trained.checkpoint, "cpu")(picture()), detector(picture()))
    (program,) = detector._backend._feeder.programs.values()
    assert program.is_graph
