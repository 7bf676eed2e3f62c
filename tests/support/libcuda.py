"""The real cuda-bindings on a stand-in driver, libcuda.c. This shows which functions they find, and nothing of a GPU.

A process loads one driver, so each use is a new process. Run as a script, this makes every CUDA call of the runtime.
"""

import ctypes
import json
import os
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import numpy as np

from deploy_rcnn.runtime import cuda
from deploy_rcnn.runtime.feeder import DeviceArray, Feeder, Program

SCRIPT = Path(__file__)


def compile_driver(folder, driver_cuda):
    """The environment variables under which a process finds a driver for `driver_cuda`, such as '12.6'."""
    major, minor = map(int, driver_cuda.split("."))
    version = 1000 * major + 10 * minor
    headers = distribution("triton").locate_file("triton/backends/nvidia/include")
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{headers}", f"-DDRIVER={version}"]
    (folder := folder / "driver").mkdir()  # an empty entry in LD_LIBRARY_PATH would find it in a working directory
    subprocess.run(["cc", *options, SCRIPT.with_suffix(".c"), "-o", folder / "libcuda.so.1"], check=True)
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))}


def feed_a_graph():
    """Its network copies two rows of three bytes, and leaves the third row zero."""
    called, call = set(), cuda.call
    cuda.call = lambda function, *arguments: called.add(function) or call(function, *arguments)

    def load(_key):
        stream = feeder.stream
        source, target = (DeviceArray(stream.allocate(9), (3, 3), np.dtype("u1")) for _ in range(2))
        stream.zero(target.address, target.nbytes)
        replay = stream.capture(lambda: stream.copy(target.address, source.address, 6))
        return Program({"x": source}, {"y": target}, replay, None)

    gpu, feeder = cuda.find_gpu(), Feeder(load)
    outputs, seconds = feeder.run("any", {"x": np.arange(1, 10, dtype="u1").reshape(3, 3)})
    feeder.close()
    return {
        "gpu": str(gpu),
        "cuda": cuda.driver_cuda(),
        "output": outputs["y"].tolist(),
        "seconds": seconds,
        "outstanding": ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "outstanding").value,
        "called": sorted(called),
    }


def assert_fed(printed, driver_cuda):
    found = json.loads(printed)
    assert (found["gpu"], found["cuda"]) == ("Stand-in (compute capability 8.6)", driver_cuda)
    assert found["output"] == [[1, 2, 3], [4, 5, 6], [0, 0, 0]]
    assert (found["seconds"], found["outstanding"]) == (0.006, 0)
    return set(found["called"])


if __name__ == "__main__":
    json.dump(feed_a_graph(), sys.stdout)
