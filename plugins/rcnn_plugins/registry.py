"""Importing this registers every plugin with TensorRT 10.9 or later, for building. Engines then load without it.

Each plugin has two attributes: `settings`, the keyword arguments of its plan as JSON, and `capability`, the GPU's
compute capability times ten. Both end up compiled into the kernel.
"""

import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any

import tensorrt as trt
import tensorrt.plugin as trtp

from rcnn_plugins import NAMESPACE, nms, proposals, roi_align
from rcnn_plugins.plugin import Launch, Plugin, Spec
from rcnn_plugins.ptx import architecture_for, compile_ptx

PLUGINS = {plugin.name: plugin for op in (proposals, nms, roi_align) for plugin in op.PLUGINS}

_DTYPES = {"fp32": trt.float32, "fp16": trt.float16, "i32": trt.int32}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_CHANNEL_LAST = {trt.float32: "HWC", trt.float16: "HWC8"}  # FP16 convolutions already write HWC8


def _plan(plugin: Plugin, tensors: Sequence[Any], settings: str) -> tuple[list[Spec], Launch]:
    inputs = [Spec(tuple(tensor.shape_expr), _NAMES[tensor.dtype]) for tensor in tensors]
    return inputs, plugin.plan(*inputs, **json.loads(settings.rstrip("\0")))


def _with_signature(function: Callable, parameters: dict[str, Any], returns: Any) -> Callable:
    """TensorRT learns a plugin's inputs, attributes and outputs from its functions' signatures."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    listed = [inspect.Parameter(name, kind, annotation=annotation) for name, annotation in parameters.items()]
    function.__signature__ = inspect.Signature(listed, return_annotation=returns)  # type: ignore[attr-defined]
    return function


def _register(plugin: Plugin) -> None:
    def shapes(*tensors: Any, settings: str, capability: int) -> tuple[Any, ...]:
        _, launch = _plan(plugin, tensors, settings)
        return tuple(trtp.from_shape_expr(tuple(spec.shape), _DTYPES[spec.dtype]) for spec in launch.outputs)

    def formats(*arguments: Any) -> list[Any]:
        *inputs, outputs = arguments
        types = [tensor.dtype for tensor in (*inputs, *outputs)]
        layouts = [_CHANNEL_LAST[dtype] if i < plugin.channel_last else "LINEAR" for i, dtype in enumerate(types)]
        return [trtp.AutoTuneCombination(", ".join(dtype.name for dtype in types), ", ".join(layouts))]

    def kernel(*arguments: Any) -> tuple[str, str, Any, Any]:
        tensors = arguments[: plugin.inputs]
        attributes = arguments[plugin.inputs : -2]  # in the order of the node's own, so they are told apart by type
        settings, capability = sorted(attributes, key=lambda value: isinstance(value, int))
        inputs, launch = _plan(plugin, tensors, settings)
        ptx = compile_ptx(plugin, inputs, launch, architecture_for(capability))
        x, y, z = launch.grid
        parameters = trtp.KernelLaunchParams(x, y, z, block_x=ptx.threads, shared_mem=ptx.shared_bytes)
        scalars = trtp.SymIntExprs.from_tuple(tuple(trtp.SymInt32(scalar) for scalar in launch.scalars))
        return ptx.entry, ptx.text, parameters, scalars

    name = f"{NAMESPACE}::{plugin.name}"
    tensors = dict.fromkeys(plugin.kernel.arg_names[: plugin.inputs], trtp.TensorDesc)
    attributes = {"settings": str, "capability": int}
    outputs = tuple[(trtp.TensorDesc,) * plugin.outputs]  # type: ignore[misc, valid-type]
    compiled = tuple[str | bytes, str | bytes, trtp.KernelLaunchParams, trtp.SymExprs]
    trtp.register(name)(_with_signature(shapes, tensors | attributes, outputs))
    trtp.autotune(name)(_with_signature(formats, tensors | {"outputs": outputs}, list[trtp.AutoTuneCombination]))
    trtp.aot_impl(name)(_with_signature(kernel, tensors | attributes | {"outputs": outputs, "tactic": int}, compiled))


for _plugin in PLUGINS.values():
    _register(_plugin)
