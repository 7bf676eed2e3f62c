"""The plugins on the executor with no TensorRT, for counting. Use it in a process where Triton does not interpret."""

import numpy as np

from rcnn_plugins.plugin import Spec
from rcnn_plugins.ptx import compile_ptx
from tests.support.ptx import run_kernel

_DTYPES = {"fp32": np.dtype("f4"), "fp16": np.dtype("f2"), "i32": np.dtype("i4"), "i64": np.dtype("i8")}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class CountingRun:
    """A `Run` on NumPy arrays: `nms.batched_nms(run, boxes, scores, ...)`, and then `run.launches`."""

    def __init__(self, architecture):
        self.architecture = architecture
        self.launches = []  # each plugin's name and `Counts`

    def __call__(self, plugin, *inputs, **settings):
        specs = [Spec(x.shape, _NAMES[x.dtype]) for x in inputs]
        launch = plugin.plan(*specs, **settings)
        ptx = compile_ptx(plugin, specs, launch, self.architecture)
        packed = [x.transpose(0, 2, 3, 1) if i < plugin.channel_last else x for i, x in enumerate(inputs)]
        outputs = [np.ma.masked_all(spec.shape, _DTYPES[spec.dtype]) for spec in launch.outputs]
        self.launches.append((plugin.name, run_kernel(ptx, launch.grid, packed, launch.scalars, outputs)))
        return outputs
