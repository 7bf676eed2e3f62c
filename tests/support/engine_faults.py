"""Faults to plant in a stand-in engine. They are in a module of their own so that a child process can import them."""

import os
import resource

from deploy_rcnn.engine.plan import BuildFailed
from tests.support.models import change_weight


def damage(model):
    change_weight(model, "box_head.deltas.bias", lambda bias: bias + 0.5)


def spoil_plugins(fault, model, lowering):
    if lowering != "plugins":
        return
    if fault == "refused":
        raise BuildFailed("no such plugin")
    if fault == "abort":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.write(1, b"illegal address")
        os.abort()
    damage(model)
