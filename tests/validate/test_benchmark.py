from types import SimpleNamespace

import pytest

from deploy_rcnn import workflows
from deploy_rcnn.detector import open_backend
from deploy_rcnn.validate import benchmark


def test_bench_times_any_artefacts(trained, stand_in, tmp_path, command):
    engine = workflows.build(trained.onnx, tmp_path / "m.engine", batch=2).path
    words = ["bench", trained.checkpoint, trained.onnx, engine, "--seconds", 0.05, "--device", "cpu"]
    results = command(*words, "--data", trained.data, "--precision", "fp16", "--json").json
    timings = [result["timing"] for result in results]
    assert [(x["precision"], x["batch"]) for x in timings] == [("fp16", 1), ("fp32", 1), ("fp32", 2)]
    assert ["Stand-in" in x["hardware"] for x in timings] == [False, False, True]
    assert all(x["input_size"] == [128, 192] and x["detections"] > 1 for x in timings)
    assert "postprocess" in command(*words).out
    assert "built for a batch of 2" in command("bench", engine, "--batch", 3).err


def test_the_parts_are_told_apart_and_the_warm_up_is_left_out(trained, monkeypatch):
    clock, backend, costs = (
        [0.0],
        open_backend(trained.onnx, "cpu"),
        iter([50, 50, *[0.004] * 49, 0.104, *[0.004] * 999]),
    )

    def slowed(function, seconds):
        def run(*arguments):
            clock[0] += seconds
            return function(*arguments)

        return run

    def timed_infer(*inputs):
        clock[0] += (network := next(costs)) + 0.002
        return backend.infer(*inputs), network

    backend.timed_infer = timed_infer
    monkeypatch.setattr(benchmark, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    for name, seconds in (("prepare_for", 0.003), ("finish", 0.001), ("detect", 0.25)):
        monkeypatch.setattr(benchmark, name, slowed(getattr(benchmark, name), seconds))
    timing = benchmark.benchmark(backend, trained.images, 0.55)
    assert [part.median_ms for part in timing.parts.values()] == pytest.approx([3, 2, 4, 1])
    assert (timing.calls, timing.latency.median_ms, timing.images_per_second) == pytest.approx((50, 10, 200))
    assert timing.latency.p99_ms == pytest.approx(61)  # between the two slowest calls
