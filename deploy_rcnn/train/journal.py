"""A run's record: metrics.csv, TensorBoard's events where that is installed, and the plots."""

import csv
import io
from collections.abc import Sequence
from dataclasses import asdict, astuple, fields
from importlib.util import find_spec
from pathlib import Path

from deploy_rcnn import plots
from deploy_rcnn.data import Sample
from deploy_rcnn.drawing import contact_sheet, image_bytes
from deploy_rcnn.files import write_files
from deploy_rcnn.folders import spread
from deploy_rcnn.runtime.backend import Backend
from deploy_rcnn.runtime.pipeline import detect
from deploy_rcnn.train.state import Entry
from deploy_rcnn.validate.metrics import Metrics

DRAWN_IMAGES = 12


class Journal:
    def __init__(self, folder: Path, history: list[Entry]) -> None:
        self.folder = folder
        self.history = history
        self._board = None
        if find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(folder / "tensorboard", purge_step=history[-1].step + 1 if history else 0)

    def add(self, entry: Entry) -> None:
        self.history.append(entry)
        text = io.StringIO()
        rows = ([x if x is None or isinstance(x, int) else f"{x:.6g}" for x in astuple(row)] for row in self.history)
        csv.writer(text, lineterminator="\n").writerows([[item.name for item in fields(Entry)], *rows])
        write_files({self.folder / "metrics.csv": text.getvalue().encode()})
        for name, value in asdict(entry).items():
            if self._board and value is not None and name not in ("step", "epoch", "seconds"):
                self._board.add_scalar(name, value, entry.step)

    def close(self) -> None:
        if self._board:
            self._board.close()


def write_plots(
    folder: Path, history: Sequence[Entry], best: Metrics, backend: Backend, samples: Sequence[Sample]
) -> None:
    def over_epochs(y_label: str, *names: str) -> bytes:
        points = {
            name: [(x.epoch, getattr(x, name)) for x in history if getattr(x, name) is not None] for name in names
        }
        return plots.lines("epoch", y_label, points)

    images = [sample.image for sample in spread(samples, DRAWN_IMAGES)]
    results = zip(images, detect(backend, images), strict=True)
    sheet = contact_sheet([(image, found.from_score(best.threshold)) for image, found in results])
    files = {
        "losses.png": over_epochs("loss", *(item.name for item in fields(Entry) if item.name.endswith("_loss"))),
        "ap.png": over_epochs("on the validation images", "ap", "ap50"),
        "precision-recall.png": plots.lines("recall", "precision, at IoU 0.5", {"all classes": best.curve}),
        "detections.jpg": image_bytes(sheet, Path("detections.jpg")),
    }
    write_files({folder / "plots" / name: content for name, content in files.items()})
