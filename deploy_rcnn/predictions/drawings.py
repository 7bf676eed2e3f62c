"""Predictions as drawn images and videos."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from deploy_rcnn.drawing import image_bytes
from deploy_rcnn.errors import UserError
from deploy_rcnn.files import write_files
from deploy_rcnn.folders import IMAGE_SUFFIXES
from deploy_rcnn.outputs import MARK, check_replaceable, is_ours
from deploy_rcnn.predictions.inputs import is_video
from deploy_rcnn.predictions.tables import Prediction
from deploy_rcnn.preprocess import ImageSource
from deploy_rcnn.video import length_and_rate, video_writer


def without_drawings(files: list[Path], folder: Path) -> list[Path]:
    """A folder of drawings may lie within the folder of inputs, and a second run must not take them as more."""
    folder = folder.resolve()
    others = [file for file in files if not (file.resolve().is_relative_to(folder) and is_ours(file))]
    return others or files


def drawing_paths(files: Sequence[Path], folder: Path, force: bool = False) -> dict[Path, Path]:
    """The files' own names, below their common folder, so that no two drawings share one."""
    absolute = {file: file.parent.resolve() / file.name for file in files}
    common = os.path.commonpath([path.parent for path in absolute.values()])

    def named(path: Path) -> Path:
        kept = path.suffix.lower() in (*IMAGE_SUFFIXES, ".mp4")
        return path if kept else path.with_name(path.name + (".mp4" if is_video(path) else ".png"))

    drawings = {file: folder / named(path.relative_to(common)) for file, path in absolute.items()}
    check_replaceable(drawings.values(), files, force)
    if len(set(drawings.values())) < len(set(absolute.values())):
        raise UserError(f"Two drawings would be called {Counter(drawings.values()).most_common(1)[0][0]}.")
    return drawings


@contextmanager
def drawn(paths: dict[Path, Path]) -> Iterator[Callable[[Prediction, ImageSource], None]]:
    add_frame: Callable[[np.ndarray], None] | None = None
    with ExitStack() as video:

        def add(prediction: Prediction, source: ImageSource) -> None:
            nonlocal add_frame
            image = prediction.detections.draw(source)
            path = paths[prediction.image]
            if not prediction.frame:
                video.close()
            if prediction.frame is None:
                write_files({path: image_bytes(image, path) + MARK})
                return
            if prediction.frame == 0 or add_frame is None:
                add_frame = video.enter_context(
                    video_writer(path, length_and_rate(prediction.image)[1], image.size[::-1])
                )
            add_frame(np.asarray(image))

        yield add
