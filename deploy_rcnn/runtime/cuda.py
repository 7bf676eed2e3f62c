"""The little of the CUDA driver that feeding a GPU needs."""

import ctypes
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from deploy_rcnn.errors import UserError, require

JETSONS = (87, 110)  # the compute capabilities of Orin and Thor


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # compute capability times ten

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.capability / 10})"


def _driver() -> Any:
    return require("cuda.bindings.driver", "Using a GPU", "pip install cuda-bindings")


def call(function: str, *arguments: Any) -> Any:
    """The driver's functions return a status, and then their result if they have one."""
    bound = _event_elapsed_time() if function == "cuEventElapsedTime" else getattr(_driver(), function)
    try:
        status, *results = bound(*arguments)
    except RuntimeError as error:  # there is no driver, or it has no such function
        raise UserError(f"The NVIDIA driver cannot run {function}: {error}") from error
    if int(status):
        raise UserError(f"CUDA failed in {function}: {status.name}.")
    return results[0] if results else None


@cache
def _event_elapsed_time() -> Callable[[Any, Any], tuple[Any, float]]:
    """Its first version, which every driver has. cuda-bindings 13 binds only that of CUDA 12.8: JetPack 6 has 12.6."""
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_float), ctypes.c_void_p, ctypes.c_void_p)
    first_version = signature(int(call("cuGetProcAddress", b"cuEventElapsedTime", 2000, 0)))

    def elapsed_time(start: Any, end: Any) -> tuple[Any, float]:
        milliseconds = ctypes.c_float()
        status = first_version(ctypes.byref(milliseconds), int(start), int(end))
        return _driver().CUresult(status), milliseconds.value

    return elapsed_time


def driver_cuda() -> str | None:
    """The newest CUDA that the driver supports, such as '12.6'. None if there is no driver."""
    try:
        major, rest = divmod(call("cuDriverGetVersion"), 1000)
    except UserError:
        return None
    return f"{major}.{rest // 10}" if major else None


def find_gpu() -> Gpu | None:
    """The first visible GPU. CUDA_VISIBLE_DEVICES chooses another."""
    try:
        call("cuInit", 0)
        device = call("cuDeviceGet", 0)
        attribute = _driver().CUdevice_attribute
    except UserError:
        return None
    major = call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    return Gpu(call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode(), 10 * major + minor)


def host_view(address: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    memory = (ctypes.c_byte * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.ctypeslib.as_array(memory).view(dtype).reshape(shape)


class Stream:
    """A CUDA stream that owns its memory, events and graphs. Use it inside `current()`."""

    def __init__(self, device: int = 0, borrowed: int | None = None) -> None:
        """`borrowed` is the handle of another library's stream, to work on in place of a new one."""
        call("cuInit", 0)
        self._device = call("cuDeviceGet", device)
        self._context = call("cuDevicePrimaryCtxRetain", self._device)  # the one that TensorRT and PyTorch use
        self._owned: list[tuple[str, Any]] = []
        with self.current():
            flags = _driver().CUstream_flags.CU_STREAM_NON_BLOCKING.value
            self.handle = borrowed or int(self._own("cuStreamDestroy", call("cuStreamCreate", flags)))

    def _own(self, destructor: str, handle: Any) -> Any:
        self._owned.append((destructor, handle))
        return handle

    @contextmanager
    def current(self) -> Iterator[None]:
        """A context belongs to a thread, and any thread may call."""
        call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent")

    def allocate(self, size: int) -> int:
        return int(self._own("cuMemFree", call("cuMemAlloc", size)))

    def allocate_pinned(self, size: int) -> int:
        return int(self._own("cuMemFreeHost", call("cuMemAllocHost", size)))

    def new_event(self) -> Any:
        return self._own("cuEventDestroy", call("cuEventCreate", 0))

    def copy(self, target: int, source: int, size: int) -> None:
        """Either address may be on the device, or pinned."""
        call("cuMemcpyAsync", target, source, size, self.handle)

    def zero(self, target: int, size: int) -> None:
        call("cuMemsetD8Async", target, 0, size, self.handle)

    def record(self, event: Any) -> None:
        call("cuEventRecord", event, self.handle)

    def wait(self) -> None:
        call("cuStreamSynchronize", self.handle)

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None] | None:
        """A function that replays `enqueue` as one CUDA graph; or None if its work cannot be recorded."""
        call("cuStreamBeginCapture", self.handle, _driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            try:
                enqueue()
            finally:
                graph = self._own("cuGraphDestroy", call("cuStreamEndCapture", self.handle))
            executable = self._own("cuGraphExecDestroy", call("cuGraphInstantiate", graph, 0))
        except UserError:
            return None
        return lambda: call("cuGraphLaunch", executable, self.handle)

    def wait_for(self, event: Any) -> None:
        call("cuEventSynchronize", event)

    def seconds_between(self, start: Any, end: Any) -> float:
        return call("cuEventElapsedTime", start, end) / 1000

    def close(self) -> None:
        with self.current():
            for function, handle in reversed(self._owned):
                call(function, handle)
        call("cuDevicePrimaryCtxRelease", self._device)
