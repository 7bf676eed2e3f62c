import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

from deploy_rcnn import Detector, UserError, workflows
from deploy_rcnn.runtime.cuda import Gpu, find_gpu
from tests.support.pictures import assert_same, picture


@pytest.fixture
def engine(trained, stand_in, tmp_path):
    path = workflows.build(trained.onnx, tmp_path / "m.engine", batch=2).path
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
        6 + 2 * 2,
        2 * 6,
    )  # 2 lanes
    assert calls["cuGraphLaunch"] == (3 if capturable else 0)
    assert calls["cuCtxPushCurrent"] == calls["cuCtxPopCurrent"]
    assert not stand_in.memory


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
    context = {
        "set_optimization_profile_async",
        "set_input_shape",
        "get_tensor_shape",
        "set_tensor_address",
        "execute_async_v3",
    }
    assert context <= set(dir(trt.IExecutionContext))
    assert {"num_io_tensors", "get_tensor_name", "get_tensor_dtype", "create_execution_context"} <= set(
        dir(trt.ICudaEngine)
    )


@pytest.mark.tensorrt
def test_a_plugin_engine_replays_as_a_cuda_graph(trained, tmp_path):
    built = workflows.build(trained.onnx, tmp_path / "m.engine", lowering="plugins", data=trained.data)
    assert built.check.verdict == "pass"
    detector = Detector(built.path)
    assert_same(Detector(trained.checkpoint, "cpu")(picture()), detector(picture()))
    (program,) = detector._backend._feeder.programs.values()
    assert program.is_graph
