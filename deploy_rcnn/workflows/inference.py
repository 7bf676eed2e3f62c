"""`predict` and `eval`."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from deploy_rcnn.data import log_problems, read_dataset
from deploy_rcnn.data.coco_results import as_results
from deploy_rcnn.detector import check_threshold, open_backend
from deploy_rcnn.errors import UserError
from deploy_rcnn.files import PathLike, check_output, optional_path
from deploy_rcnn.import_hints import NO_HINTS, ImportHints
from deploy_rcnn.model_files import check_hints, kind_of
from deploy_rcnn.predictions import drawings, tables
from deploy_rcnn.predictions.inputs import Picture, count_pictures, find_inputs, pictures_in
from deploy_rcnn.predictions.tables import Prediction
from deploy_rcnn.progress import Progress, silent, tracked
from deploy_rcnn.runtime.pipeline import try_to_detect
from deploy_rcnn.validate.metrics import Metrics, measure

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    split: str
    metrics: Metrics


def predict(model: PathLike, inputs: PathLike | Sequence[PathLike], **options: Any) -> list[Prediction]:
    """`stream_predictions`, all at once."""
    return list(stream_predictions(model, inputs, **options))


def stream_predictions(
    model: PathLike,
    inputs: PathLike | Sequence[PathLike],
    *,
    threshold: float = 0.5,
    output: PathLike | None = None,
    coco: PathLike | None = None,
    draw: PathLike | None = None,
    device: str | None = None,
    precision: str | None = None,
    hints: ImportHints = NO_HINTS,
    progress: Progress = silent,
) -> Iterator[Prediction]:
    """Find the objects in image files, folders, globs and videos, in flat memory.

    A file that cannot be read is logged, and the rest are done and written. Then `UserError` is raised.

    Args:
        output: a .json or .csv file for the detections from `threshold` up.
        coco: a .json file for COCO results, which are not cut at `threshold`.
        draw: a folder for each image or video with its boxes.
    """
    kind_of(Path(model))
    check_hints(hints, Path(model))
    check_threshold(threshold)
    table, results = optional_path(output), optional_path(coco)
    is_csv = table is not None and table.suffix.lower() == ".csv"
    for path, suffix in ((table, ".csv" if is_csv else ".json"), (results, ".json")):
        if path:
            check_output(path, suffix)
    if table and results and table.resolve() == results.resolve():
        raise UserError(f"--output and --coco are both {table}.")
    files = find_inputs([inputs] if isinstance(inputs, PathLike) else inputs)
    paths = drawings.drawing_paths(files, Path(draw)) if draw is not None and files else {}
    failures, done, full = list[UserError](), 0, 0
    with ExitStack() as stack:
        backend = stack.enter_context(open_backend(Path(model), device, hints=hints, precision=precision))
        add_row = add_result = None
        if table:
            add_row = stack.enter_context(
                tables.csv_file(table) if is_csv else tables.json_file(table, lambda x: [x.as_json()])
            )
        if results:
            add_result = stack.enter_context(tables.json_file(results, tables.coco_rows(files, backend.description)))
        add_drawing = stack.enter_context(drawings.drawn(paths))
        pictures = deque[Picture]()  # those that the pipeline has taken, and not yet answered

        def contents() -> Iterator[Any]:
            for picture in pictures_in(files):
                pictures.append(picture)
                yield picture.content

        for found in tracked(try_to_detect(backend, contents()), count_pictures(files), "Detecting", progress):
            picture = pictures.popleft()
            if isinstance(found, UserError):
                failures.append(UserError(str(found)))  # without its traceback, which holds pixels
                if len(files) > 1:
                    log.warning("%s", found)
                continue
            prediction = Prediction(picture.file, found.from_score(threshold), picture.frame)
            if add_result:
                add_result(replace(prediction, detections=found))
            if add_row:
                add_row(prediction)
            if paths:
                add_drawing(prediction, picture.content)  # type: ignore[arg-type]
            done, full = done + 1, full + prediction.detections.full
            yield prediction
        if failures and not done:  # raised in here, so that earlier outputs stay
            raise failures[0] if len(files) == 1 else UserError(f"None of the {len(files)} files can be read.")
    _report_full(full)
    if failures:
        raise UserError(
            f"{len(failures)} of the {len(files)} files could not be read, and the rest are done. {failures[0]}"
        )


def evaluate(
    model: PathLike,
    data: PathLike,
    *,
    split: str | None = None,
    images: PathLike | None = None,
    coco: PathLike | None = None,
    device: str | None = None,
    precision: str | None = None,
    hints: ImportHints = NO_HINTS,
    progress: Progress = silent,
) -> Evaluation:
    """COCO AP on a split: by default the test split, else validation, else everything.

    Args:
        coco: a .json file for COCO results, under the data set's own image and category ids.
    """
    kind_of(Path(model))
    check_hints(hints, Path(model))
    if coco:
        check_output(Path(coco), ".json")
        if Path(coco).is_file() and Path(coco).read_bytes()[:64].lstrip()[:1] != b"[":
            raise UserError(f"{coco} exists, and is no results file. Give --coco another name.")
    dataset = read_dataset(Path(data), optional_path(images))
    log_problems(dataset)
    split, samples = dataset.split_to_score(split)
    if coco and len({sample.image_id for sample in samples}) < len(samples):
        raise UserError(f"Two of these images of {data} have one id, so COCO results would be ambiguous. Give --split.")
    ids = dataset.split_ids.get(split) or dict(zip(dataset.classes, dataset.category_ids, strict=True))
    with ExitStack() as stack:
        backend = stack.enter_context(open_backend(Path(model), device, hints=hints, precision=precision))
        results = tables.json_file(Path(coco), lambda x, found: as_results(x.image_id, found, ids)) if coco else None
        metrics = measure(
            backend, samples, dataset.classes, progress, stack.enter_context(results) if results else None
        )
    _report_full(metrics.full_images)
    return Evaluation(split, metrics)


def _report_full(images: int) -> None:
    if images:
        log.warning(
            "%d of the images reached the model's limit on detections, and may hold more. "
            "`deploy-rcnn export --max-detections` raises it.",
            images,
        )
