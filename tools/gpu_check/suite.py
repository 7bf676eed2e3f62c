"""The tests that have something to show on a GPU."""

from collections import Counter
from collections.abc import Iterator
from importlib.metadata import distributions
from typing import Any

import pytest

from tools.gpu_check.setting import Row, Setting

PACKAGES = ("torch", "triton", "tensorrt", "onnxruntime", "nvidia-cudnn")
MARKS = "gpu or tensorrt or kernels"


def tests(setting: Setting) -> Iterator[Row]:
    yield {"versions": {x.name: x.version for x in distributions() if x.name.startswith(PACKAGES)}}
    outcomes: Counter[str] = Counter()
    failures = {}

    class Tally:
        def pytest_runtest_logreport(self, report: Any) -> None:
            outcomes[report.outcome] += report.when == "call" or not report.passed
            if report.failed:
                failures[report.nodeid] = report.longreprtext[-2000:]

    files = [] if setting.on_gpu else ["tests/ops/test_roi_align.py::test_half_pixel_convention"]
    status = pytest.main(["-q", "--tb=short", "-m", MARKS, *files], [Tally()])
    yield {**outcomes, "failures": failures}
    if status:
        raise SystemExit(status)
