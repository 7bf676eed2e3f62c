"""The ONNX Runtime backend."""

import logging
import math
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from copy import deepcopy
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np
import onnx
import onnx.parser
import onnxruntime

from deploy_rcnn import contract
from deploy_rcnn.errors import UserError
from deploy_rcnn.process import ForkSafeLock, after_fork, never_free
from deploy_rcnn.runtime.backend import Arrays, Backend
from deploy_rcnn.runtime.cuda import find_gpu
from deploy_rcnn.runtime.installation import find_installation
from deploy_rcnn.runtime.onnx_file import description_of, read_onnx
from deploy_rcnn.runtime.onnx_graph import compute_in_fp32, expose, open_for_probing
from deploy_rcnn.threads import CORES, limit_threads, thread_limit

log = logging.getLogger(__name__)

CUDA = "CUDAExecutionProvider"
CPU = "CPUExecutionProvider"
_PRINTING = ForkSafeLock()  # two threads that redirect stdout at once could leave it redirected

# A model within both gives the cores too little to share in one call. It is also cheap to open twice.
SMALL_BYTES = 20 * 10**6
SMALL_PIXELS = 2**19
CPU_LANES = min(CORES, 8)
OVERLAPS_TO_WAIT = 8  # for fewer calls, opening it again takes longer than it saves
SPIN_MICROSECONDS = 200  # spans the gap between two layers, and then leaves the core to other jobs

# A session's destructor joins its threads, which a forked child does not have.
_open_sessions: WeakSet[onnxruntime.InferenceSession] = WeakSet()
after_fork(lambda: never_free(list(_open_sessions)))


class _Sessions:
    """One session that spreads a call over all the cores; and for a small model, one that gives each call a core."""

    def __init__(self, model: onnx.ModelProto, on_gpu: bool) -> None:
        pixels = math.prod(min(description_of(model).config.resize.covering_sizes))
        small = not on_gpu and pixels <= SMALL_PIXELS and model.ByteSize() <= SMALL_BYTES  # which serialises it all
        self.small_model = deepcopy(model) if small else None
        cores = thread_limit() or CORES
        self.lanes = min(cores, CPU_LANES)
        self._narrow_threads = 1 + cores - self.lanes
        self.process = os.getpid()
        self.wide = open_session(model, on_gpu)
        self._narrow: onnxruntime.InferenceSession | None = None
        self._lock = threading.Lock()
        self._under_way = self._overlaps = 0

    @contextmanager
    def for_a_call(self) -> Iterator[onnxruntime.InferenceSession]:
        with self._lock:
            overlapping = self._under_way > 0
            self._overlaps += overlapping
            if self.small_model and not self._narrow and self._overlaps > OVERLAPS_TO_WAIT:
                self._narrow = open_session(self.small_model, threads=self._narrow_threads)
            self._under_way += 1
        try:
            yield self._narrow if overlapping and self._narrow else self.wide
        finally:
            with self._lock:
                self._under_way -= 1


