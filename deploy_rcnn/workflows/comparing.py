"""`parity`."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from deploy_rcnn.data import find_unlabelled, read_dataset
from deploy_rcnn.data.coco_results import read_results
from deploy_rcnn.detector import open_backend
from deploy_rcnn.errors import UserError, require_torch
from deploy_rcnn.files import PathLike, optional_path
from deploy_rcnn.import_hints import NO_HINTS, ImportHints
from deploy_rcnn.model_files import ENGINE, FOREIGN, check_hints, kind_of
from deploy_rcnn.preprocess import ImageSource
from deploy_rcnn.progress import Progress, silent
from deploy_rcnn.runtime.backend import Arrays, Backend
from deploy_rcnn.runtime.pipeline import infer, prepare_for
from deploy_rcnn.validate.parity import Comparison, Contender, compare
from deploy_rcnn.validate.recorded import compare_recorded

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Parity:
    verdict: str  # the worst among the comparisons
    comparisons: list[Comparison]
    import_verified: bool | None = None  # None if no model was trained in another framework


def parity(
    reference: PathLike,
    *candidates: PathLike,
    data: PathLike | Sequence[ImageSource],
    images: PathLike | None = None,
    stages: bool = False,
    device: str | None = None,
    hints: ImportHints = NO_HINTS,
    progress: Progress = silent,
) -> Parity:
    """Compare each candidate with the reference.

    Args:
        reference: a model, or a COCO results file. torchvision's weights run in torchvision's own model.
        data: a data set, a folder of images, or a list of images.
        stages: report each stage's error even on a pass.
        device: for checkpoints and ONNX files. An engine always takes the GPU.
    """
    if not candidates:
        raise UserError("Parity needs a candidate to compare with the reference.")
    first, paths = Path(reference), list(map(Path, candidates))
    recorded = first.suffix.lower() == ".json"
    check_hints(hints, *paths, *[first] * (not recorded))
    origins, real_framework = set(), recorded

    def open_ours(path: Path, stages: bool) -> Backend:
        backend = open_backend(path, None if kind_of(path) == ENGINE else device, stages, hints)
        origins.add(backend.description.imported_from)
        return backend

    others = [Contender(path, partial(open_ours, path)) for path in paths]
    if recorded:
        if not isinstance(data, PathLike):
            raise UserError(f"{first} refers to images by id, so it needs the data set that it was made for.")
        dataset = read_dataset(Path(data), optional_path(images))
        results = read_results(first, dataset)
        comparisons = [compare_recorded(first, results, dataset, other, progress) for other in others]
    else:
        sources = find_unlabelled(Path(data), optional_path(images)) if isinstance(data, PathLike) else data
        open_theirs = _real_torchvision(first, hints)
        real_framework = open_theirs is not None
        expected = Contender(first, open_theirs or partial(open_ours, first))
        comparisons = [compare(expected, other, sources, stages, progress) for other in others]

    verdict = min((comparison.verdict for comparison in comparisons), key=("fail", "inconclusive", "pass").index)
    framework = next(filter(None, origins), None)
    if framework and not real_framework:
        log.warning(
            "The import from %s is not verified: every side here runs our version of the model. To verify it, make "
            "the reference %sa COCO results file that %s wrote for the same --data.",
            framework,
            "the original weights, or " if framework == "torchvision" else "",
            framework,
        )
    return Parity(verdict, comparisons, real_framework and verdict == "pass" if framework else None)


def _real_torchvision(path: Path, hints: ImportHints) -> Callable[[bool], Backend] | None:
    if kind_of(path) != FOREIGN:
        return None
    require_torch(f"Reading {path}")
    from deploy_rcnn.importers.recognise import as_our_model, read_foreign
    from deploy_rcnn.importers.torchvision_backend import TorchvisionBackend

    foreign = read_foreign(path, hints)
    if foreign.framework != "torchvision":
        return None
    return partial(TorchvisionBackend, foreign, as_our_model(foreign, hints).description)


def read_stages(
    model: PathLike, image: ImageSource, *, device: str | None = None, hints: ImportHints = NO_HINTS
) -> Arrays:
    """Every named tensor of a model on one image, as a batch of one, in the pixels of the network's input."""
    check_hints(hints, Path(model))
    with open_backend(Path(model), device, stages=True, hints=hints) as backend:
        return infer(backend, [prepare_for(backend, image)])
