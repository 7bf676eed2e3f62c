"""Reading and writing video files, through OpenCV."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from deploy_rcnn.errors import UserError, require_file
from deploy_rcnn.files import drafts_of, writing
from deploy_rcnn.outputs import MARK

VIDEO_SUFFIXES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv"}
WHOLE_SHARE = 0.9  # of the frames that a file states; with a varying frame rate that number is an estimate


def _opencv() -> Any:
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # it would print over our own message
    os.environ.setdefault("OPENCV_LOG_LEVEL", "ERROR")
    import cv2

    return cv2


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    require_file(path)
    capture = (cv2 := _opencv()).VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG)
    try:
        yield capture
    finally:
        capture.release()


def length_and_rate(path: Path) -> tuple[int, float]:
    """The frames that the file states, and the frames a second."""
    with _opened(path) as capture:
        frames = capture.get(_opencv().CAP_PROP_FRAME_COUNT)
        rate = capture.get(_opencv().CAP_PROP_FPS)
    return max(0, int(frames)), rate if 0 < rate < 1000 else 30.0


def read_frames(path: Path) -> Iterator[np.ndarray]:
    """Upright, in RGB. A file that is cut short gives what it has, and then raises."""
    cv2 = _opencv()
    count = 0
    stated = length_and_rate(path)[0]
    with _opened(path) as capture:
        while (frame := capture.read()[1]) is not None:
            count += 1
            yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
    if not count:
        raise UserError(f"Cannot read the video {path}.")
    if count < int(WHOLE_SHARE * stated):
        raise UserError(f"Cannot read the video {path}: it ends after {count} of {stated} frames.")


@contextmanager
def video_writer(path: Path, rate: float, size: tuple[int, int]) -> Iterator[Callable[[np.ndarray], None]]:
    """A function that adds an RGB frame of `size`, height first, to an MP4 file."""
    cv2, count = _opencv(), 0
    with drafts_of(path) as (draft,):
        writer = cv2.VideoWriter(str(draft.absolute()), cv2.VideoWriter.fourcc(*"mp4v"), rate, size[::-1])

        def add(frame: np.ndarray) -> None:
            nonlocal count
            count += 1
            writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))

        try:
            yield add
        finally:
            writer.release()
        if not draft.exists() or length_and_rate(draft)[0] != count:  # OpenCV reports no error itself
            raise UserError(f"Cannot write {path}. Is the disk full?")
        with writing(path), draft.open("ab") as file:
            file.write(MARK)
