"""Variations on a stored model."""

from dataclasses import replace

import numpy as np
import onnx
from onnx import numpy_helper

from deploy_rcnn.model.checkpoint import load_checkpoint, save_checkpoint
from deploy_rcnn.model.faster_rcnn import redescribed


def changed_checkpoint(source, target, change=lambda model: None, **settings):
    model = load_checkpoint(source)
    model = redescribed(model, replace(model.description, config=replace(model.description.config, **settings)))
    change(model.requires_grad_(False))
    save_checkpoint(model, target)
    return target


def changed_onnx(source, target, change):
    model = onnx.load(source)
    change(model)
    onnx.save(model, target)
    return target


def change_weight(model, name, change):
    (tensor,) = (tensor for tensor in model.graph.initializer if tensor.name.endswith(name))
    tensor.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(tensor)), tensor.name))


def rescale_between(model, gains=2.0**16):
    """The same function in FP32, with the box head's first hidden layer scaled up."""
    gains = np.float32(gains)
    change_weight(model, "box_head.trunk.0.weight", lambda weight: (weight.T * gains).T)
    change_weight(model, "box_head.trunk.0.bias", lambda bias: bias * gains)
    change_weight(model, "box_head.trunk.2.weight", lambda weight: weight / gains)


def widen_one_channel(model):
    """So that in 8 bits the others have next to no steps."""
    rescale_between(model, [1000] * 8 + [1] * 120)