class OnnxBackend(Backend):
    def __init__(self, source: Path | onnx.ModelProto, device: str | None = None, stages: bool = False) -> None:
        """With no `device`, it takes CUDA where that works."""
        self._stamp = _stamp_of(source)
        model = _copy_of(source)
        self._source = source.absolute() if isinstance(source, Path) else source
        self._stages = stages
        self._reopening = ForkSafeLock()
        description = description_of(model)
        path = self._name = source if isinstance(source, Path) else "the model"
        if stages:
            expose(model, contract.stage_names(description.levels))
        # ONNX Runtime has integer operators only for CPUs.
        gpu = find_gpu() if device == "cuda" or (device is None and description.precision != "int8") else None
        on_gpu = gpu is not None and CUDA in onnxruntime.get_available_providers()
        try:
            sessions = _Sessions(model, on_gpu)
        except Exception as error:  # ONNX Runtime's errors have no base class of their own
            raise UserError(f"ONNX Runtime cannot load {path}: {error}") from error
        # Asked for CUDA when it cannot have it, ONNX Runtime only logs, and takes the CPU.
        working = CUDA in sessions.wide.get_providers()
        if device == "cuda" and not gpu:
            raise UserError("ONNX Runtime cannot use a GPU here. Use --device cpu, or run `deploy-rcnn doctor`.")
        if gpu and not working:
            why = find_installation().why_onnx_runtime_has_no_gpu()
            if device == "cuda":
                raise UserError(f"ONNX Runtime cannot use a GPU here, so use --device cpu, or mend this: {why}")
            log.warning("%s runs on the CPU, since %s", path, why)
        super().__init__(description, stages, batch_size=4 if working else 1)
        self.gpu = gpu.name if gpu and working else None
        self._sessions: _Sessions | None = sessions

    @property
    def lanes(self) -> int:
        return self._sessions.lanes if self._sessions and self._sessions.small_model else super().lanes

    def _own_sessions(self) -> _Sessions:
        """A forked child opens the model again, to have threads of its own."""
        with self._reopening:
            if (sessions := self._sessions) is None:
                raise UserError("This model is closed.")
            if sessions.process != os.getpid():
                if (model := sessions.small_model) is None:
                    if _stamp_of(self._source) != self._stamp:
                        raise UserError(
                            f"This process was forked after {self._name} was opened, and the file has changed since. "
                            "Open a new Detector here."
                        )
                    model = _copy_of(self._source)
                    if self._stages:
                        expose(model, contract.stage_names(self.description.levels))
                with limit_threads(self.threads):
                    sessions = self._sessions = _Sessions(model, on_gpu=False)
            return sessions

    def infer(self, images: np.ndarray, image_sizes: np.ndarray) -> Arrays:
        with self._own_sessions().for_a_call() as session:
            try:
                outputs = session.run(self.output_names, {contract.IMAGES: images, contract.IMAGE_SIZES: image_sizes})
            except Exception as error:
                raise UserError(f"ONNX Runtime cannot run {self._name}: {error}") from error
        return dict(zip(self.output_names, outputs, strict=True))

    def probe(self, inputs: Arrays) -> Arrays:
        model = _copy_of(self._source)
        tensors = open_for_probing(model, self.description.levels)
        session = open_session(model, self.gpu is not None)
        return dict(zip(tensors, session.run(list(tensors.values()), inputs), strict=True))

    def close(self) -> None:
        self._sessions = None


def _copy_of(source: Path | onnx.ModelProto) -> onnx.ModelProto:
    return read_onnx(source)[0] if isinstance(source, Path) else deepcopy(source)


def _stamp_of(source: Path | onnx.ModelProto) -> tuple[int, ...] | None:
    """What changes when a file is replaced."""
    if not isinstance(source, Path) or not source.is_file():
        return None
    status = source.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _default_threads() -> int:
    """0 leaves it to ONNX Runtime, which counts the machine's physical cores and knows nothing of a quota."""
    asked = os.environ.get("ORT_INTRA_OP_NUM_THREADS", "")
    return thread_limit() or (int(asked) if asked.isdecimal() else 0) or (0 if os.cpu_count() == CORES else CORES)


def open_session(model: onnx.ModelProto, on_gpu: bool = False, threads: int = 0) -> onnxruntime.InferenceSession:
    """On a CPU, FP16 layers are changed in place to ones that really round. With 0 `threads`, it takes all it may."""
    if not on_gpu and any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in model.graph.initializer):
        compute_in_fp32(model, rounding=True)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # what fails is raised
    options.intra_op_num_threads = threads or _default_threads()
    options.enable_mem_pattern = False  # it keeps a plan for every input shape that it has seen
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, the cores decode images
    options.add_session_config_entry("session.intra_op.spin_duration_us", str(SPIN_MICROSECONDS))
    if on_gpu:
        return _cuda_session(model, options) or open_session(model)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, [CPU], enable_fallback=0)
    _open_sessions.add(session)
    return session


class _DivertedStdout:
    """What the thread that made it prints goes to the log. Other threads print as they did."""

    def __init__(self) -> None:
        self._stdout = sys.stdout
        self._thread = threading.get_ident()

    def write(self, text: str) -> int:
        if threading.get_ident() != self._thread:
            return self._stdout.write(text)
        log.debug("%s", text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stdout, name)


def _cuda_session(model: onnx.ModelProto, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession | None:
    providers = [(CUDA, {"use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}), CPU]
    with _PRINTING, redirect_stdout(_DivertedStdout()):  # it prints its failures, where --json's output goes
        onnxruntime.preload_dlls()  # finds the CUDA libraries that pip installed
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers, enable_fallback=1)
    _open_sessions.add(session)
    session.disable_fallback()  # or an error on the GPU would move the model to the CPU
    return session if CUDA in session.get_providers() else None


def starts_on_gpu() -> bool:
    """Whether the CUDA provider loads its libraries and opens a model here."""
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 18]> g (float[1] x) => (float[1] y) {y = Relu(x)}'
    )
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return CUDA in onnxruntime.get_available_providers() and _cuda_session(model, options) is not None
