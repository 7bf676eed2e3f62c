"""Leaving out the proposals and the levels that the data does not need.

Each change of these means an export, so they are screened in PyTorch, and only what passes is exported and timed.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

import onnx

from deploy_rcnn.export import to_onnx
from deploy_rcnn.model.backend import TorchBackend
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.runtime.backend import Backend
from deploy_rcnn.runtime.onnx_file import describe
from deploy_rcnn.search import variants

PROPOSALS_SHARE, LEVELS_SHARE = 0.3, 0.7  # of the allowed drop, counted from the start


def resizable(model: FasterRCNN) -> onnx.ModelProto:
    """An export whose input size is a matter of its description alone."""
    config = model.description.config
    graph = to_onnx(variants.with_config(model, replace(config, resize=replace(config.resize, fixed=None))))
    describe(graph, model.description)
    return graph


def leaner_models(model: FasterRCNN, drop: Callable[[Backend], float], allowed: float) -> list[FasterRCNN]:
    """The model with the fewest proposals that serve; and that again without the levels that are of no use."""

    def passes(variant: FasterRCNN, share: float) -> bool:
        with TorchBackend(variant) as backend:
            return drop(backend) <= share * allowed

    counts = [count for count in variants.PROPOSALS if count < model.description.config.proposals]
    first = bisect_left(counts, True, key=lambda count: passes(variants.with_proposals(model, count), PROPOSALS_SHARE))
    slim = variants.with_proposals(model, counts[first]) if first < len(counts) else model
    if (variant := variants.without_coarsest_level(slim)) and passes(variant, PROPOSALS_SHARE):
        slim = variant
    lean = slim
    while (variant := variants.without_finest_level(lean)) and passes(variant, LEVELS_SHARE):
        lean = variant
    return list(dict.fromkeys([slim, lean]))
