"""Export through `torch.export`, with the graph contract and the model's description."""

import logging
import math
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from deploy_rcnn import contract
from deploy_rcnn.errors import UserError
from deploy_rcnn.export.linear_names import name_linear_weights
from deploy_rcnn.export.symbolic import OpsAsNodes
from deploy_rcnn.graph.nodes import add_functions
from deploy_rcnn.model.backbone import exports_at_one_size
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.model.fusion import TRACING_LOCK
from deploy_rcnn.runtime.onnx_file import describe

IR_VERSION = 10


class _Flat(nn.Module):
    """The model, returning the tensors called `names` as a tuple."""

    def __init__(self, model: FasterRCNN, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, images: Tensor, image_sizes: Tensor) -> tuple[Tensor, ...]:
        with OpsAsNodes():
            tensors = self.model(images, image_sizes).named()
        return tuple(tensors[name] for name in self.names)


def to_onnx(model: FasterRCNN) -> onnx.ModelProto:
    """Export a model that is on the CPU."""
    description = model.description
    fixed = description.config.resize.fixed
    if not fixed and exports_at_one_size(description.config):
        size = description.usual_size or max(description.config.resize.covering_sizes)
        raise UserError(
            f"A model on '{description.config.backbone}' exports only at a fixed input size. "
            f"Give one, such as --size {size[0]}x{size[1]}."
        )
    names = [*contract.OUTPUTS, *contract.stage_names(description.levels)]
    size = fixed or (7 * 32, 9 * 32)
    example = (torch.zeros((2, *size, 3), dtype=torch.uint8), torch.tensor([size] * 2, dtype=torch.int32))
    batch = torch.export.Dim("batch")
    multiple = description.config.resize.pad_multiple
    least = math.ceil(32 / multiple)  # tracing assumes more than one cell; the file itself has no such limit
    steps = {} if fixed else {1: torch.export.Dim("rows", min=least), 2: torch.export.Dim("columns", min=least)}
    sides = {axis: multiple * dim if multiple > 1 else dim for axis, dim in steps.items()}
    with TRACING_LOCK, torch.no_grad(), _quiet():
        program = torch.export.export(
            _Flat(model, names).eval(),
            example,
            dynamic_shapes=({0: batch, **sides}, {0: batch}),
            prefer_deferred_runtime_asserts_over_guards=True,
        )
        exported: Any = torch.onnx.export(
            program,
            input_names=contract.INPUTS,
            output_names=names,
            opset_version=contract.OPSET,
            verbose=False,
        )
    proto = exported.model_proto
    _name_axes(proto.graph)
    name_linear_weights(proto, model)

    # The stages were outputs only to get their names.
    proto.graph.value_info.extend(proto.graph.output[len(contract.OUTPUTS) :])
    del proto.graph.output[len(contract.OUTPUTS) :]
    _drop_tracing_notes(proto.graph)
    add_functions(proto)
    proto.ir_version = IR_VERSION
    proto.producer_name = "deploy-rcnn"
    describe(proto, description)
    onnx.checker.check_model(proto, full_check=True)
    return proto


def _name_axes(graph: onnx.GraphProto) -> None:
    """Names for the tracer's symbols, in every shape. PyTorch's own `rename_axes` came only with 2.11."""
    axes = zip(graph.input[0].type.tensor_type.shape.dim, ("batch", "height", "width"), strict=False)
    names = {axis.dim_param: name for axis, name in axes if axis.dim_param}
    symbols = re.compile(rf"\b(?:{'|'.join(map(re.escape, names))})\b")
    for value in (*graph.input, *graph.output, *graph.value_info):
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param:
                axis.dim_param = symbols.sub(lambda found: names[found[0]], axis.dim_param)


def _drop_tracing_notes(graph: onnx.GraphProto) -> None:
    """They hold stack traces, and so the paths of the exporting machine."""
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns about PyTorch's own internals, which users can do nothing about. Other threads still warn."""
    exporting = threading.get_ident()

    def is_shown(record: logging.LogRecord) -> bool:
        return record.thread != exporting or record.levelno >= logging.ERROR

    class OnThisThread(type):
        def __subclasscheck__(cls, category: type) -> bool:
            return threading.get_ident() == exporting and issubclass(category, FutureWarning)

    # `catch_warnings` would silence every thread, and then undo the filters that they had added meanwhile.
    ignored: Any = OnThisThread("Ignored", (Warning,), {})
    warnings.simplefilter("ignore", ignored)
    handlers = list(logging.getLogger("torch.onnx").handlers)
    for handler in handlers:
        handler.addFilter(is_shown)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_shown)
        with suppress(ValueError):  # another thread has reset them
            warnings.filters.remove(("ignore", None, ignored, None, 0))  # type: ignore[attr-defined]
