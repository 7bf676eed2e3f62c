"""What each command prints on stdout."""

from __future__ import annotations

import math
import shlex
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict, astuple
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from deploy_rcnn.cli.terminal import printable, printable_json, stdout
from deploy_rcnn.files import as_text

if TYPE_CHECKING:
    from deploy_rcnn.engine.checked_build import Attempt, Built
    from deploy_rcnn.import_hints import ImportHints
    from deploy_rcnn.predictions.tables import Prediction
    from deploy_rcnn.workflows.benchmarking import Benchmark
    from deploy_rcnn.workflows.bundling import Bundle
    from deploy_rcnn.workflows.checking_gpu import GpuCheck
    from deploy_rcnn.workflows.comparing import Parity
    from deploy_rcnn.workflows.diagnosing import Part
    from deploy_rcnn.workflows.evaluating import Evaluation
    from deploy_rcnn.workflows.inspecting import DataSummary
    from deploy_rcnn.workflows.optimizing import Optimized
    from deploy_rcnn.workflows.training import Demo, Run

_COLOURS = {"pass": "green", "fail": "red", "inconclusive": "yellow"}


def _write_json(text: bytes) -> None:
    sys.stdout.buffer.write(printable_json(text))


def show_json(document: Any) -> None:
    _write_json(msgspec.json.encode(_in_utf8(msgspec.to_builtins(document, enc_hook=str))) + b"\n")


def _in_utf8(value: Any) -> Any:
    """A file's name may be in any message, and need not be UTF-8."""
    if isinstance(value, dict):
        return {_in_utf8(key): _in_utf8(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_in_utf8, value))
    return as_text(value) if isinstance(value, str) else value


def _table(rows: Sequence[Sequence[object]]) -> None:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in cells)
    sys.stdout.writelines(f"  {line.rstrip()}\n" for line in lines)


def _next(*commands: Sequence[object]) -> None:
    stdout.print("Next:", style="bold")
    _table([[shlex.join(["deploy-rcnn", *map(str, words)])] for words in commands])


def _sizes(built: Built) -> str:
    sizes = ["{}x{}".format(*size) for size in built.input_sizes]
    if built.min_size:
        sizes[0] = "{}x{} to {}".format(*built.min_size, sizes[0])
    batch = f"{built.min_batch} to {built.batch}" if built.min_batch else built.batch
    return f"batch {batch}, input {' or '.join(sizes)}"


def show_data(summary: DataSummary) -> None:
    stdout.print(f"{summary.format}, with {len(summary.classes)} classes", style="bold")
    _table([("split", "images", "boxes", "with no box"), *((name, *astuple(x)) for name, x in summary.splits.items())])
    rows = [(name, x.boxes, " / ".join(map(str, x.sides))) for name, x in summary.per_class.items()]
    stdout.print()
    _table([("class", "boxes", "side in pixels: small / median / large"), *rows])
    stdout.print("Problems:" if summary.problems else "No problems.", style="bold")
    _table([[problem] for problem in summary.problems])


def _show_run(run: Run) -> None:
    rows = [(run.checkpoint, f"validation AP {run.validation.ap:.3f}, AP50 {run.validation.ap50:.3f}"), (run.onnx, "")]
    if run.engine:
        unchecked = "" if run.engine.check else "; not run, since there is no GPU"
        rows.append((run.engine.path, f"{run.engine.library}, {run.engine.lowering}{unchecked}"))
    stdout.print("\nMade:" if run.engine else "\nMade (no engine, since TensorRT cannot build here):", style="bold")
    _table(rows)
    stdout.print("Parity:", style="bold")
    show_parity(run.parity)


def show_training(run: Run, data: Path | None, images: Path | None) -> None:
    _show_run(run)
    if run.advice:  # which was given as a warning
        return
    _next(
        ["eval", run.model, data or "DATA", *(["--images", images] if images else [])],
        ["predict", run.model, "IMAGES", "--draw", run.onnx.parent / "drawn"],
        *([] if run.engine else [["build", run.onnx, "-o", run.onnx.with_suffix(".engine")]]),
    )


def show_demo(demo: Demo) -> None:
    _show_run(demo.run)
    metrics = demo.test.metrics
    stdout.print(f"On {metrics.images} images that it has not seen:", style="bold")
    _table([[f"AP {metrics.ap:.3f}, AP50 {metrics.ap50:.3f}; drawn in {demo.drawings}"]])
    _next(["train", "YOUR_DATA", "--out", "run"])


def show_export(checkpoint: Path, onnx: Path, hints: ImportHints) -> None:
    repeat = ["SAME_IMPORT_OPTIONS"] if hints.given() - {"classes"} else []
    stdout.print(f"Wrote {onnx} ({onnx.stat().st_size / 1e6:.1f} MB).")
    _next(["parity", checkpoint, onnx, "--data", "IMAGES", *repeat], ["build", onnx, "-o", onnx.with_suffix(".engine")])
    stdout.print("For trtexec or ONNX Runtime's TensorRT provider, use the graph from `build --lower-only` instead.")


def _show_attempts(built: Built) -> None:
    def outcome(attempt: Attempt) -> str:
        if attempt.precision != built.precision and not attempt.failure:
            return "timed for comparison"
        return f"failed: {attempt.failure}" if attempt.failure else "kept" if attempt.lowering == built.lowering else ""

    times = [f"{attempt.milliseconds:.2f}" if attempt.milliseconds else "" for attempt in built.attempts]
    rows = [(x.lowering, x.precision, took, outcome(x)) for x, took in zip(built.attempts, times, strict=True)]
    _table([("tried", "precision", "ms a call", ""), *rows])


