"""A stand-in for the GPU under the TensorRT backend and the CUDA graph backend.

Host memory plays the device, ONNX Runtime the engine, and a second call a graph's replay. This tries our
own code round them: buffers, waits, profiles, batching, the check before an engine is named. It
shows nothing about TensorRT or CUDA; tests marked `gpu` do that.
"""

import ctypes
import inspect
import pickle
import sys
import threading
import weakref
from collections import Counter, defaultdict, deque
from functools import cache, partial
from itertools import count
from types import ModuleType, SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from cuda.bindings import driver

from deploy_rcnn.engine import candidate, checked_build, op_models, plan, self_test, twin
from deploy_rcnn.engine.child_process import run_in_child
from deploy_rcnn.engine.toolchain import Toolchain
from deploy_rcnn.errors import UserError
from deploy_rcnn.model import cuda_graphs
from deploy_rcnn.runtime import cuda, feeder, onnx_runtime, tensorrt
from deploy_rcnn.runtime.cuda import Gpu, host_view
from deploy_rcnn.runtime.onnx_file import description_of
from deploy_rcnn.workflows import building, checking_gpu


class _Object(SimpleNamespace):
    """One of TensorRT's. Unlike a plain namespace, it can be watched for its destruction."""


def _in_new_process(spoil, work, progress):
    StandIn(pytest.MonkeyPatch()).spoil = spoil
    return work(progress)


