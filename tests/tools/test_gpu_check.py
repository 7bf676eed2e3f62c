import json

import pytest

from deploy_rcnn.ops import kernels
from deploy_rcnn.runtime.cuda import find_gpu
from tools.gpu_check import __main__ as gpu_check
from tools.gpu_check import engines
from tools.gpu_check.setting import this_machine

pytestmark = pytest.mark.skipif(find_gpu() is not None, reason="a rehearsal is for a machine with no GPU")


@pytest.mark.slow
def test_the_rehearsal_runs_every_part_and_judges_none(tmp_path):
    status = gpu_check.main(["--output", str(tmp_path / "r.json"), "--minutes", "60"])
    report = json.loads((tmp_path / "r.json").read_text())
    statuses = {name: part["status"] for name, part in report["parts"].items()}
    assert statuses == dict.fromkeys(gpu_check.PARTS, "done") | {"engines": "skipped"}
    assert (status, report["rehearsal"], '"met"' in json.dumps(report)) == (0, True, False)
    _, crops, *passes = report["parts"]["ops"]["rows"]
    assert crops["largest_difference"] < 0.01
    assert all(row["kept"][0] == row["kept"][1] > 0 for row in passes)


def test_a_part_that_runs_out_of_time_is_reported_and_the_rest_goes_on(tmp_path):
    assert gpu_check.main(["ops", "folder", "--output", str(tmp_path / "r.json"), "--minutes", "0.005"]) == 1
    parts = json.loads((tmp_path / "r.json").read_text())["parts"]
    assert [part["status"] for part in parts.values()] == ["out of time"] * 2


@pytest.mark.slow
def test_the_engines_part_runs_on_the_stand_in(stand_in, monkeypatch):
    monkeypatch.setattr(engines, "find_toolchain", stand_in.toolchain)
    monkeypatch.setattr("tools.gpu_check.setting.find_gpu", lambda: None)
    with this_machine() as setting, kernels.chosen("cpu", False):  # as beside a GPU: an export traces no kernel
        rows = list(engines.engines(setting))
    assert [row.get("parity") for row in rows] == ["pass"] * 4 + [None] * 7