def show_build(built: Built) -> None:
    if built.check:
        _show_attempts(built)
    stdout.print(
        f"Wrote {built.path}: {built.library or 'lowered'}, {built.precision}, {built.lowering}, {_sizes(built)}."
    )
    if built.check:
        stdout.print(f"Check: {built.check.verdict}. {built.check.summary}", style=_COLOURS[built.check.verdict])
    elif built.library:
        stdout.print(
            "It has not been run, since there is no such GPU here. On one, check it with `deploy-rcnn parity`."
        )
    elif built.lowering == "plugins":
        stdout.print("TensorRT parses this graph only in a Python process that has imported rcnn_plugins.registry.")


def show_optimized(result: Optimized) -> None:
    def change(drop: float | None) -> str:
        return "" if drop is None else f"{0 - drop:+.2f}"

    rows: list[tuple] = [("model", "ms", "speed", "AP", "confirmed", "")]
    for trial in sorted(result.trials, key=lambda trial: -trial.milliseconds):
        speed = f"{result.trials[0].milliseconds / trial.milliseconds:.1f}x"
        changes = change(trial.ap_drop), change(trial.confirmed_drop)
        rows.append((trial, f"{trial.milliseconds:.1f}", speed, *changes, "chosen" if trial.chosen else ""))
    _table(rows)
    stdout.print(f"On {result.hardware}. AP is {result.chosen_by}, and confirmed {result.confirmed_by}.")
    stdout.print(f"Wrote {result.path} and {result.plot}.")


def show_bundle(bundle: Bundle) -> None:
    stdout.print(f"Wrote {bundle.folder}. There, with TRITON_IMAGE set to the server's container image:")
    steps = {"serve_onnx": "serve the ONNX file", "build": "build the plan", "serve_plan": "serve the plan"}
    rows = [(steps[name], command) for name, command in bundle.commands.items()]
    _table([*rows, ("ask it", "python client.py IMAGE")])


def show_predictions(predictions: Iterable[Prediction], as_json: bool, written: Sequence[Path]) -> None:
    """As they come. Where they go to files, only a count is printed."""
    from deploy_rcnn.predictions.tables import JsonList

    document = JsonList(_write_json)
    count = 0
    try:
        for prediction in predictions:
            count += 1
            if as_json:
                document.extend([prediction.as_json()])
            elif not written:
                frame = "" if prediction.frame is None else f", frame {prediction.frame}"
                sys.stdout.write(f"{printable(prediction.image)}{frame}: {len(prediction.detections)} found\n")
                _table([(name, f"{score:.2f}", [round(x) for x in box]) for box, score, name in prediction.rows()])
    finally:
        document.end(even_if_empty=False)
    if written and not as_json:
        stdout.print(f"Wrote {' and '.join(map(str, written))}, for {count} images.")


def show_evaluation(evaluation: Evaluation, as_json: bool) -> None:
    metrics = evaluation.metrics
    if as_json:
        show_json({"split": evaluation.split, **asdict(metrics)})
        return
    stdout.print(f"Split '{evaluation.split}', {metrics.images} images")
    stdout.print(f"AP {metrics.ap:.3f}   AP50 {metrics.ap50:.3f}   AP75 {metrics.ap75:.3f}", style="bold")
    _table([(name, f"{ap:.3f}") for name, ap in metrics.per_class.items()])
    stdout.print("By size: " + ", ".join(f"{name} {ap:.3f}" for name, ap in metrics.by_size.items()))
    stdout.print(
        f"Suggested threshold {math.floor(1000 * metrics.threshold) / 1000}: precision {metrics.precision:.3f} and "
        f"recall {metrics.recall:.3f}, at IoU 0.5."
    )


def show_parity(parity: Parity) -> None:
    for each in parity.comparisons:
        stdout.print(f"  {each.verdict}: {each.candidate} against {each.reference}", style=_COLOURS[each.verdict])
        stdout.print(f"  {each.summary}")
        if each.stages:
            rows = [
                (s.stage, f"{s.error:.1e}", f"{s.tolerance:.0e}", "" if s.agrees else "differs") for s in each.stages
            ]
            _table([("stage", "error", "allowed", ""), *rows])


def show_benchmarks(results: list[Benchmark]) -> None:
    for result in results:
        timing = result.timing
        stdout.print(f"{result.model}: {timing.images_per_second:.1f} images a second", style="bold")
        stdout.print(
            f"  {timing.precision}, batch {timing.batch}, input {timing.input_size[0]}x{timing.input_size[1]}, "
            f"{timing.detections:.0f} detections an image, {timing.calls} calls, on {timing.hardware}"
        )
        parts = {**timing.parts, "whole call": timing.latency}
        rows = [(name, f"{x.median_ms:8.2f}", f"{x.p99_ms:8.2f}") for name, x in parts.items()]
        _table([("ms", "  median", "     p99"), *rows])


def show_doctor(parts: list[Part]) -> None:
    def row(part: Part) -> tuple[str, ...]:
        note = part.allows if part.found else f"would allow {part.allows}: {part.remedy}"
        return part.name, part.found or "missing", f"CUDA {part.cuda}" if part.cuda else "", note

    _table([row(part) for part in parts])
    for part in (part for part in parts if part.problem):
        stdout.print(f"{part.problem}. To fix it:", style="yellow")
        _table([[part.remedy]])


def show_gpu_check(check: GpuCheck) -> None:
    def number(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    stdout.print(f"The detection ops on {check.library}, against ONNX Runtime on the CPU:", style="bold")
    rows = [
        (x.op, x.lowering, x.verdict, number(x.largest_error, ".1e"), number(x.milliseconds, ".3f"), x.note)
        for x in check.ops
    ]
    _table([("op", "lowering", "result", "error", "ms", ""), *rows])
    stdout.print(f"Check: {check.verdict}.", style=_COLOURS[check.verdict])
