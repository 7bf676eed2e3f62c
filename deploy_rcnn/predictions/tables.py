"""Predictions as JSON, CSV and COCO results, written as they come."""

import csv
import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from deploy_rcnn.data.coco_results import as_results
from deploy_rcnn.description import Description
from deploy_rcnn.detections import Detections
from deploy_rcnn.files import as_text, drafts_of, writing
from deploy_rcnn.outputs import CSV_HEADER

Write = Callable[[bytes], object]


@dataclass(frozen=True)
class Prediction:
    image: Path  # or a video
    detections: Detections
    frame: int | None = None  # of a video, or the page of a file that has several, from 0
    time: float | None = None  # of a video's frame, in seconds

    def rows(self) -> Iterator[tuple[list[float], float, str]]:
        found = self.detections
        return zip(found.boxes.tolist(), found.scores.tolist(), found.names.tolist(), strict=True)

    def as_json(self) -> dict[str, Any]:
        detections = [{"box": box, "score": score, "label": name} for box, score, name in self.rows()]
        place = {name: value for name, value in (("frame", self.frame), ("time", self.time)) if value is not None}
        return {"image": as_text(self.image), **place, "detections": detections, "full": self.detections.full}


class JsonList:
    """Nothing is written before the first item, or the end."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self._before = b"["

    def extend(self, items: Iterable[Any]) -> None:
        for item in items:
            self._write(self._before + msgspec.json.encode(item))
            self._before = b",\n"

    def end(self, even_if_empty: bool = True) -> None:
        if self._before != b"[":
            self._write(b"]\n")
        elif even_if_empty:
            self._write(b"[]\n")


@contextmanager
def streamed(path: Path) -> Iterator[Write]:
    with drafts_of(path) as (draft,):
        with writing(path):
            file = draft.open("wb")

        def write(content: bytes) -> None:
            with writing(path):
                file.write(content)

        try:
            yield write
        finally:
            with writing(path):
                file.close()


@contextmanager
def json_file(path: Path, items_of: Callable[..., Iterable[Any]]) -> Iterator[Callable[..., None]]:
    with streamed(path) as write:
        document = JsonList(write)
        yield lambda *arguments: document.extend(items_of(*arguments))
        document.end()


@contextmanager
def csv_file(path: Path) -> Iterator[Callable[[Prediction], None]]:
    """A row a detection."""
    with streamed(path) as write:

        def add(prediction: Prediction) -> None:
            text = io.StringIO()
            place = (_inert(as_text(prediction.image)), prediction.frame)
            csv.writer(text).writerows(
                (*place, _inert(name), f"{score:.5f}", *(f"{x:.2f}" for x in box))
                for box, score, name in prediction.rows()
            )
            write(text.getvalue().encode())

        write(CSV_HEADER + b"\r\n")
        yield add


def table_file(path: Path) -> AbstractContextManager[Callable[[Prediction], None]]:
    return csv_file(path) if path.suffix.lower() == ".csv" else json_file(path, lambda x: [x.as_json()])


def _inert(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text


def coco_rows(files: Sequence[Path], description: Description) -> Callable[[Prediction], list]:
    """An image's id is its name, a number if it is one, as in COCO itself; or its path, where two would share one."""

    def by_name(file: Path) -> int | str:
        return int(file.stem) if file.stem.isdecimal() and len(file.stem) < 19 else as_text(file.stem)

    counts = Counter(map(by_name, set(files)))
    ids = dict(zip(description.classes, description.category_ids, strict=True))

    def rows(prediction: Prediction) -> list:
        name = by_name(prediction.image) if counts[by_name(prediction.image)] == 1 else as_text(prediction.image)
        image_id = name if prediction.frame is None else f"{name}#{prediction.frame}"
        return as_results(image_id, prediction.detections, ids)

    return rows
