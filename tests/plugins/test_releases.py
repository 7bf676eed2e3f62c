"""The plugins under the real bindings of each TensorRT that we claim, which tests/plugins/environments.mk installs."""

from importlib.metadata import version
from pathlib import Path

import onnx
import pytest

from deploy_rcnn import workflows
from deploy_rcnn.detector import open_backend
from deploy_rcnn.engine.lowering import PLUGINS
from tests.support import real_tensorrt
from tests.support.pictures import assert_same_outputs, network_input
from tests.support.plugin_graph import PluginGraphBackend

pytestmark = pytest.mark.installs
pytest.importorskip("triton", reason="Triton is for Linux only")

INSTALLED = Path(__file__).parents[2] / ".frameworks" / "tensorrt"
NEWEST = "newest"  # this environment's own


def installed(package, release):
    stamps = sorted(INSTALLED.glob(f"{package}-{release}.*/installed"))
    if not stamps:
        pytest.skip(f"needs {package} {release}, which `make test-installs` installs where this Python has it")
    return stamps[-1].parent


@pytest.fixture(scope="module")
def job(trained, tmp_path_factory):
    """A file that this process lowered, an input, and what the checkpoint finds in it."""
    path = tmp_path_factory.mktemp("lowered") / "plugins.onnx"
    workflows.build(trained.onnx, path, lowering=PLUGINS, lower_only=True)
    inputs = network_input((128, 224), 1)
    return onnx.load(path), inputs, open_backend(trained.checkpoint, "cpu").infer(*inputs)


@pytest.mark.parametrize("numpy", ["1.26", NEWEST])
@pytest.mark.parametrize("tensorrt", ["10.9", "10.13", "10.16", "11.1", NEWEST])
def test_every_plugin_of_a_lowered_file_is_created_configured_and_right(job, tmp_path, tensorrt, numpy):
    packages = [] if numpy == NEWEST else [installed("numpy", numpy)]
    if tensorrt != NEWEST:
        packages.append(installed("tensorrt-cu12-bindings", tensorrt))
    if tensorrt.startswith("10."):
        packages.append(installed("tensorrt-lean-cu12-libs", "10"))
    model, inputs, expected = job
    with real_tensorrt.worker(tmp_path, packages) as worker:
        loaded = worker.submit(real_tensorrt.versions).result()
        assert loaded["tensorrt"].startswith(
            version("tensorrt-cu13-bindings") if tensorrt == NEWEST else f"{tensorrt}."
        )
        assert loaded["numpy"].startswith(version("numpy") if numpy == NEWEST else f"{numpy}.")
        backend = PluginGraphBackend(worker, model)
        assert_same_outputs(expected, backend.infer(*inputs))
        assert {name for name, _ in backend.graph.launches} == worker.submit(real_tensorrt.registered).result()
