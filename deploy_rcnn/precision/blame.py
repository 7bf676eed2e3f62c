"""Which layers a lower precision harms."""

from collections.abc import Callable, Sequence
from copy import deepcopy

import numpy as np
import onnx

from deploy_rcnn import contract
from deploy_rcnn.precision.half import ENDS
from deploy_rcnn.progress import Progress, tracked
from deploy_rcnn.runtime.backend import Arrays
from deploy_rcnn.runtime.onnx_graph import expose, expose_layers, feed
from deploy_rcnn.runtime.onnx_runtime import open_session
from deploy_rcnn.validate.layers import added_errors, layer_errors, layer_outputs
from deploy_rcnn.validate.stages import class_scores

_PROPOSALS = (contract.PROPOSAL_COUNT, contract.PROPOSALS)
_DELTA_WEIGHT = 4.0  # a shift by a tenth of a box counts like a change of 0.4 in a score


def _with_layers(model: onnx.ModelProto, given: Sequence[str] = ()) -> Callable[[Arrays], Arrays]:
    """A function that gives each layer's output, and the proposals."""
    model = deepcopy(model)
    tensors = expose_layers(model) | {name: name for name in _PROPOSALS}
    expose(model, _PROPOSALS)
    feed(model, given)
    session = open_session(model)
    return lambda feeds: dict(zip(tensors, session.run(list(tensors.values()), feeds), strict=True))


def _given_proposals(feeds: Arrays, found: Arrays) -> Arrays:
    return feeds | {contract.given(name): found[name] for name in _PROPOSALS}


def overflowing_layer(model: onnx.ModelProto, inputs: Sequence[Arrays]) -> str | None:
    """The first whose output is not finite."""
    outputs = (pair for found in map(_with_layers(model), inputs) for pair in layer_outputs(found).items())
    return next((name for name, values in outputs if not np.isfinite(values).all()), None)


def layers_by_added_error(model: onnx.ModelProto, reduced: onnx.ModelProto, feeds: Arrays) -> list[str]:
    """Those at which the error grows the most come first."""
    expected = _with_layers(model)(feeds)
    added = added_errors(layer_errors(expected, _with_layers(reduced, _PROPOSALS)(_given_proposals(feeds, expected))))
    return sorted(added, key=lambda name: -added[name])


def harm_by_layer(
    model: onnx.ModelProto,
    reduce: Callable[[str], onnx.ModelProto],
    names: Sequence[str],
    inputs: Sequence[Arrays],
    progress: Progress,
) -> dict[str, float]:
    """How far scores and boxes move when each layer alone is reduced, the worst first.

    Every run is given FP32's proposals. The measure is then smooth, and a few images tell it.
    """

    def run(variant: onnx.ModelProto, all_feeds: Sequence[Arrays], given: Sequence[str]) -> list[Arrays]:
        wanted = [*ENDS, *_PROPOSALS]
        expose(variant, wanted)
        feed(variant, given)
        session = open_session(variant)
        return [dict(zip(wanted, session.run(wanted, feeds), strict=True)) for feeds in all_feeds]

    expected = run(deepcopy(model), inputs, ())
    fed = list(map(_given_proposals, inputs, expected))
    harm = {
        name: sum(map(_distance, expected, run(reduce(name), fed, _PROPOSALS)))
        for name in tracked(names, len(names), "Finding the sensitive layers", progress)
    }
    return dict(sorted(harm.items(), key=lambda item: -item[1]))


def _distance(expected: Arrays, actual: Arrays) -> float:
    """Squared errors of both stages' scores, and of their boxes in proportion to those scores."""
    rows = expected[contract.PROPOSAL_COUNT].item()
    total = 0.0
    objectness = [(np.tanh(x[contract.OBJECTNESS][0] / 2) + 1) / 2 for x in (expected, actual)]
    shares = [class_scores(x[contract.CLASS_LOGITS][0, :rows]) for x in (expected, actual)]
    # The head corrects a proposal, so the RPN counts for less. The head's deltas are in tenths of a box.
    for (first, second), name, unit, weight in (
        (objectness, contract.DELTAS, 1, 0.1),
        (shares, contract.BOX_DELTAS, 0.1, 1),
    ):
        moves = np.square(_DELTA_WEIGHT * unit * (expected[name] - actual[name])[0, : len(first)]).mean(-1)
        total += weight * float((np.square(first - second) + first * moves).sum() / (first.sum() + 1))
    return total if np.isfinite(total) else np.inf
