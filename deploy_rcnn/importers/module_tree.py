"""Walking a model that is live, or pickled. A pickled one has attributes, and no methods."""

from collections.abc import Iterator
from typing import Any

from deploy_rcnn.importers.unpickling import Inert

PASSING_ON = {  # wrappers that compute nothing of their own
    "torch.nn.parallel.data_parallel.DataParallel",
    "torch.nn.parallel.distributed.DistributedDataParallel",
    "torch._dynamo.eval_frame.OptimizedModule",
    "torch.optim.swa_utils.AveragedModel",
    "torch.nn.modules.container.ModuleDict",
    "torch.nn.modules.container.ModuleList",
}


def class_name(thing: Any) -> str:
    """With its package, since a user's class may well be named as the one that it replaces."""
    kind = type(thing)
    return f"{getattr(kind, 'pickled_from', kind.__module__)}.{kind.__name__}"


def attributes(thing: Any) -> dict[str, Any]:
    held = thing.state if isinstance(thing, Inert) else getattr(thing, "__dict__", None)
    return held if isinstance(held, dict) else {}


def children(module: Any) -> dict[str, Any]:
    return {name: child for name, child in attributes(module).get("_modules", {}).items() if child is not None}


def walk(module: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    yield path, module
    for name, child in children(module).items():
        yield from walk(child, (*path, name))


def detectors_in(module: Any) -> list[tuple[str, ...]]:
    """The path to each torchvision two-stage detector."""
    return [path for path, inner in walk(module) if {"transform", "rpn", "roi_heads"} <= set(children(inner))]


def descend(module: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        module = children(module)[name]
    return module


def is_hooked(module: Any) -> bool:
    held = attributes(module)
    return bool(held.get("_forward_hooks") or held.get("_forward_pre_hooks"))


def unwrapped(module: Any, path: tuple[str, ...]) -> tuple[Any, tuple[str, ...]]:
    """The outermost module on `path` that may compute something, and the rest of the path."""
    while path and class_name(module) in PASSING_ON and not is_hooked(module):
        module, path = children(module)[path[0]], path[1:]
    return module, path
