"""`doctor --gpu`."""

from dataclasses import dataclass

from deploy_rcnn.engine.self_test import OpCheck, check_ops
from deploy_rcnn.engine.toolchain import find_toolchain
from deploy_rcnn.progress import Progress, silent


@dataclass(frozen=True)
class GpuCheck:
    library: str
    verdict: str  # pass, fail, or inconclusive with no GPU
    ops: list[OpCheck]


def check_gpu(progress: Progress = silent) -> GpuCheck:
    """Build each detection op in each lowering, run it, and compare it with ONNX Runtime. It needs no PyTorch."""
    toolchain = find_toolchain()
    checks = check_ops(toolchain, progress)
    verdicts = {check.verdict for check in checks}
    return GpuCheck(str(toolchain), next(x for x in ("fail", "inconclusive", "pass") if x in verdicts), checks)
