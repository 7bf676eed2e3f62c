"""Each convolution as one step with the fixed batch norm, the shortcut and the ReLU that follow it."""

import logging
import operator
import threading
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d
from torch import Tensor, fx, nn

from deploy_rcnn.model import overflow
from deploy_rcnn.process import ForkSafeLock

log = logging.getLogger(__name__)

TRACING_LOCK = ForkSafeLock()
"""While PyTorch traces, it replaces methods of `nn.Module`. Two traces at once would put back each other's."""


class FusedConvolution(nn.Module):
    """The norm is folded in on every call, so that the weights and its bias can learn; or by `settle`, for good."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.convolution = convolution
        self.geometry: tuple = (convolution.stride, convolution.padding, convolution.dilation, convolution.groups)
        self.norm: nn.BatchNorm2d | None = None
        self.activation: nn.Module = nn.Identity()
        self.watches_input = True  # for an overflow; a shortcut carries one on to a later step instead

    def take(self, norm: nn.BatchNorm2d) -> None:
        """Its scale is read here, once."""
        assert norm.running_mean is not None and norm.running_var is not None
        scale = norm.weight.detach() * torch.rsqrt(norm.running_var + norm.eps)
        self.norm = norm
        self.activation = getattr(norm, "act", self.activation)
        self._scale = scale[:, None, None, None]
        self._shift = -norm.running_mean * scale

    def weights(self) -> tuple[Tensor, Tensor | None]:
        weight, bias = self.convolution.weight, self.convolution.bias
        if self.norm is None:
            return weight, bias
        shift = self._shift if bias is None else self._shift + bias * self._scale.flatten()
        return weight * self._scale, self.norm.bias + shift

    @torch.no_grad()
    def settle(self) -> None:
        if self.norm is not None:
            self.convolution.weight, self.convolution.bias = (nn.Parameter(x) for x in self.weights() if x is not None)
            self.norm = None

    def forward(self, maps: Tensor, shortcut: Tensor | None = None) -> Tensor:
        weight, bias = self.weights()
        geometry = self.geometry
        if not self._is_one_cudnn_call(maps, weight):
            maps = F.conv2d(maps, weight, bias, *geometry)
            return self.activation(maps if shortcut is None else maps.add_(shortcut))
        if self.watches_input:
            overflow.note(maps)
        if shortcut is None:
            return torch.cudnn_convolution_relu(maps, weight, bias, *geometry)
        return torch.cudnn_convolution_add_relu(maps, weight, shortcut, 1, bias, *geometry)

    def _is_one_cudnn_call(self, maps: Tensor, weight: Tensor) -> bool:
        """That call has no gradient, and is reported to be slow on a stem's three channels."""
        plain = self.convolution.groups == 1 and not (weight.shape[0] % 8 or weight.shape[1] % 8)
        usable = maps.is_cuda and weight.dtype != torch.float32 and not torch.is_grad_enabled()
        if usable and weight.dtype == torch.bfloat16:  # PyTorch checks this for its other convolutions
            usable = torch.cuda.get_device_capability(maps.device) >= (8, 0)
        return usable and plain and isinstance(self.activation, nn.ReLU) and torch.backends.cudnn.enabled


class _Tracer(fx.Tracer):
    """Every module in the process calls it while it traces, so it lets those of other threads through."""

    def __init__(self) -> None:
        # By default it would replace the functions of `math` too.
        super().__init__(autowrap_modules=())  # type: ignore[arg-type]
        self._thread = threading.get_ident()

    def getattr(self, name: str, value: Any, proxies: dict[str, Any]) -> Any:
        return super().getattr(name, value, proxies) if threading.get_ident() == self._thread else value

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return type(module) is BatchNormAct2d or super().is_leaf_module(module, name)

    def call_module(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return forward(*args, **kwargs)
        return args[0] if type(module) is nn.Identity else super().call_module(module, forward, args, kwargs)


def fused(module: nn.Module) -> nn.Module:
    """A module with the same parameters and results. One that cannot be traced is returned as it is."""
    try:
        with TRACING_LOCK:
            graph = _Tracer().trace(module)
    except Exception as error:  # any timm model may come here, and its code can fail on a proxy in any way
        log.debug("%s is not fused: %s", type(module).__name__, error)
        return module
    result = fx.GraphModule(module, graph)

    # timm runs some backbones to their end, whichever maps are asked for.
    while (last := graph.output_node().prev).op in ("call_module", "call_function", "call_method") and not last.users:
        graph.erase_node(last)
    for node in list(graph.nodes):
        layer = _layer_of(result, node)
        if type(layer) is nn.Conv2d and layer.padding_mode == "zeros":
            _fuse(result, node, layer)
    shortcuts = {node.args[1] for node in graph.nodes if _step_of(result, node) and len(node.args) > 1}
    for node in graph.nodes:
        if step := _step_of(result, node):
            step.watches_input = node.args[0] not in shortcuts
    result.delete_all_unused_submodules()
    result.recompile()
    return result


def _fuse(module: fx.GraphModule, node: fx.Node, convolution: nn.Conv2d) -> None:
    """Put one step in the place of a convolution's node, and of the chain after it that can join in."""
    step = FusedConvolution(convolution)
    chain = [node]
    inputs = list(node.args)
    norm = _layer_of(module, _only_user(node))
    if isinstance(norm, nn.BatchNorm2d) and type(norm) in (nn.BatchNorm2d, BatchNormAct2d) and _is_fixed(norm):
        step.take(norm)
        chain.append(next(iter(node.users)))
    if isinstance(step.activation, nn.Identity):
        ending = [_only_user(chain[-1])]
        shortcut = _shortcut(chain[-1]) if step.norm else None
        if shortcut is not None:
            ending.append(_only_user(ending[0]))
        if isinstance(activation := _layer_of(module, ending[-1]), nn.ReLU):
            step.activation = activation
            chain += filter(None, ending)
            inputs += [] if shortcut is None else [shortcut]
    name = f"fused_{node.name}"
    module.add_submodule(name, step)
    with module.graph.inserting_after(chain[-1]):
        chain[-1].replace_all_uses_with(module.graph.create_node("call_module", name, tuple(inputs)))
    for old in reversed(chain):
        module.graph.erase_node(old)


def _layer_of(module: fx.GraphModule, node: fx.Node | None) -> nn.Module | None:
    return module.get_submodule(str(node.target)) if node is not None and node.op == "call_module" else None


def _step_of(module: fx.GraphModule, node: fx.Node) -> FusedConvolution | None:
    return layer if isinstance(layer := _layer_of(module, node), FusedConvolution) else None


def _only_user(node: fx.Node | None) -> fx.Node | None:
    return next(iter(node.users)) if node is not None and len(node.users) == 1 else None


def _is_fixed(norm: nn.BatchNorm2d) -> bool:
    return norm.affine and norm.track_running_stats and not norm.training and not norm.weight.requires_grad


def _shortcut(node: fx.Node) -> fx.Node | None:
    """What is added to a node, if that is all that happens to it."""
    user = _only_user(node)
    if user is None or user.target not in (operator.add, operator.iadd) or len(user.all_input_nodes) != 2:
        return None
    return next(other for other in user.all_input_nodes if other is not node)
