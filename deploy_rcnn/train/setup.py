"""What a run decides from its data before the first step."""

import logging

from deploy_rcnn.model.faster_rcnn import FasterRCNN

log = logging.getLogger(__name__)


def inherit(model: FasterRCNN, trained: FasterRCNN) -> None:
    """Take a trained model's weights. A class of the same name keeps its outputs, and a new class starts afresh."""
    state, fresh = trained.state_dict(), model.state_dict()
    old, new = trained.description.classes, model.description.classes
    pairs = [(row, old.index(name)) for row, name in enumerate(new) if name in old]
    for layer, rows, width in (("logits", [*pairs, (len(new), len(old))], 1), ("deltas", pairs, 4)):
        for name in (f"box_head.{layer}.weight", f"box_head.{layer}.bias"):
            for ours, theirs in rows if pairs else ():  # with no class in common, the old background means nothing
                fresh[name][ours * width : (ours + 1) * width] = state[name][theirs * width : (theirs + 1) * width]
            state[name] = fresh[name]
    model.load_state_dict(state)
    log.info("%d of the %d classes are known to the model that training starts from.", len(pairs), len(new))
