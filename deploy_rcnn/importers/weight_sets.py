"""The sets of weights in a checkpoint or a wrapper, such as a model and its moving average, and the choice of one."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from deploy_rcnn.errors import UserError
from deploy_rcnn.importers.module_tree import children, descend, detectors_in, unwrapped
from deploy_rcnn.importers.unpickling import as_tensor
from deploy_rcnn.importers.weights import listed

MAIN_KEYS = ("state_dict", "model", "model_state_dict")  # these win over a second copy, such as a moving average
MAX_DEPTH = 3


@dataclass(frozen=True)
class WeightSet:
    keys: tuple[str, ...]  # that lead to the state dict or the module
    inner: tuple[str, ...]  # from there to the detector: the tensors' prefix, or a path of modules
    module: Any = None  # a whole model, live or pickled
    mark: str = ""  # a state dict's framework
    tensors: dict[str, Tensor] = field(default_factory=dict)  # without the prefix
    outside: dict[str, Tensor] = field(default_factory=dict)  # those of the state dict that are in no set

    @property
    def name(self) -> str:
        return ".".join((*self.keys, *self.inner)) or "."

    @property
    def detector(self) -> Any:
        return descend(self.module, self.inner)

    @property
    def wrapper(self) -> tuple[Any, tuple[str, ...]]:
        """The outermost module that may compute something, and the path from it to the detector."""
        return unwrapped(self.module, self.inner)


def sets_in(content: Any, marks: tuple[str, ...], keys: tuple[str, ...] = ()) -> Iterator[WeightSet]:
    """`marks` are how the names of each framework's RPN tensors start."""
    if children(content):
        yield from (WeightSet(keys, path, content) for path in detectors_in(content))
    elif isinstance(content, dict) and len(keys) <= MAX_DEPTH:
        marked = (x for name, x in content.items() if any(mark in str(name) for mark in marks))
        if any(as_tensor(x) is not None for x in marked):
            yield from _by_prefix(content, marks, keys)
        else:
            for key, value in content.items():
                yield from sets_in(value, marks, (*keys, str(key)))


def _by_prefix(state: dict[str, Any], marks: tuple[str, ...], keys: tuple[str, ...]) -> Iterator[WeightSet]:
    """A prefix is what DistributedDataParallel, Lightning or another wrapper added."""
    left = {name.replace("_orig_mod.", ""): x for name, value in state.items() if (x := as_tensor(value)) is not None}
    starts = {(name.partition(mark)[0], mark) for name in left for mark in marks if mark in name}
    found = []
    for prefix, mark in sorted(starts, reverse=True):  # each before any that it starts with
        tensors = {name.removeprefix(prefix): left.pop(name) for name in list(left) if name.startswith(prefix)}
        found.append((tuple(filter(None, prefix.split("."))), mark, tensors))
    for inner, mark, tensors in reversed(found):
        yield WeightSet(keys, inner, None, mark, tensors, left)
        # MMDetection 2 keeps its second copy beside the first, as ema_backbone_conv1_weight.
        copies = {name: f"ema_{name.replace('.', '_')}" for name in tensors}
        if second := {name: tensors[copy] for name, copy in copies.items() if copy in tensors}:
            yield WeightSet((*keys, *inner, "ema"), (), None, mark, tensors | second, left)


def choose(source: Any, sets: list[WeightSet], wanted: str | None) -> tuple[WeightSet, list[str]]:
    """The set to import, and remarks on the others. `wanted` is a set's name, or a part of it between dots."""
    names = listed(f"'{x.name}'" for x in sets)
    if wanted is None:
        fitting = [x for x in sets if x.keys and x.keys[-1] in MAIN_KEYS] or [x for x in sets if not x.keys] or sets
        if len(fitting) > 1:
            raise UserError(f"{source} holds several models: {names}. Choose one with --weights.")
    else:
        fitting = [x for x in sets if x.name == wanted] or [x for x in sets if f".{wanted}." in f".{x.name}."]
        if len(fitting) != 1:
            raise UserError(f"--weights {wanted} must name one of the models in {source}, which are: {names}.")
    (chosen,) = fitting
    others = listed(f"'{x.name}'" for x in sets if x is not chosen)
    remark = f"the weights under '{chosen.name}' are taken, and those under {others} are left out (see --weights)"
    return chosen, [remark] if others else []
