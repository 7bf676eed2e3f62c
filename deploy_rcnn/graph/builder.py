"""ONNX graphs written as formulas: `g.Exp(x) * 0.5 + y`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_END = np.iinfo(np.int64).max


def _operator(op_type: str, swapped: bool = False) -> Callable[["Value", Any], "Value"]:
    return lambda self, other: self.graph.node(op_type, *((other, self) if swapped else (self, other)))[0]


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a graph. Only a detection op's inputs know their type and shape, with None for a dynamic size."""

    graph: "Builder"
    name: str
    shape: tuple[Any, ...] = ()
    dtype: int = TensorProto.UNDEFINED

    __add__ = _operator("Add")
    __mul__ = _operator("Mul")
    __sub__ = _operator("Sub")
    __rmul__ = _operator("Mul", swapped=True)
    __rsub__ = _operator("Sub", swapped=True)
    __truediv__ = __floordiv__ = _operator("Div")  # ONNX rounds the quotient of integers toward zero
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__ = _operator("And")

    def float(self) -> "Value":
        return self if self.dtype == TensorProto.FLOAT else self.graph.Cast(self, to=TensorProto.FLOAT)

    def long(self) -> "Value":
        return self.graph.Cast(self, to=TensorProto.INT64)

    def int32(self) -> "Value":
        return self.graph.Cast(self, to=TensorProto.INT32)

    def reshape(self, *sizes: Any) -> "Value":
        """A size is an int, or a value of shape [1]. 0 keeps the size at that place."""
        return self.graph.Reshape(self, self.graph.vector(*sizes))

    def unsqueeze(self, *axes: int) -> "Value":
        return self.graph.Unsqueeze(self, list(axes))

    def size(self, axis: int) -> "Value":
        """int64 [1]."""
        return self.graph.Shape(self, start=axis, end=axis + 1)

    def slice(self, axis: int, start: Any, end: Any = _END) -> "Value":
        return self.graph.Slice(self, self.graph.vector(start), self.graph.vector(end), [axis])

    def max(self, *axes: int) -> "Value":
        """Over `axes`, which stay with size 1; or over all, to a scalar."""
        return self.graph.ReduceMax(self, list(axes)) if axes else self.graph.ReduceMax(self, keepdims=0)

    def any(self) -> "Value":
        """Of booleans, to a scalar."""
        return self.float().max() > 0.0


class Builder:
    """Collects nodes. Python floats become float32 constants, and ints int64."""

    def __init__(self, prefix: str = "") -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._names = (f"{prefix}_{number}" for number in count())

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *inputs, **attributes: self.node(op_type, *inputs, **attributes)[0]

    def node(self, op_type: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> list[Value]:
        sources = ["" if x is None else self.value(x).name for x in inputs]
        results = [self._fresh() for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, sources, [x.name for x in results], results[0].name, **attributes))
        return results

    def value(self, content: Any) -> Value:
        if isinstance(content, Value):
            return content
        array = np.asarray(content)
        return self.Constant(value=numpy_helper.from_array(array.astype("f4") if array.dtype == "f8" else array))

    def vector(self, *items: Any) -> Value:
        """int64, from ints and values of shape [1]."""
        if not any(isinstance(item, Value) for item in items):
            return self.value(np.array(items, np.int64))
        return self.Concat(*(item if isinstance(item, Value) else [item] for item in items), axis=0)

    def full(self, fill: Any, *sizes: Any) -> Value:
        return self.Expand(fill, self.vector(*sizes))

    def attribute(self, name: str, kind: type) -> Value:
        """In a function's body: the calling node's int or float attribute, with shape [1]."""
        constant = self.Constant()
        stored = onnx.AttributeProto.INT if kind is int else onnx.AttributeProto.FLOAT
        self.nodes[-1].attribute.add(name=f"value_{kind.__name__}", ref_attr_name=name, type=stored)
        return constant.reshape(1)

    def bind(self, values: Sequence[Value], names: Sequence[str]) -> None:
        """Make `values` known under the names that their readers expect."""
        for value, name in zip(values, names, strict=True):
            self.nodes.append(helper.make_node("Identity", [value.name], [name], next(self._names)))

    def repeat(self, trips: Value, body: Callable[..., Sequence[Value]], *state: Value) -> list[Value]:
        """`for step in range(trips): state = body(step, *state)`."""
        return self._loop(trips, None, lambda step, _going, *now: (True, *body(step, *now)), state)

    def stacked(self, trips: Value, body: Callable[[Value], Value]) -> Value:
        """`stack([body(step) for step in range(trips)])`."""
        return self._loop(trips, None, lambda step, _going: (True, body(step)), ())[0]

    def do_while(self, body: Callable[..., Sequence[Value]], *state: Value) -> list[Value]:
        """`going, *state = body(*state)`, until the scalar `going` is false."""
        return self.while_(self.value(True), body, *state)

    def while_(self, going: Value, body: Callable[..., Sequence[Value]], *state: Value) -> list[Value]:
        """`while going: going, *state = body(*state)`."""
        return self._loop(None, going, lambda _step, _going, *now: body(*now), state)

    def loop_zeros(self, like: Value) -> Value:
        """FP32 zeros in the shape of the FP32 `like`, for a count that a Loop adds to and ends on.

        They are no constant: if they are, TensorRT-RTX 1.7's builder reads out of bounds, and fails now and then.
        """
        return (self.Abs(like) < 0.0).float()

    def _loop(self, trips: Any, going: Any, body: Callable[..., Sequence[Any]], state: Sequence[Value]) -> list[Value]:
        inputs = [self._fresh() for _ in range(len(state) + 2)]
        outer, self.nodes = self.nodes, []
        outputs = [self.Identity(value) for value in body(*inputs)]
        inner = self.nodes
        self.nodes = outer
        scalar = partial(helper.make_tensor_value_info, shape=[])
        declared = [scalar(inputs[0].name, TensorProto.INT64), scalar(inputs[1].name, TensorProto.BOOL)]
        declared += [helper.make_empty_tensor_value_info(value.name) for value in inputs[2:]]
        returned = [helper.make_empty_tensor_value_info(value.name) for value in outputs]
        graph = helper.make_graph(inner, next(self._names), declared, returned)
        return self.node("Loop", trips, going, *state, outputs=len(outputs) - 1, body=graph)

    def _fresh(self) -> Value:
        return Value(self, next(self._names))
