"""The fixtures that run an op in each of its forms."""

from functools import partial
from importlib.util import find_spec

import pytest

from tests.support import op_backends, real_tensorrt


@pytest.fixture(scope="session")
def compiling_tensorrt(tmp_path_factory):
    if not find_spec("tensorrt_bindings") or not find_spec("tensorrt_lean_libs"):
        pytest.skip("needs TensorRT's bindings and lean runtime, from the dev group")
    with real_tensorrt.worker(tmp_path_factory.mktemp("tensorrt")) as worker:
        yield worker


@pytest.fixture(params=op_backends.BACKENDS)
def run_op(request):
    return partial(op_backends.run_op, request)
