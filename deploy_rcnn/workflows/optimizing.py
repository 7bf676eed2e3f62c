"""`optimize`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

from deploy_rcnn import plots
from deploy_rcnn.engine.toolchain import find_toolchain
from deploy_rcnn.errors import UserError
from deploy_rcnn.files import PathLike, optional_path, write_files
from deploy_rcnn.import_hints import NO_HINTS, ImportHints
from deploy_rcnn.model_files import ENGINE, ONNX, ModelSource, check_hints, load_model
from deploy_rcnn.outputs import MARK, check_output, check_replaceable
from deploy_rcnn.precision.gate import Gate, interval, read_two_parts
from deploy_rcnn.precision.reduction import check_request
from deploy_rcnn.progress import Progress, silent, step
from deploy_rcnn.runtime.backend import Backend
from deploy_rcnn.runtime.engine_file import read_engine
from deploy_rcnn.runtime.onnx_runtime import OnnxBackend
from deploy_rcnn.runtime.tensorrt import TensorRTBackend
from deploy_rcnn.search.trials import Search, Trial
from deploy_rcnn.validate.benchmark import hardware_name
from deploy_rcnn.workflows.building import build

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Optimized:
    path: Path
    plot: Path
    hardware: str
    chosen_by: str  # what the drops are measured against
    confirmed_by: str
    trials: list[Trial]  # the first is the model as it was


def optimize(
    model: ModelSource,
    output: PathLike,
    *,
    data: PathLike,
    max_ap_drop: float = 1.0,
    images: PathLike | None = None,
    device: str | None = None,
    hints: ImportHints = NO_HINTS,
    force: bool = False,
    progress: Progress = silent,
) -> Optimized:
    """Write the fastest form of a checkpoint that loses at most `max_ap_drop` points, and a plot of all that was tried.

    An `output` that ends in .onnx is timed on ONNX Runtime. One that ends in .engine is timed on TensorRT, and its ONNX
    file is written beside it.
    """
    output = Path(output)
    is_engine = output.suffix.lower() == ENGINE
    plot = output.with_name(f"{output.name}.png")
    source = output.with_name(f"{output.name}{ONNX}") if is_engine else output
    check_output(output, ONNX, ENGINE, inputs=[model, data], force=force)
    check_replaceable([plot, source], [model, data], force)
    check_request(None, max_ap_drop)
    check_hints(hints, model)
    if is_engine and (device == "cpu" or not find_toolchain().gpu):
        raise UserError("Timing engines needs a GPU. Name an .onnx file to optimize for this machine's CPU.")
    loaded = load_model(model, hints)
    choosing, confirming = read_two_parts(Path(data), loaded.description.classes, optional_path(images))
    from deploy_rcnn.search.structure import leaner_models, resizable

    @contextmanager
    def open_candidate(candidate: onnx.ModelProto) -> Iterator[Backend]:
        if not is_engine:
            with OnnxBackend(candidate, device) as backend:
                yield backend
            return
        with TemporaryDirectory() as folder:
            write_files({(source := Path(folder, "model.onnx")): candidate.SerializeToString()})
            built = build(source, source.with_suffix(ENGINE), data=choosing.scored, max_ap_drop=100, progress=progress)
            with TensorRTBackend(read_engine(built.path)) as engine:
                yield engine

    with step("Exporting", progress):
        original = resizable(loaded)
    with OnnxBackend(original, device) as reference:
        gate, last_gate = (Gate.open(reference, part, progress) for part in (choosing, confirming))
    search = Search(open_candidate, choosing, gate, max_ap_drop, progress)
    search.try_out(original, drop=0.0)
    for lean in leaner_models(loaded, lambda backend: gate.drop(backend, progress), max_ap_drop):
        if (graph := original if lean is loaded else resizable(lean)) is not original:
            search.try_out(graph)
        search.try_smaller_inputs(graph)
    on_onnx_runtime = ["fp16"] if reference.gpu else ["int8"]
    search.try_precisions(["fp16", "int8"] if is_engine else on_onnx_runtime)
    winner = search.confirm(last_gate)
    trials = [trial for trial, _ in search.tried]

    write_files({source: winner.SerializeToString(), plot: plots.speed_and_accuracy(trials, max_ap_drop) + MARK})
    if is_engine:
        build(source, output, data=choosing.scored, max_ap_drop=100, force=force, progress=progress)
    gpu = find_toolchain().gpu if is_engine else reference.gpu
    return Optimized(
        output, plot, hardware_name(str(gpu) if gpu else None), str(gate), _confirmed_by(last_gate, trials), trials
    )


def _confirmed_by(gate: Gate, trials: list[Trial]) -> str:
    (winner,) = (trial for trial in trials if trial.chosen)
    if winner is trials[0]:
        return str(gate)
    failed = sum(trial.confirmed_drop is not None for trial in trials) - 1
    note = f"; {failed} faster failed there first, so the real loss may be a little larger" if failed else ""
    return f"{gate} ({interval(0 - (winner.confirmed_drop or 0), winner.confirmed_margin)}{note})"
