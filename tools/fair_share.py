"""Training steps a second on idle cores and beside busy jobs, against a fair share. Run it on a quiet Linux machine.

python -m tools.fair_share [SECONDS_A_TURN]

Each busy job is one thread. Of N jobs, training among them, a fair share is 1/N of its speed on idle cores.
"""

import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import torch

from deploy_rcnn.data import read_dataset
from deploy_rcnn.data.shapes import write_shapes
from deploy_rcnn.description import Description
from deploy_rcnn.model import openmp
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.presets import PRESETS
from deploy_rcnn.threads import CORES, limit_threads
from deploy_rcnn.train import fitting
from deploy_rcnn.train.allocator import keeping_freed_memory
from deploy_rcnn.train.batches import Loader
from deploy_rcnn.train.learner import Learner, fastest_precision
from deploy_rcnn.train.settings import Settings
from deploy_rcnn.train.team import Team

IDLE_TURNS = 3
BUSY_JOB = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): sum(range(10**6))"  # it ends if this is killed


def training_step(folder: Path) -> Callable[[], None]:
    """Of `mobile`, with its loader, from random weights that hardly move: so every step is the same work."""
    write_shapes(folder, {"train": 64}, (256, 320))
    dataset = read_dataset(folder)
    preset, cpu = PRESETS["mobile"], torch.device("cpu")
    given = Settings(minutes=1, learning_rate=1e-9, backbone_learning_rate=1e-9)
    settings = fitting.fit(given, preset, dataset.samples, fitting.Machine("cpu", fastest_precision(cpu), 0, 1))
    config = fitting.config_of(settings, preset.config)
    learner = Learner(FasterRCNN(Description.numbered(config, len(dataset.classes))), settings, True, Team(cpu))
    batches = Loader(dataset.samples, config.resize, settings, 0, 1).from_step(0, pinned=False)
    return lambda: learner.step(next(batches), 1)


@contextmanager
def busy_jobs(count: int) -> Iterator[None]:
    with ExitStack() as jobs:
        for _ in range(count):
            job = jobs.enter_context(subprocess.Popen([sys.executable, "-c", BUSY_JOB, str(os.getpid())]))
            jobs.callback(job.kill)
        yield


def speed(step: Callable[[], None], seconds: float, threads: int, spin_control: bool = True) -> tuple[float, float]:
    """Steps a second, and CPU seconds a step."""
    for thread in threading.enumerate():
        if thread.name == openmp.SLEEPING_TEAM and not spin_control:
            thread.join()
    with limit_threads(threads), nullcontext() if spin_control else mock.patch.object(openmp.spin_control, "update"):
        for _ in range(2 if spin_control else 0):  # for it to notice the load
            step()
        began, cpu_began, steps = time.monotonic(), time.process_time(), 0
        while time.monotonic() - began < seconds:
            step()
            steps += 1
        return steps / (time.monotonic() - began), (time.process_time() - cpu_began) / steps


def main(seconds: float = 3) -> None:
    with TemporaryDirectory() as folder, keeping_freed_memory():
        step = training_step(Path(folder))
        for _ in range(40):  # oneDNN makes its kernels for each size of batch
            step()
        turns = [[speed(step, seconds, CORES, control)[0] for control in (False, True)] for _ in range(IDLE_TURNS)]
        plain, idle = map(statistics.median, zip(*turns, strict=True))
        print(f"Idle, {CORES} threads: {idle:.2f} steps a second; {idle / plain:.2f} of that with no spin control")
        for count in sorted({1, CORES, 2 * CORES}):
            ways = {"as it is": (CORES, True), "one thread": (1, True)}
            with busy_jobs(count):
                for name, way in (ways | ({"no spin control": (CORES, False)} if count == CORES else {})).items():
                    rate, cost = speed(step, seconds, *way)
                    share = rate / (idle / (count + 1))
                    print(f"Beside {count}, {name}: {rate:.2f} a second, {cost:.2f} CPU s each, {share:.2f} of a share")


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
