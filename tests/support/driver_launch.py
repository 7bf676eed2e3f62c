"""The PTX that TensorRT would be given, launched on a real GPU by the driver, with TensorRT's order of arguments."""

import ctypes
from functools import cache

import torch

from deploy_rcnn.runtime.cuda import call, find_gpu
from rcnn_plugins import eager
from rcnn_plugins.ptx import architecture_for, compile_ptx


@cache
def _function(text, entry):
    return call("cuModuleGetFunction", call("cuModuleLoadData", text.encode() + b"\0"), entry.encode())


def launch(plugin, plan, inputs, outputs):
    """In the place of `eager.launch`."""
    ptx = compile_ptx(plugin, eager.specs(inputs), plan, architecture_for(find_gpu().capability))
    packed = [(x.permute(0, 2, 3, 1) if i < plugin.channel_last else x).contiguous() for i, x in enumerate(inputs)]
    for output in outputs:
        output.fill_(12345)  # TensorRT clears nothing
    values = (*(x.data_ptr() for x in packed), *plan.scalars, *(x.data_ptr() for x in outputs))
    types = (ctypes.c_void_p,) * len(packed) + (ctypes.c_int,) * len(plan.scalars) + (ctypes.c_void_p,) * len(outputs)
    stream = torch.cuda.current_stream().cuda_stream
    function = _function(ptx.text, ptx.entry)
    call("cuLaunchKernel", function, *plan.grid, ptx.threads, 1, 1, ptx.shared_bytes, stream, (values, types), 0)
