"""Timing a backend, from image files to detections."""

import platform
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from deploy_rcnn.config import Size
from deploy_rcnn.preprocess import ImageSource
from deploy_rcnn.progress import Progress, silent
from deploy_rcnn.runtime.backend import Backend
from deploy_rcnn.runtime.pipeline import detect, finish, padded, prepare_for
from deploy_rcnn.threads import CORES, thread_limit

WARM_UP_CALLS, MIN_CALLS = 2, 5
PARTS = ("preprocess", "copy", "network", "postprocess")


@dataclass(frozen=True)
class Latency:
    median_ms: float
    p99_ms: float

    @classmethod
    def of(cls, seconds: Sequence[float] | np.ndarray) -> "Latency":
        return cls(*(1000 * float(value) for value in np.percentile(seconds, [50, 99])))


@dataclass(frozen=True)
class Timing:
    hardware: str
    precision: str
    batch: int
    input_size: Size
    calls: int  # that were timed
    detections: float  # an image; the detection ops take longer the more there is to find
    latency: Latency  # of one batch, with one part after another
    parts: dict[str, Latency]
    images_per_second: float  # through the pipeline, where the parts overlap


def hardware_name(gpu: str | None = None) -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    cpu = f"{min(CORES, thread_limit() or CORES)} cores of {name}"
    return f"{gpu} with {cpu}" if gpu else cpu


def benchmark(backend: Backend, images: Sequence[ImageSource], seconds: float, progress: Progress = silent) -> Timing:
    """Spend about `seconds` on latency, and as many calls on throughput. The images share one input size."""
    upcoming = cycle(images)
    rows: list[tuple[float, ...]] = []
    found: list[int] = []

    def call() -> tuple[float, ...]:
        started = time.perf_counter()
        batch = [prepare_for(backend, image) for image in islice(upcoming, backend.batch_size)]
        prepared = time.perf_counter()
        outputs, network = backend.timed_infer(*padded(batch))
        returned = time.perf_counter()
        found.extend(map(len, finish(backend, batch, outputs)))
        return prepared - started, returned - prepared - network, network, time.perf_counter() - returned

    for _ in range(WARM_UP_CALLS):
        call()
    started = time.perf_counter()
    while (spent := time.perf_counter() - started) < seconds or len(rows) < MIN_CALLS:
        progress("Timing", min(0.99, 0.01 + spent / seconds / 2))
        rows.append(call())
    count = len(rows) * backend.batch_size
    started = time.perf_counter()
    for _ in detect(backend, islice(upcoming, count)):
        pass
    rate = count / (time.perf_counter() - started)
    progress("Timing", 1)
    return Timing(
        hardware_name(backend.gpu),
        backend.description.precision,
        backend.batch_size,
        prepare_for(backend, images[0]).input_size,
        len(rows),
        float(np.mean(found)),
        Latency.of(np.sum(rows, 1)),
        dict(zip(PARTS, map(Latency.of, np.transpose(rows)), strict=True)),
        rate,
    )
