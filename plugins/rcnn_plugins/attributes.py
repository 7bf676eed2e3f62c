"""A plan's settings as the attributes of its ONNX node, so that any process can create the plugin from the file.

Every attribute is one int32 or one float32. Nothing longer survives: under NumPy 2, TensorRT's bindings before 10.16
hand over a string or an array as its first element, repeated. So a list is a length and a fixed number of items.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, get_args, get_origin

from rcnn_plugins.plugin import Plugin

CAPABILITY = "capability"  # the compute capability to compile for, times ten
MAX_ITEMS = 8


class _Setting(NamedTuple):
    name: str
    kind: type  # int, float or bool; of the items, in a list
    is_list: bool
    default: Any

    @property
    def length(self) -> str:
        return f"{self.name}_length"

    @property
    def slots(self) -> list[str]:
        """The attributes that hold its values."""
        return [f"{self.name}_{index}" for index in range(MAX_ITEMS)] if self.is_list else [self.name]


def _settings(plugin: Plugin) -> Iterator[_Setting]:
    """The keyword-only parameters of its plan, typed by their annotations."""
    for name, parameter in inspect.signature(plugin.plan).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            is_list = get_origin(parameter.annotation) in (list, tuple, Sequence)
            kind = get_args(parameter.annotation)[0] if is_list else parameter.annotation
            if kind not in (int, float, bool):
                raise TypeError(f"{plugin.name}'s setting {name} must be an int, a float, a bool or a list of those.")
            yield _Setting(name, kind, is_list, parameter.default)


def attribute_types(plugin: Plugin) -> dict[str, type]:
    """`int` or `float` for each attribute of the plugin's nodes."""
    types: dict[str, type] = {CAPABILITY: int}
    for setting in _settings(plugin):
        if setting.is_list:
            types[setting.length] = int
        types |= dict.fromkeys(setting.slots, float if setting.kind is float else int)
    return types


def to_attributes(plugin: Plugin, capability: int, settings: Mapping[str, Any]) -> dict[str, Any]:
    """It writes defaults and unused items too, since TensorRT's parser warns of each attribute that a node lacks."""
    inspect.signature(plugin.plan).bind(*[None] * plugin.inputs, **settings)  # raises as the call would
    values = {CAPABILITY: capability}
    for setting in _settings(plugin):
        value = settings.get(setting.name, setting.default)
        if setting.is_list:
            if len(value) > MAX_ITEMS:
                raise ValueError(f"{plugin.name} takes up to {MAX_ITEMS} {setting.name}, not {len(value)}.")
            values[setting.length] = len(value)
        values.update(zip(setting.slots, value if setting.is_list else [value], strict=False))
    attributes = {name: kind(values.get(name, 0)) for name, kind in attribute_types(plugin).items()}
    for name, value in attributes.items():
        if isinstance(value, int) and not -(2**31) <= value < 2**31:  # the parser would keep its low 32 bits
            raise ValueError(f"{plugin.name}'s {name} is {value}, which does not fit in 32 bits.")
    return attributes


def to_settings(plugin: Plugin, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments of the plugin's plan."""
    if missing := [name for name in attribute_types(plugin) if name not in attributes]:
        raise ValueError(
            f"A {plugin.name} node has no attribute {missing[0]}, so another release lowered this graph. "
            "Run `deploy-rcnn build --lower-only --lowering plugins` again."
        )
    settings = {}
    for setting in _settings(plugin):
        values = [setting.kind(attributes[name]) for name in setting.slots]
        settings[setting.name] = values[: attributes[setting.length]] if setting.is_list else values[0]
    return settings
