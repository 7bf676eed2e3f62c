import json
import os
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from deploy_rcnn import cli, workflows
from deploy_rcnn.data.shapes import write_shapes
from deploy_rcnn.engine.toolchain import NoTensorRT, find_toolchain
from deploy_rcnn.runtime.cuda import find_gpu

if find_gpu() is None:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported, which PyTorch may do

pytest.register_assert_rewrite("tests.support")

from tests.support import op_backends, real_tensorrt  # noqa: E402


def pytest_runtest_setup(item):
    marks = {mark.name for mark in item.iter_markers()}
    if marks & {"gpu", "tensorrt"} and find_gpu() is None:
        pytest.skip("needs an NVIDIA GPU" + " and full TensorRT" * ("tensorrt" in marks))
    if "tensorrt" in marks and (cause := _toolchain().why_no_plugins):
        pytest.skip(f"needs full TensorRT: {cause}")


def _toolchain():
    try:
        return find_toolchain()
    except NoTensorRT as cause:
        pytest.skip(str(cause))


@pytest.fixture(scope="session")
def toolchain():
    return _toolchain()


@pytest.fixture(scope="session")
def real_data():
    if "DEPLOY_RCNN_TEST_DATA" not in os.environ:
        pytest.skip("DEPLOY_RCNN_TEST_DATA is not set")
    return Path(os.environ["DEPLOY_RCNN_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The demo, run once. Its trained model is the one that most tests use."""
    return workflows.demo(tmp_path_factory.mktemp("demo"))


@pytest.fixture(scope="session")
def trained(demo):
    data = demo.drawings.with_name("data")
    return SimpleNamespace(
        checkpoint=demo.run.checkpoint, onnx=demo.run.onnx, data=data, images=sorted(data.glob("test/*.jpg"))
    )


@pytest.fixture(scope="session")
def plenty(trained, tmp_path_factory):
    """Enough drawings for a fifth of a point of AP to be more than noise, with the FP32 model's AP on them."""
    write_shapes(data := tmp_path_factory.mktemp("plenty"), {"train": 32, "val": 150, "test": 400}, (128, 171), seed=1)
    return SimpleNamespace(data=data, ap=workflows.evaluate(trained.onnx, data, device="cpu").metrics.ap)


@pytest.fixture(scope="session")
def reduced(trained, plenty, tmp_path_factory):
    """The demo's ONNX file in each precision."""
    folder = tmp_path_factory.mktemp("reduced")
    export = partial(workflows.export, trained.onnx, data=plenty.data)
    return {"fp32": trained.onnx} | {name: export(folder / f"{name}.onnx", precision=name) for name in ("fp16", "int8")}


def _tensorrt_worker(tmp_path_factory, interpret):
    if not find_spec("tensorrt_bindings") or not find_spec("tensorrt_lean_libs"):
        pytest.skip("needs TensorRT's bindings and lean runtime, from the dev group")
    return real_tensorrt.worker(tmp_path_factory.mktemp("tensorrt"), interpret)


@pytest.fixture(scope="session")
def interpreting_tensorrt(tmp_path_factory):
    with _tensorrt_worker(tmp_path_factory, interpret=True) as worker:
        yield worker


@pytest.fixture(scope="session")
def compiling_tensorrt(tmp_path_factory):
    with _tensorrt_worker(tmp_path_factory, interpret=False) as worker:
        yield worker


@pytest.fixture(params=op_backends.BACKENDS)
def run_op(request):
    return partial(op_backends.run_op, request)


@pytest.fixture(params=["plain", pytest.param("kernels", marks=pytest.mark.kernels)])
def op_device(request):
    with op_backends.device_for(request.param == "kernels") as device:
        yield device


@pytest.fixture
def command(capsys):
    """Runs the command line in this process."""

    def run(*words):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            cli.main([str(word) for word in words])
        out, err = capsys.readouterr()
        document = json.loads(out) if "--json" in words and out else None
        return SimpleNamespace(status=stop.value.code, out=out, err=err, json=document)

    return run


@pytest.fixture
def stand_in(monkeypatch):
    pytest.importorskip("cuda.bindings", reason="there is no CUDA for this platform")
    from tests.support.engines import StandIn

    return StandIn(monkeypatch)