class StandIn:
    def __init__(self, monkeypatch):
        self.calls, self.memory, self.recording = Counter(), {}, None
        self.queues, self.events, self.handles, self.lock = defaultdict(deque), {}, count(1), threading.Lock()
        self.capturable = self.loadable = True
        self.spoil = lambda model, lowering: None
        self.milliseconds, self.last_run = {}, None  # by lowering and precision; the rest take 1
        self.real_children = False  # they need a `spoil` that can be pickled
        self.destroyed, self.scratch, self.configs = [], [], []
        self.gpu = Gpu("Stand-in", 89)
        self._monkeypatch = monkeypatch
        self.play("tensorrt")
        monkeypatch.setattr(cuda_graphs, "Recorder", self._recorder)
        monkeypatch.setattr(cuda, "call", self._call)
        monkeypatch.setattr(feeder, "finalize", self._finalize)
        monkeypatch.setattr(onnx_runtime, "find_gpu", lambda: None)
        monkeypatch.setattr(tensorrt, "find_gpu", lambda: self.gpu)
        for module in (building, checking_gpu, op_models, twin):
            monkeypatch.setattr(module, "find_toolchain", self.toolchain)
        for module in (checked_build, self_test):
            monkeypatch.setattr(module, "run_in_child", self._run_in_child)
        monkeypatch.setattr(plan, "compile_graph", self._compile)
        monkeypatch.setattr(candidate, "TIMING_SECONDS", 1e-3)

    def play(self, name):
        self.library = library = ModuleType(name)
        library.__version__, library.nptype = "11.4.0", lambda dtype: dtype
        library.ILogger = type("ILogger", (), {})
        library.Runtime = lambda logger: self._object("runtime", deserialize_cuda_engine=self._load)
        library.ExecutionContextAllocationStrategy = SimpleNamespace(USER_MANAGED="user managed")
        library.DynamicShapesKernelSpecializationStrategy = SimpleNamespace(EAGER="eager")
        self._monkeypatch.setitem(sys.modules, name, library)

    def toolchain(self):
        return Toolchain(self.library.__name__, "11.4.0", self.gpu)

    def _object(self, kind, **attributes):
        made = _Object(**attributes)
        weakref.finalize(made, self.destroyed.append, kind)
        return made

    def _finalize(self, owner, release, *arguments):
        """A feeder that outlives its test must not free its memory through another's driver."""
        return weakref.finalize(owner, lambda: cuda.call == self._call and release(*arguments))

    def _run_in_child(self, work, progress):
        if self.real_children:
            return run_in_child(partial(_in_new_process, self.spoil, work), progress)
        return pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(work))(progress)))

    def _compile(self, model, lowering, toolchain, profiles=(), progress=None):
        model = onnx.ModelProto.FromString(model.SerializeToString())
        self.spoil(model, lowering)
        self.profiles = profiles
        model.doc_string = f"{lowering} {description_of(model).precision}" if model.metadata_props else lowering
        return model.SerializeToString()

    def _enqueue(self, stream, work):
        """Work is done only when someone waits for it, so a missing wait gives stale bytes."""
        (self.recording[1] if self.recording and self.recording[0] == stream else self.queues[stream]).append(work)

    def _drain(self, stream):
        with self.lock:
            while self.queues[stream]:
                self.queues[stream].popleft()()

    def _recorder(self, device):
        stream = next(self.handles)

        def record(work):
            result = work()

            def refill():
                for name, tensor in work()[0].items():
                    result[0][name].copy_(tensor)

            if not self.capturable:
                raise cuda_graphs.NotRecordable("a layer waits for the host")
            return result, partial(self._enqueue, stream, refill)

        return SimpleNamespace(device_index=0, handle=stream, record=record)

    def _call(self, function, *arguments):
        inspect.signature(getattr(driver, function)).bind(*arguments)  # the real driver has such a function
        self.calls[function] += 1
        if function.startswith("cuMemAlloc"):
            block = np.full(arguments[0], 0x55, np.uint8)
            self.memory[block.ctypes.data] = block
            return block.ctypes.data
        if function.startswith("cuMemFree"):
            del self.memory[arguments[0]]
        if function.startswith("cuMemcpy"):
            self._enqueue(arguments[-1], partial(ctypes.memmove, *arguments[:3]))
        if function == "cuMemsetD8Async":
            self._enqueue(arguments[-1], partial(ctypes.memset, *arguments[:3]))
        if function == "cuEventRecord":
            self.events[arguments[0]] = arguments[1]
        if function.endswith("Synchronize"):
            self._drain(self.events.get(arguments[0], arguments[0]))
        if function.endswith("Create"):
            return next(self.handles)
        if function == "cuStreamBeginCapture":
            self.recording = arguments[0], []
        if function == "cuStreamEndCapture":
            (_, graph), self.recording = self.recording, None
            if not self.capturable:
                raise UserError("CUDA_ERROR_STREAM_CAPTURE_INVALIDATED")
            return graph
        if function == "cuEventElapsedTime":
            return self.milliseconds.get(self.last_run, 1)
        if function in ("cuStreamDestroy", "cuDevicePrimaryCtxRelease"):
            self.destroyed.append(function)
        if function == "cuDeviceGetName":
            return self.gpu.name.encode()
        if function == "cuGraphLaunch":
            self.queues[arguments[1]] += arguments[0]
        return arguments[0] if function == "cuGraphInstantiate" else 1

    def _load(self, content):
        if not self.loadable:
            return None
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        outputs = [x.name for x in session.get_outputs()]
        dtypes = {"tensor(uint8)": "u1", "tensor(int32)": "i4", "tensor(float)": "f4", "tensor(float16)": "f2"}
        types = {x.name: np.dtype(dtypes[x.type]) for x in (*session.get_inputs(), *session.get_outputs())}

        @cache
        def output_shapes(shapes):
            results = session.run(outputs, {name: np.zeros(shape, types[name]) for name, shape in shapes})
            return {name: x.shape for name, x in zip(outputs, results, strict=True)}

        def new_config():
            kernels = SimpleNamespace(read=None, serialize=lambda: b"kernels")
            kernels.deserialize = partial(setattr, kernels, "read")
            config = SimpleNamespace(create_runtime_cache=lambda: kernels)
            config.set_runtime_cache = partial(setattr, config, "cache")
            config.set_execution_context_allocation_strategy = partial(setattr, config, "allocation")
            self.configs.append(config)
            return config

        def new_context(allocation):
            assert getattr(allocation, "allocation", allocation) == "user managed"
            shapes, addresses = {}, {}

            def shape_of(name):
                return shapes[name] if name in shapes else output_shapes(tuple(shapes.items()))[name]

            def execute(shapes):
                self.last_run = session.get_modelmeta().description
                feeds = {name: host_view(addresses[name], shape, types[name]) for name, shape in shapes.items()}
                for name, result in zip(outputs, session.run(outputs, feeds), strict=True):
                    host_view(addresses[name], result.shape, types[name])[:] = result

            return self._object(
                "context",
                engine=engine(),
                set_device_memory=lambda address, size: self.scratch.append((address, size)),
                is_stream_capturable=lambda stream: self.capturable,
                set_optimization_profile_async=lambda index, stream: True,
                set_input_shape=lambda name, shape: not shapes.update({name: shape}),
                get_tensor_shape=shape_of,
                set_tensor_address=lambda name, address: not addresses.update({name: address}),
                execute_async_v3=lambda stream: not self._enqueue(stream, partial(execute, dict(shapes))),
            )

        made = self._object(
            "engine",
            device_memory_size_v2=4096,
            create_runtime_config=new_config,
            num_io_tensors=len(types),
            get_tensor_name=list(types).__getitem__,
            get_tensor_dtype=types.get,
            create_execution_context=new_context,
        )
        engine = weakref.ref(made)
        return made
