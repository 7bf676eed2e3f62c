"""`parity`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from deploy_rcnn.data import find_unlabelled
from deploy_rcnn.detector import ENGINE, kind_of, open_backend
from deploy_rcnn.errors import UserError
from deploy_rcnn.files import PathLike, optional_path
from deploy_rcnn.preprocess import ImageSource, prepare
from deploy_rcnn.progress import Progress, silent
from deploy_rcnn.runtime.backend import Arrays
from deploy_rcnn.runtime.pipeline import infer
from deploy_rcnn.validate.parity import Comparison, Contender, compare


@dataclass(frozen=True)
class Parity:
    verdict: str  # the worst among the comparisons
    comparisons: list[Comparison]


def parity(
    reference: PathLike,
    *candidates: PathLike,
    data: PathLike | Sequence[ImageSource],
    images: PathLike | None = None,
    stages: bool = False,
    device: str | None = None,
    progress: Progress = silent,
) -> Parity:
    """Compare each candidate with the reference.

    Args:
        data: a data set, a folder of images, or a list of images.
        stages: report each stage's error even on a pass.
        device: for checkpoints and ONNX files. An engine always takes the GPU.
    """
    if not candidates:
        raise UserError("Parity needs a candidate to compare with the reference.")

    def contender(model: PathLike) -> Contender:
        path = Path(model)
        return Contender(path, partial(open_backend, path, None if kind_of(path) == ENGINE else device))

    first, *others = map(contender, (reference, *candidates))
    sources = find_unlabelled(Path(data), optional_path(images)) if isinstance(data, PathLike) else data
    comparisons = [compare(first, other, sources, stages, progress) for other in others]
    verdicts = [comparison.verdict for comparison in comparisons]
    return Parity(min(verdicts, key=("fail", "inconclusive", "pass").index), comparisons)


def read_stages(model: PathLike, image: ImageSource, *, device: str | None = None) -> Arrays:
    """Every named tensor of a model on one image, as a batch of one, in the pixels of the network's input."""
    with open_backend(Path(model), device, stages=True) as backend:
        return infer(backend, [prepare(image, backend.description.config.resize, backend.input_sizes)])
