import json
import os
import pickle
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock

from deploy_rcnn import cli, workflows
from deploy_rcnn.data.shapes import write_shapes
from deploy_rcnn.engine.toolchain import NoTensorRT, find_toolchain
from deploy_rcnn.files import sha256
from deploy_rcnn.runtime.cuda import find_gpu

if find_gpu() is None:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported, which PyTorch may do

pytest.register_assert_rewrite("tests.support")

from tests.support import op_backends  # noqa: E402

pytest_plugins = ["tests.support.op_fixtures", "tests.support.workers"]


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
def once(tmp_path_factory):
    """`once(name, make)` is `make(folder)`, worked out by the first test process that asks for it.

    DEPLOY_RCNN_TEST_CACHE names a folder that keeps these between runs. Empty it when what makes them changes.
    """
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    root = Path(os.environ.get("DEPLOY_RCNN_TEST_CACHE", shared / "once")).resolve()
    root.mkdir(parents=True, exist_ok=True)

    def get(name, make):
        folder, result = root / name, root / f"{name}.pickle"
        with FileLock(root / f"{name}.lock"):
            if not result.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                result.write_bytes(pickle.dumps(make(folder)))
        return pickle.loads(result.read_bytes())

    return get


@pytest.fixture(scope="session")
def demo(once):
    """The demo, run once. Its trained model is the one that most tests use."""
    return once("demo", workflows.demo)


@pytest.fixture(scope="session")
def trained(demo):
    data = demo.drawings.with_name("data")
    return SimpleNamespace(
        checkpoint=demo.run.checkpoint, onnx=demo.run.onnx, data=data, images=sorted(data.glob("test/*.jpg"))
    )


@pytest.fixture(scope="session")
def plenty(trained, once):
    """Enough drawings for a fifth of a point of AP to be more than noise, with the FP32 model's AP on them."""

    def make(data):
        write_shapes(data, {"train": 32, "val": 150, "test": 400}, (128, 171), seed=1)
        return SimpleNamespace(data=data, ap=workflows.evaluate(trained.onnx, data, device="cpu").metrics.ap)

    return once("plenty", make)


@pytest.fixture(scope="session")
def reduced(trained, plenty, once):
    """The demo's ONNX file in each precision."""

    def make(folder):
        export = partial(workflows.export, trained.onnx, data=plenty.data)
        return {name: export(folder / f"{name}.onnx", precision=name) for name in ("fp16", "int8")}

    return {"fp32": trained.onnx} | once("reduced", make)


@pytest.fixture
def shared_exports(once, monkeypatch):
    """Tracing takes seconds, so a model with the weights and settings of one exported before gets that graph."""
    from deploy_rcnn.export import to_onnx

    def remembered(model):
        weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
        return once(f"export-{sha256(model.description.to_json().encode() + weights)}", lambda _: to_onnx(model))

    for module in ("deploy_rcnn.search.structure", "deploy_rcnn.export"):
        monkeypatch.setattr(f"{module}.to_onnx", remembered)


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
