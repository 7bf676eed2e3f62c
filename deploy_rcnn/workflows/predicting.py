"""`predict`."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from deploy_rcnn.description import Description
from deploy_rcnn.detections import Detections
from deploy_rcnn.detector import check_threshold, open_backend, warn_of_full_images
from deploy_rcnn.errors import UserError
from deploy_rcnn.files import PathLike, optional_path
from deploy_rcnn.import_hints import NO_HINTS, ImportHints
from deploy_rcnn.model_files import ModelSource, check_hints
from deploy_rcnn.outputs import check_output
from deploy_rcnn.predictions import drawings, tables
from deploy_rcnn.predictions.inputs import Picture, count_pictures, find_inputs, pictures_in
from deploy_rcnn.predictions.tables import Prediction
from deploy_rcnn.progress import Progress, silent, tracked
from deploy_rcnn.runtime.backend import Backend
from deploy_rcnn.runtime.pipeline import try_to_detect

log = logging.getLogger(__name__)


def predict(model: ModelSource, inputs: PathLike | Sequence[PathLike], **options: Any) -> list[Prediction]:
    """`stream_predictions`, all at once."""
    return list(stream_predictions(model, inputs, **options))


def stream_predictions(
    model: ModelSource,
    inputs: PathLike | Sequence[PathLike],
    *,
    threshold: float = 0.5,
    output: PathLike | None = None,
    coco: PathLike | None = None,
    draw: PathLike | None = None,
    device: str | None = None,
    precision: str | None = None,
    hints: ImportHints = NO_HINTS,
    force: bool = False,
    progress: Progress = silent,
) -> Iterator[Prediction]:
    """Find the objects in image files, folders, globs and videos, in flat memory.

    A file that cannot be read is logged, and the rest are done and written. Then `UserError` is raised.

    Args:
        output: a .json or .csv file for the detections from `threshold` up.
        coco: a .json file for COCO results, which are not cut at `threshold`.
        draw: a folder for each image or video with its boxes.
    """
    check_hints(hints, model)
    check_threshold(threshold)
    table, results = optional_path(output), optional_path(coco)
    _check_outputs(table, results, model, force)
    files = find_inputs([inputs] if isinstance(inputs, PathLike) else inputs)
    files = files if draw is None else drawings.without_drawings(files, Path(draw))
    drawing_paths = drawings.drawing_paths(files, Path(draw), force) if draw is not None and files else {}

    failures: list[str] = []  # not the errors themselves, whose tracebacks hold pixels
    done = full_images = 0
    with (
        open_backend(model, device, hints=hints, precision=precision) as backend,
        _tables(table, results, files, backend.description) as add_rows,
        drawings.drawn(drawing_paths) as add_drawing,
    ):
        for picture, found in tracked(_detected(backend, files), count_pictures(files), "Detecting", progress):
            if isinstance(found, UserError):
                failures.append(str(found))
                if len(files) > 1:
                    log.warning("%s", found)
                continue
            prediction = Prediction(picture.file, found.from_score(threshold), picture.frame, picture.time)
            add_rows(prediction, found)
            if drawing_paths:
                add_drawing(prediction, picture.content)  # type: ignore[arg-type]
            done += 1
            full_images += prediction.detections.full
            yield prediction
        if failures and not done:  # raised in here, so that earlier outputs stay
            raise UserError(failures[0] if len(files) == 1 else f"None of the {len(files)} files can be read.")
    warn_of_full_images(full_images)
    if failures:
        raise UserError(
            f"{len(failures)} of the {len(files)} files could not be read, and the rest are done. {failures[0]}"
        )


def _check_outputs(table: Path | None, results: Path | None, model: ModelSource, force: bool) -> None:
    if table:
        check_output(table, ".json", ".csv", inputs=[model], force=force)
    if results:
        check_output(results, ".json", inputs=[model], force=force)
    if table and results and table.resolve() == results.resolve():
        raise UserError(f"--output and --coco are both {table}.")


def _detected(backend: Backend, files: list[Path]) -> Iterator[tuple[Picture, Detections | UserError]]:
    waiting = deque[Picture]()  # those that the pipeline has taken, and not yet answered

    def contents() -> Iterator[Any]:
        for picture in pictures_in(files):
            waiting.append(picture)
            yield picture.content

    return ((waiting.popleft(), found) for found in try_to_detect(backend, contents()))


@contextmanager
def _tables(
    table: Path | None, results: Path | None, files: list[Path], description: Description
) -> Iterator[Callable[[Prediction, Detections], None]]:
    """A function that adds a prediction to `table`, and the same image's uncut detections to `results`."""
    with ExitStack() as stack:
        add_row = add_result = None
        if table:
            add_row = stack.enter_context(tables.table_file(table))
        if results:
            add_result = stack.enter_context(tables.json_file(results, tables.coco_rows(files, description)))

        def add(prediction: Prediction, uncut: Detections) -> None:
            if add_row:
                add_row(prediction)
            if add_result:
                add_result(replace(prediction, detections=uncut))

        yield add
