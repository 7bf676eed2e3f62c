"""The plugins under TensorRT's own `tensorrt.plugin`, with no GPU.

The bindings and the plugin registry are the real ones. The parser and the builder are not: a stub library lets the
bindings load, `configure` makes their calls, and plain integers stand in for shape expressions. All this runs in a
worker process, so that the rest of the tests never see this half of a TensorRT. The worker may be given another NumPy,
which is why this module imports none until then, and why only plain values pass between the two.
"""

import ctypes
import importlib
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

BUILDER_LIBRARIES = ("libnvinfer", "libnvonnxparser", "libnvinfer_plugin")
BUILDER_SYMBOLS = (
    "getNvOnnxParserVersion",
    "createNvOnnxParser_INTERNAL",
    "createNvOnnxParserRefitter_INTERNAL",
    "createInferBuilder_INTERNAL",
    "getBuilderPluginRegistry",
    "initLibNvInferPlugins",
)


def worker(folder, packages=()):
    """A process in which Triton compiles. It looks in the folders `packages` before it looks in this environment."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (folder, packages))


def _start(folder, packages):
    os.environ["TRITON_INTERPRET"] = "0"
    sys.path[:0] = map(str, packages)
    (lean,) = Path(find_spec("tensorrt_lean_libs").origin).parent.glob("libnvinfer_lean.so.*")
    ctypes.CDLL(str(lean), ctypes.RTLD_GLOBAL)
    (folder / "stub.c").write_text("".join(f"void *{name}(void) {{ return 0; }}\n" for name in BUILDER_SYMBOLS))
    for name in (f"{library}.so{lean.suffix}" for library in BUILDER_LIBRARIES):
        subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", name, "stub.c"], cwd=folder, check=True)
        ctypes.CDLL(str(folder / name))
    trt = sys.modules["tensorrt"] = importlib.import_module("tensorrt_bindings")
    importlib.import_module("rcnn_plugins.registry")
    trt.IDimensionExpr, trt.DimsExprs = Dimension, lambda rank: [None] * rank
    sys.modules["tensorrt.plugin._tensor"].SymExprImpl = lambda expression: expression._expr.value


@dataclass
class Dimension:
    value: int


class ExpressionBuilder:
    lent = True

    def constant(self, value):
        assert self.lent, "an expression builder is used after the call that it was lent for"
        return Dimension(value)

    def operation(self, operation, first, second):
        method = {"SUM": "__add__", "SUB": "__sub__", "PROD": "__mul__", "FLOOR_DIV": "__floordiv__"}[operation.name]
        return self.constant(getattr(first.value, method)(second.value))


@contextmanager
def _expression_builder():
    builder = ExpressionBuilder()
    yield builder
    builder.lent = False


class Scalars(dict):
    nbSymExprs = 0


@dataclass(frozen=True)
class Kernel:
    """All that TensorRT learns from a plugin."""

    plugin: str
    entry: str
    text: str
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    scalars: list[int]
    formats: list[str]  # of the inputs
    outputs: list[tuple[tuple[int, ...], str]]  # each one's shape, and its NumPy type


def versions():
    return {name: importlib.import_module(name).__version__ for name in ("tensorrt", "numpy")}


def registered():
    import tensorrt as trt

    return {
        creator.name for creator in trt.get_plugin_registry().all_creators if creator.plugin_namespace == "deploy_rcnn"
    }


def _create(op_type, attributes):
    """As `loadFields` and `createPlugin` do in TensorRT's ONNX parser.

    It goes through the creator's fields in their order, and skips those that the node lacks. The attribute alone
    decides a field's type, whatever the creator declares: integers are cut to int32, and a string gets a NUL.
    """
    import numpy as np
    import tensorrt as trt

    def as_field(value):
        if isinstance(value, bytes):
            return np.frombuffer(value + b"\0", "S1"), trt.PluginFieldType.CHAR
        array = np.atleast_1d(value)
        if array.dtype.kind == "f":
            return array.astype("f4"), trt.PluginFieldType.FLOAT32
        return array.astype("i4"), trt.PluginFieldType.INT32

    namespace = attributes["plugin_namespace"].decode()
    creator = trt.get_plugin_registry().get_creator(op_type, "1", namespace)
    # A field only points at its contents, so they are kept here until the plugin is made.
    contents = {
        field.name: as_field(attributes[field.name]) for field in creator.field_names if field.name in attributes
    }
    fields = trt.PluginFieldCollection([trt.PluginField(name, *content) for name, content in contents.items()])
    requests = trt.QuickPluginCreationRequest
    request = requests.STRICT_AOT if attributes["aot"] else requests.STRICT_JIT
    return creator.create_plugin(op_type, namespace, fields, trt.TensorRTPhase.BUILD, request)


def configure(op_type, attributes, inputs):
    """Take a node through the parser's and the builder's calls. An input is a shape and a NumPy type's name."""
    import tensorrt as trt

    plugin = _create(op_type, attributes).clone()
    types = {name: getattr(trt, name) for name in ("float32", "float16", "int32", "int64")}
    names = {kind: name for name, kind in types.items()}
    input_types = [types[name] for _, name in inputs]
    output_types = plugin.get_output_data_types(input_types, [len(shape) for shape, _ in inputs])
    assert len(output_types) == plugin.get_num_outputs()
    dimensions = [[Dimension(size) for size in shape] for shape, _ in inputs]
    with _expression_builder() as builder:
        shapes = [tuple(size.value for size in shape) for shape in plugin.get_output_shapes(dimensions, [], builder)]
    # The builder asks for types again whenever it likes.
    assert plugin.get_output_data_types(input_types, [len(shape) for shape, _ in inputs]) == output_types

    tensors = [trt.DynamicPluginTensorDesc() for _ in (*inputs, *shapes)]
    offered = plugin.get_supported_format_combinations(tensors, len(inputs))
    assert [each.type for each in offered] == [*input_types, *output_types], "one combination, of the graph's types"
    assert {each.format.name for each in offered[len(inputs) :]} == {"LINEAR"}
    for tensor, each in zip(tensors, offered, strict=True):
        tensor.desc = each
    plugin.configure_plugin(tensors[: len(inputs)], tensors[len(inputs) :])
    assert not plugin.get_valid_tactics(), "nodes share a timing cache ID, so they must have no tactics to choose among"
    plugin.set_tactic(0)
    launch, scalars = SimpleNamespace(), Scalars()
    with _expression_builder() as builder:
        plugin.get_launch_params(dimensions, tensors, len(inputs), launch, scalars, builder)
    assert (launch.block_y, launch.block_z) == (1, 1)
    entry, text = plugin.get_kernel(offered[: len(inputs)], offered[len(inputs) :])
    assert f".entry {entry}(".encode() in text
    return Kernel(
        plugin=op_type,
        entry=entry,
        text=text.decode(),
        grid=(launch.grid_x, launch.grid_y, launch.grid_z),
        threads=launch.block_x,
        shared_bytes=launch.shared_mem,
        scalars=[scalars[i] for i in range(scalars.nbSymExprs)],
        formats=[each.format.name for each in offered[: len(inputs)]],
        outputs=[(shape, names[kind]) for shape, kind in zip(shapes, output_types, strict=True)],
    )
