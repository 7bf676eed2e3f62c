"""Importing this registers every plugin with TensorRT 10.9 or later, for building. Engines then load without it.

A node's attributes are its plan's settings and the GPU's compute capability. All end up compiled into the kernel.

`tensorrt.plugin` gives every node the same timing cache ID, so nodes that differ only in their settings share a timing.
That is harmless while each offers one format and one tactic, which leaves nothing to choose.
"""

import inspect
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing  # TensorRT 11.4 uses it without importing it, and NumPy 1.26 does not load it unasked
import tensorrt as trt
import tensorrt.plugin as trtp

from rcnn_plugins import NAMESPACE, nms, proposals, roi_align
from rcnn_plugins.attributes import CAPABILITY, attribute_types, to_settings
from rcnn_plugins.plugin import Launch, Plugin, Spec
from rcnn_plugins.ptx import architecture_for, compile_ptx

PLUGINS = {plugin.name: plugin for op in (proposals, nms, roi_align) for plugin in op.PLUGINS}

_DTYPES = {"fp32": trt.float32, "fp16": trt.float16, "i32": trt.int32, "i64": trt.int64}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_CHANNEL_LAST = {trt.float32: "HWC", trt.float16: "HWC8"}  # FP16 convolutions already write HWC8


def _array_of(dtype: type) -> type:
    """What `tensorrt.plugin` takes for `NDArray[dtype]`.

    Attributes are declared as arrays, since up to 11.1 it converts an `int` in a way that NumPy 2.4 refuses. The older
    releases also pass each annotation to `issubclass`, and know `NDArray` only as a plain alias of `np.ndarray`. A
    class with the alias's two fields suits them under any Python and any NumPy.
    """
    return type("NDArray", (), {"__origin__": np.ndarray, "__args__": (Any, np.dtype[dtype])})  # type: ignore[valid-type]


_ANNOTATIONS = {int: _array_of(np.int32), float: _array_of(np.float32)}


def _plan(plugin: Plugin, tensors: Sequence[Any], attributes: Mapping[str, np.ndarray]) -> tuple[list[Spec], Launch]:
    inputs = [Spec(tuple(tensor.shape_expr), _NAMES[tensor.dtype]) for tensor in tensors]
    settings = to_settings(plugin, {name: value.item() for name, value in attributes.items()})
    return inputs, plugin.plan(*inputs, **settings)


def _with_signature(function: Callable, parameters: dict[str, Any], returns: Any) -> Callable:
    """TensorRT learns a plugin's inputs, attributes and outputs from its functions' signatures."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    listed = [inspect.Parameter(name, kind, annotation=annotation) for name, annotation in parameters.items()]
    function.__signature__ = inspect.Signature(listed, return_annotation=returns)  # type: ignore[attr-defined]
    return function


def _register(plugin: Plugin) -> None:
    attributes = {name: _ANNOTATIONS[kind] for name, kind in attribute_types(plugin).items()}

    def shapes(*tensors: Any, **values: np.ndarray) -> tuple[Any, ...]:
        specs = _plan(plugin, tensors, values)[1].outputs
        if tensors[0].shape_expr[0].is_fake:
            # Only types are asked for. 10.9 and 10.13 would make a constant with an earlier call's expression builder.
            specs = [Spec([trtp.ShapeExpr()] * len(spec.shape), spec.dtype) for spec in specs]
        return tuple(trtp.from_shape_expr(tuple(spec.shape), _DTYPES[spec.dtype]) for spec in specs)

    def formats(*arguments: Any) -> list[Any]:
        *inputs, outputs = arguments
        types = [tensor.dtype for tensor in (*inputs, *outputs)]
        layouts = [_CHANNEL_LAST[dtype] if i < plugin.channel_last else "LINEAR" for i, dtype in enumerate(types)]
        return [trtp.AutoTuneCombination(", ".join(dtype.name for dtype in types), ", ".join(layouts))]

    def kernel(*arguments: Any) -> tuple[str, str, Any, Any]:
        # The parser hands the attributes over in the order in which they were registered, whatever the node's.
        values = dict(zip(attributes, arguments[plugin.inputs : -2], strict=True))
        inputs, launch = _plan(plugin, arguments[: plugin.inputs], values)
        ptx = compile_ptx(plugin, inputs, launch, architecture_for(values[CAPABILITY].item()))
        # An engine holds several kernels from one source, and TensorRT does not say that they may share a name.
        entry = f"{ptx.entry}_{zlib.crc32(ptx.text.encode()):08x}"
        x, y, z = launch.grid
        parameters = trtp.KernelLaunchParams(x, y, z, block_x=ptx.threads, shared_mem=ptx.shared_bytes)
        scalars = trtp.SymIntExprs.from_tuple(tuple(trtp.SymInt32(scalar) for scalar in launch.scalars))
        return entry, ptx.text.replace(f".entry {ptx.entry}(", f".entry {entry}("), parameters, scalars

    name = f"{NAMESPACE}::{plugin.name}"
    tensors = {f"input{index}": trtp.TensorDesc for index in range(plugin.inputs)}
    outputs = tuple[(trtp.TensorDesc,) * plugin.outputs]  # type: ignore[misc, valid-type]
    compiled = tuple[str | bytes, str | bytes, trtp.KernelLaunchParams, trtp.SymExprs]
    trtp.register(name)(_with_signature(shapes, tensors | attributes, outputs))
    trtp.autotune(name)(_with_signature(formats, tensors | {"outputs": outputs}, list[trtp.AutoTuneCombination]))
    trtp.aot_impl(name)(_with_signature(kernel, tensors | attributes | {"outputs": outputs, "tactic": int}, compiled))


for _plugin in PLUGINS.values():
    _register(_plugin)
