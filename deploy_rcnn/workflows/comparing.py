"""`parity`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from deploy_rcnn.data import Dataset, NoAnnotations, find_unlabelled, read_dataset
from deploy_rcnn.data.coco_results import read_results
from deploy_rcnn.detector import open_backend
from deploy_rcnn.errors import UserError, require_torch
from deploy_rcnn.files import PathLike, optional_path, write_files
from deploy_rcnn.import_hints import NO_HINTS, ImportHints
from deploy_rcnn.model_files import ENGINE, FOREIGN, ModelSource, check_hints, is_live, kind_of, path_of
from deploy_rcnn.outputs import check_output, is_ours
from deploy_rcnn.preprocess import ImageSource
from deploy_rcnn.progress import Progress, silent
from deploy_rcnn.runtime.backend import Arrays, Backend
from deploy_rcnn.runtime.pipeline import infer, prepare_for
from deploy_rcnn.validate import saved
from deploy_rcnn.validate.comparison import Comparison
from deploy_rcnn.validate.contenders import Contender
from deploy_rcnn.validate.parity import compare
from deploy_rcnn.validate.recorded import compare_recorded
from deploy_rcnn.validate.report import Findings, render
from deploy_rcnn.workflows.diagnosing import machine

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Parity:
    verdict: str  # the worst among the comparisons; "saved" if there are none
    comparisons: list[Comparison]
    import_verified: bool | None = None  # None if no model was trained in another framework


def parity(
    reference: ModelSource,
    *candidates: ModelSource,
    data: PathLike | Sequence[ImageSource] | None = None,
    images: PathLike | None = None,
    stages: bool = False,
    report: PathLike | None = None,
    save: PathLike | None = None,
    device: str | None = None,
    hints: ImportHints = NO_HINTS,
    force: bool = False,
    progress: Progress = silent,
) -> Parity:
    """Compare each candidate with the reference.

    Args:
        reference: a model, a file from `save`, or a COCO results file. Only a live torchvision model, or results that
            the framework wrote, can verify an import.
        data: a data set, a folder of images, or a list of images. A file from `save` brings its own.
        stages: report each stage's error even on a pass.
        report: an HTML page to write.
        save: a .npz file to store the reference's inputs and outputs in. It needs no candidate.
        device: for checkpoints and ONNX files. An engine always takes the GPU.
    """
    first = path_of(reference)
    paths = list(map(path_of, candidates))
    is_recorded, is_saved = (first.suffix.lower() == suffix for suffix in (".json", saved.SUFFIX))
    _check_request(first, paths, data, optional_path(report), optional_path(save))
    for output, suffix in ((report, ".html"), (save, saved.SUFFIX)):
        if output:
            check_output(Path(output), suffix, inputs=[first, *paths, data], force=force)
    check_hints(hints, *(candidates if is_recorded or is_saved else [reference, *candidates]))
    origins = set()
    real_framework = is_live(reference) or (is_recorded and not is_ours(first))

    def open_ours(model: ModelSource, stages: bool) -> Backend:
        backend = open_backend(model, None if kind_of(model) == ENGINE else device, stages, hints)
        origins.add(backend.description.imported_from)
        return backend

    def contender(model: ModelSource) -> Contender:
        return Contender(path_of(model), partial(open_ours, model), cheap_stages=kind_of(model) != ENGINE)

    others = list(map(contender, candidates))
    place = Path(data) if isinstance(data, PathLike) else None
    labels = _labels(place, optional_path(images)) if report and place and not is_recorded else None
    watchers = [Findings(labels) for _ in others]
    watched = list(zip(others, watchers if report else [None] * len(others), strict=True))
    if is_saved:
        comparisons = [saved.compare_saved(first, other, stages, progress, watch) for other, watch in watched]
    elif is_recorded:
        assert place
        dataset = read_dataset(place, optional_path(images))
        results = read_results(first, dataset)
        comparisons = [compare_recorded(first, results, dataset, other, progress) for other in others]
    else:
        sources: Any = find_unlabelled(place, optional_path(images)) if place else data
        own_hints = _for_live_reference(hints, candidates) if is_live(reference) else hints
        expected = _in_torchvision(reference, own_hints, sources) or contender(reference)
        if save:
            count = saved.save_reference(Path(save), expected, [*others, expected][0], sources, progress)
            log.info("Saved the reference's outputs on %d images in %s.", count, save)
        comparisons = [
            compare(expected, other, sources, stages or bool(report and other.cheap_stages), progress, watch)
            for other, watch in watched
        ]
    if not comparisons:
        return Parity("saved", [])

    verdict = min((comparison.verdict for comparison in comparisons), key=("fail", "inconclusive", "pass").index)
    if report:
        write_files({Path(report): render(verdict, list(zip(comparisons, watchers, strict=True)), machine())})
    framework = next(filter(None, origins), None)
    if not framework:
        return Parity(verdict, comparisons)
    if not real_framework:
        _warn_of_unverified_import(framework)
    return Parity(verdict, comparisons, import_verified=real_framework and verdict == "pass")


def _warn_of_unverified_import(framework: str) -> None:
    live = "the live model, from Python; or " if framework == "torchvision" else ""
    log.warning(
        f"The import from {framework} is not verified: every side here comes from our own reading of the model. To "
        f"verify it, make the reference {live}a COCO results file that {framework} wrote for the same --data."
    )


def _check_request(
    reference: Path, candidates: list[Path], data: object, report: Path | None, save: Path | None
) -> None:
    kind = reference.suffix.lower()
    if not candidates and (report or not save):
        raise UserError("Parity needs a candidate to compare with the reference.")
    if (data is None) != (kind == saved.SUFFIX):
        raise UserError(
            f"{reference} holds its own images: leave out --data." if data else "Parity needs images: give --data."
        )
    if kind == ".json" and not isinstance(data, PathLike):
        raise UserError(f"{reference} refers to images by id, so it needs the data set that it was made for.")
    if save and kind in (".json", saved.SUFFIX):
        raise UserError(f"--save needs a model as the reference, and {reference} is none.")


def _labels(data: Path, images: Path | None) -> Dataset | None:
    try:
        return read_dataset(data, images)
    except UserError as error:
        if not isinstance(error, NoAnnotations):
            log.warning("The report has no AP. %s", error)
        return None


def _for_live_reference(hints: ImportHints, candidates: Sequence[ModelSource]) -> ImportHints:
    """Options describe the candidates. Were the reference resized to suit them, a wrong one would be verified."""
    if any(kind_of(model) == FOREIGN and not is_live(model) for model in candidates):
        hints = ImportHints(classes=hints.classes, boxes_only=hints.boxes_only, min_size=hints.min_size)
    return replace(hints, min_size=0 if hints.min_size == 0 else None, max_size=None)


def _in_torchvision(model: ModelSource, hints: ImportHints, images: Sequence[ImageSource]) -> Contender | None:
    """A live model itself; or a file's weights in torchvision's modules, which shows only that they are converted."""
    if kind_of(model) != FOREIGN:
        return None
    path = path_of(model)
    require_torch(f"Reading {path}")
    from deploy_rcnn.importers.recognise import run_import
    from deploy_rcnn.importers.torchvision_backend import TorchvisionBackend, rebuild

    imported = run_import(path if isinstance(model, PathLike) else model, hints)
    if imported.foreign.framework != "torchvision":
        return None
    description = imported.model.description
    if imported.live:
        imported.live.check_inputs(images, description)
    theirs = imported.live.model if imported.live else rebuild(imported.foreign)
    return Contender(path, partial(TorchvisionBackend, theirs, description))


def read_stages(
    model: ModelSource, image: ImageSource, *, device: str | None = None, hints: ImportHints = NO_HINTS
) -> Arrays:
    """Every named tensor of a model on one image, as a batch of one, in the pixels of the network's input."""
    check_hints(hints, model)
    with open_backend(model, device, stages=True, hints=hints) as backend:
        return infer(backend, [prepare_for(backend, image)])
