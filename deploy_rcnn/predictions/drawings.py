"""Predictions as drawn images and videos."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, TiffImagePlugin

from deploy_rcnn.decoding import count_pages
from deploy_rcnn.drawing import image_bytes
from deploy_rcnn.errors import UserError
from deploy_rcnn.files import drafts_of, write_files, writing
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
        if is_video(path):
            usual, kept = ".mp4", {".mp4"}
        else:
            usual, kept = (".tif", {".tif", ".tiff"}) if count_pages(path) > 1 else (".png", IMAGE_SUFFIXES)
        return path if path.suffix.lower() in kept else path.with_name(path.name + usual)

    drawings = {file: folder / named(path).relative_to(common) for file, path in absolute.items()}
    check_replaceable(drawings.values(), files, force)
    if len(set(drawings.values())) < len(set(absolute.values())):
        raise UserError(f"Two drawings would be called {Counter(drawings.values()).most_common(1)[0][0]}.")
    return drawings


@contextmanager
def drawn(paths: dict[Path, Path]) -> Iterator[Callable[[Prediction, ImageSource], None]]:
    add_frame: Callable[[np.ndarray, float | None], None] | None = None
    with ExitStack() as unfinished:

        def add(prediction: Prediction, source: ImageSource) -> None:
            nonlocal add_frame
            image = prediction.detections.draw(source)
            path = paths[prediction.image]
            if not prediction.frame:
                unfinished.close()
                add_frame = None
            if prediction.frame is None:
                write_files({path: image_bytes(image, path) + MARK})
                return
            if add_frame is None and is_video(prediction.image):
                rate = length_and_rate(prediction.image)[1]
                add_frame = unfinished.enter_context(video_writer(path, rate, image.size[::-1]))
            elif add_frame is None:
                add_frame = unfinished.enter_context(_pages_writer(path))
            add_frame(np.asarray(image), prediction.time)

        yield add


@contextmanager
def _pages_writer(path: Path) -> Iterator[Callable[[np.ndarray, float | None], None]]:
    """A function that adds a page to a TIFF. As a video's, it takes a time, which a page does not have."""
    with drafts_of(path) as (draft,):

        def add(pixels: np.ndarray, time: float | None) -> None:
            with writing(path):
                Image.fromarray(pixels).save(pages, "TIFF", compression="tiff_adobe_deflate")
                pages.newFrame()

        with writing(path):
            file = draft.open("w+b", buffering=0)
        with file:
            pages = TiffImagePlugin.AppendingTiffWriter(file)
            yield add
            with writing(path):
                file.seek(0, os.SEEK_END)
                file.write(MARK)
