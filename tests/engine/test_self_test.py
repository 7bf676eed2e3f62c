"""`doctor --gpu`."""

import json
import subprocess
import sys

import pytest

from deploy_rcnn.engine.lowering import PLUGIN_FREE, lower
from deploy_rcnn.engine.plan import BuildFailed


def test_each_op_is_compared_and_a_wrong_or_refused_one_fails_alone(stand_in, command, monkeypatch):
    def spoil(model, lowering):
        node = model.graph.node[0]
        if (node.op_type, lowering) == ("SelectProposals", "plugins"):
            raise BuildFailed("no such plugin")
        if (node.op_type, lowering) == ("BatchedNms", "plugins"):
            next(x for x in node.attribute if x.name == "iou_threshold").f = 0.45
        if lowering == PLUGIN_FREE:
            model.CopyFrom(lower(model, lowering))

    monkeypatch.setattr("deploy_rcnn.engine.self_test.TIMED_RUNS", 1)
    stand_in.spoil = spoil
    result = command("doctor", "--gpu", "--json")
    checks = result.json["gpu"]["ops"]
    failed = [(check["op"], check["lowering"]) for check in checks if check["verdict"] != "pass"]
    assert (result.status, len(checks), failed) == (1, 9, [("proposal selection", "plugins"), ("NMS", "plugins")])
    assert (checks[0]["note"], checks[2]["largest_error"] > 1) == ("no such plugin", True)


@pytest.mark.slow
def test_with_no_pytorch_a_real_library_builds_every_op(toolchain):
    script = "import sys; sys.modules['torch'] = None; from deploy_rcnn.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "doctor", "--gpu", "--json"], stdout=subprocess.PIPE)
    verdicts = [x["verdict"] for x in json.loads(done.stdout)["gpu"]["ops"] if x["lowering"] == PLUGIN_FREE]
    assert (done.returncode, verdicts) == ((0, ["pass"] * 5) if toolchain.gpu else (3, ["inconclusive"] * 5))
