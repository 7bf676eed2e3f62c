"""The runtime's CUDA calls, through the real cuda-bindings, on a stand-in driver."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import deploy_rcnn
from tests.support.libcuda import SCRIPT, assert_fed, compile_driver

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in is a Linux library")


def python(folder, version, *words):
    variables = os.environ | compile_driver(folder, version)
    return subprocess.run([sys.executable, *words], env=variables, capture_output=True, text=True)


@pytest.mark.parametrize("version", ["12.6", "13.0"])
def test_every_cuda_call_of_the_runtime_works(version, tmp_path):
    result = python(tmp_path, version, SCRIPT)
    assert result.returncode == 0, result.stderr
    source = "".join(path.read_text() for path in Path(deploy_rcnn.__file__).parent.rglob("*.py"))
    assert set(re.findall(r'"(cu[A-Z]\w+)"', source)) == assert_fed(result.stdout, version)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("'cuDeviceGet', 1", "CUDA failed in cuDeviceGet: CUDA_ERROR_INVALID_DEVICE."),
        ("'cuEventElapsedTime', 0, 0", "CUDA failed in cuEventElapsedTime: CUDA_ERROR_INVALID_HANDLE."),
        ("'cuCtxSynchronize'", "The NVIDIA driver cannot run cuCtxSynchronize"),
    ],
)
def test_a_failure_or_a_missing_function_is_an_error_for_the_user(arguments, message, tmp_path):
    result = python(tmp_path, "12.6", "-c", f"from deploy_rcnn.runtime.cuda import call; call({arguments})")
    assert f"UserError: {message}" in result.stderr
