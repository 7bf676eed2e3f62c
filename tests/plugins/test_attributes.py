from collections.abc import Sequence

import pytest
from onnx import AttributeProto, helper

from rcnn_plugins.attributes import attribute_types, to_attributes, to_settings
from rcnn_plugins.plugin import Plugin


def plan(boxes, *, size: int, limit: float, flip: bool, strides: list[int], areas: Sequence[float], slow: bool = False):
    raise NotImplementedError


PLUGIN = Plugin("Sample", None, plan, inputs=1, outputs=1)
SETTINGS = {"size": -(2**31), "limit": 3, "flip": True, "strides": [4, 0, 16], "areas": []}


def test_settings_come_back_from_a_node_of_single_numbers_with_their_own_types():
    node = helper.make_node("Sample", [], [], **to_attributes(PLUGIN, 87, SETTINGS))
    kinds = {AttributeProto.INT: int, AttributeProto.FLOAT: float}
    assert {attribute.name: kinds[attribute.type] for attribute in node.attribute} == attribute_types(PLUGIN)
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    assert attributes["capability"] == 87
    assert repr(to_settings(PLUGIN, attributes)) == repr(SETTINGS | {"limit": 3.0, "slow": False})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"size": 2**31}, ValueError, "size is 2147483648"),
        ({"strides": [1] * 9}, ValueError, "up to 8 strides, not 9"),
        ({"sise": 1}, TypeError, "sise"),
    ],
)
def test_a_setting_that_would_be_lost_is_refused(change, error, message):
    with pytest.raises(error, match=message):
        to_attributes(PLUGIN, 75, SETTINGS | change)


def test_a_plan_cannot_have_a_setting_that_no_attribute_holds():
    def worded(boxes, *, mode: str):
        raise NotImplementedError

    with pytest.raises(TypeError, match="mode must be an int"):
        attribute_types(Plugin("Sample", None, worded, inputs=1, outputs=1))
