"""A model becomes a backend, and a backend a detector."""

import logging
from collections.abc import Iterable, Iterator
from typing import overload

from deploy_rcnn.decoding import Encoded
from deploy_rcnn.detections import Detections
from deploy_rcnn.errors import UserError
from deploy_rcnn.import_hints import NO_HINTS, ImportHints
from deploy_rcnn.model_files import ENGINE, ONNX, ModelSource, check_hints, kind_of, load_model, path_of
from deploy_rcnn.predictions.inputs import images_to_stream
from deploy_rcnn.preprocess import ImageSource
from deploy_rcnn.runtime.backend import Backend
from deploy_rcnn.runtime.pipeline import detect
from deploy_rcnn.threads import limit_threads

log = logging.getLogger(__name__)


def open_backend(
    source: ModelSource,
    device: str | None = None,
    stages: bool = False,
    hints: ImportHints = NO_HINTS,
    precision: str | None = None,
) -> Backend:
    """Each runtime is imported only for its own kind of file. With no `device`, a usable GPU is taken."""
    kind, path = kind_of(source), path_of(source)
    if kind not in (ONNX, ENGINE):
        model = load_model(source, hints)
        from deploy_rcnn.model.cuda_graphs import open_model

        return open_model(model, device, stages, precision or "fp32")
    if precision:
        raise UserError(f"{path} has its precision written into it. `export` and `build` take --precision.")
    if device not in (None, "cuda") and (kind, device) != (ONNX, "cpu"):
        raise UserError(f"{path} cannot run on '{device}'. An ONNX file takes cpu or cuda, and an engine cuda.")
    if kind == ONNX:
        from deploy_rcnn.runtime.onnx_runtime import OnnxBackend

        return OnnxBackend(path, device, stages)
    from deploy_rcnn.runtime.engine_file import read_engine
    from deploy_rcnn.runtime.tensorrt import TensorRTBackend

    if stages:
        from deploy_rcnn.engine.twin import Twin

        return Twin(read_engine(path))
    return TensorRTBackend(read_engine(path))


def check_threshold(threshold: float) -> None:
    if not 0 <= threshold <= 1:
        raise UserError(f"The threshold must be from 0 to 1, not {threshold}.")


def warn_of_full_images(images: int) -> None:
    if images:
        log.warning(
            "%d of the images reached the model's limit on detections, and may hold more. "
            "`deploy-rcnn export --max-detections` raises it.",
            images,
        )


class Detector:
    """Finds objects with a checkpoint, an ONNX file, an engine or a live torchvision model. Threads may share one.

        found = Detector("model.engine")("street.jpg")
        found.boxes, found.scores, found.labels, found.names

    Args:
        device: "cpu" or "cuda". By default, a GPU if one is usable.
        threshold: the lowest score to return. By default, all that the model keeps.
        hints: for another framework's checkpoint, what its file does not say.
        precision: for a checkpoint, "fp16" or "bf16" in place of "fp32". Boxes and scores are FP32 in each.
        threads: how many CPU threads decode, and how many compute. By default, one a core.
    """

    def __init__(
        self,
        model: ModelSource,
        device: str | None = None,
        threshold: float | None = None,
        hints: ImportHints = NO_HINTS,
        precision: str | None = None,
        threads: int | None = None,
    ) -> None:
        check_threshold(threshold or 0)
        check_hints(hints, model)
        self.threshold = threshold
        with limit_threads(threads):
            self._backend: Backend | None = open_backend(model, device, hints=hints, precision=precision)
        self.classes = self._backend.description.classes

    @overload
    def __call__(self, images: ImageSource) -> Detections: ...
    @overload
    def __call__(self, images: list | tuple) -> list[Detections]: ...
    def __call__(self, images: ImageSource | list | tuple) -> Detections | list[Detections]:
        """Takes a path, a file's bytes, a PIL image or an RGB array. A list or a [B, H, W, 3] array gives a list."""
        several = isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4
        return list(self.stream(images)) if several else self([images])[0]  # type: ignore[arg-type]

    def stream(self, images: Iterable[ImageSource] | Encoded) -> Iterator[Detections]:
        """One result at a time: for each of many images, or for all in one video, TIFF, folder or glob."""
        if (backend := self._backend) is None:
            raise UserError("This detector is closed.")
        return (found.from_score(self.threshold or 0) for found in detect(backend, images_to_stream(images)))

    def close(self) -> None:
        """Free the model, and its GPU memory."""
        backend = self._backend
        self._backend = None
        if backend is not None:
            backend.close()

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
