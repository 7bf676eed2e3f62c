"""Variations on a stored model."""

from dataclasses import replace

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
