"""Reading video files, and writing them with each frame at its own time, through PyAV.

PyAV takes long to import, so it is imported where a video is opened.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from deploy_rcnn.errors import UserError, require_file
from deploy_rcnn.files import drafts_of, writing
from deploy_rcnn.outputs import MARK
from deploy_rcnn.threads import CORES, thread_limit

VIDEO_SUFFIXES = {
    ".3gp",
    ".avi",
    ".flv",
    ".m2ts",
    ".m4v",
    ".mkv",
    ".mov",
    ".mp4",
    ".mpeg",
    ".mpg",
    ".mts",
    ".webm",
    ".wmv",
}
DEFAULT_RATE = 30.0
MAX_THREADS = 16  # FFmpeg advises against more
MIN_MISSING_SECONDS = 0.05  # an audio codec's delay makes a whole file seem up to this much short
TICKS_A_SECOND = 60_000  # MPEG-4 allows up to 65,535, and this many suit every usual frame rate
QUANTISER = 3  # from 1, the best, to 31


@dataclass(frozen=True, eq=False)
class Frame:
    pixels: np.ndarray  # upright; uint8 RGB, or uint16 from a camera that records deep grey or RGB
    time: float  # in seconds from the start of the file, as a player shows it


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    """The container and its video stream."""
    import av

    require_file(path)
    # Older releases refuse a title that is not UTF-8, unless they are given an option that newer ones lack.
    lenient: dict[str, Any] = (
        {"metadata_errors": "ignore"} if hasattr(av.container.Container, "metadata_errors") else {}
    )
    try:
        with av.open(str(path.absolute()), **lenient) as container:
            stream = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise UserError(f"Cannot read the video {path}: it has no video stream in a known format.")
            yield container, stream
    except av.FFmpegError as error:
        raise UserError(f"Cannot read the video {path}: it is damaged or cut short ({error.strerror}).") from error


def _rate(stream: Any) -> float:
    """AVI counts in its mean the empty frames with which it pads gaps."""
    mean = None if stream.container.format.name == "avi" else stream.average_rate
    rate = float(mean or stream.guessed_rate or 0)
    return rate if 0 < rate < 1000 else DEFAULT_RATE


def _stated_frames(stream: Any) -> int:
    """0 where the header does not say."""
    if stream.container.format.name == "avi":
        return round(stream.frames * stream.time_base * _rate(stream))
    return stream.frames


def length_and_rate(path: Path) -> tuple[int, float]:
    """An estimate of the number of frames, 0 for an unreadable file, and the mean frames a second."""
    with suppress(UserError), _opened(path) as (container, stream):
        rate = _rate(stream)
        return _stated_frames(stream) or max(0, round((container.duration or 0) / 1e6 * rate)), rate
    return 0, DEFAULT_RATE


def timed_frames(path: Path) -> Iterator[Frame]:
    """A file that is damaged or cut short gives all the frames that it has, and then raises."""
    with _opened(path) as (container, stream):
        stream.codec_context.thread_type = "AUTO"
        stream.codec_context.thread_count = min(MAX_THREADS, thread_limit() or CORES)
        start, interval = (container.start_time or 0) / 1e6, 1 / _rate(stream)
        is_avi = container.format.name == "avi"  # whose times are those of decoding, and late by a fixed delay
        count, time = 0, -interval
        ends: dict[int, float] = defaultdict(float)  # of each stream so far, in seconds
        damaged_at = matrix = None
        for packet in container.demux():
            index = packet.stream.index
            if (ticks := packet.dts if packet.pts is None else packet.pts) is not None:
                ends[index] = max(ends[index], float((ticks + (packet.duration or 0)) * packet.time_base))
            frames, damaged = _decoded(packet) if index == stream.index else ([], False)
            if damaged and damaged_at is None:
                damaged_at = max(time, 0)
            for frame in frames:
                ticks = frame.dts if is_avi else frame.pts
                if matrix is None:
                    matrix = _display_matrix(frame)
                    start = float((ticks or 0) * stream.time_base) if is_avi else start
                time = time + interval if ticks is None else max(0.0, float(ticks * stream.time_base) - start)
                count += 1
                yield Frame(_upright(_pixels(frame), matrix), round(time, 6))
        missing = _missing_seconds(container, stream, ends)
        read = f"{count} of {stated}" if (stated := _stated_frames(stream)) > count else str(count)
    if not count:
        raise UserError(f"Cannot read the video {path}: none of its frames decodes.")
    if missing > max(MIN_MISSING_SECONDS, 1.5 * interval):
        raise UserError(f"The video {path} is cut short: it ends after {read} frames, {missing:.2f} s early.")
    if damaged_at is not None:
        raise UserError(f"The video {path} is damaged or cut short at about {damaged_at:.2f} s. It gave {read} frames.")


def _decoded(packet: Any) -> tuple[list[Any], bool]:
    """The frames that a packet completes, and whether it is damaged."""
    import av

    try:
        frames = packet.decode()
    except av.FFmpegError:
        return [], True
    return frames, packet.is_corrupt or any(frame.is_corrupt for frame in frames)


def _missing_seconds(container: Any, stream: Any, ends: dict[int, float]) -> float:
    """Between the last packet and the end that the header states. The formats not named here state none."""
    kind = container.format.name.split(",")[0]
    if kind == "avi" and stream.duration is not None:  # FFmpeg cuts the stated duration in step with the file's size
        return float((stream.frames - stream.duration) * stream.time_base)
    if kind == "mov" and stream.duration:
        return float(stream.duration * stream.time_base) - ends[stream.index]
    if kind in ("matroska", "flv") and container.duration:  # it is that of the longest stream, which may be the sound
        return (container.duration + min(0, container.start_time or 0)) / 1e6 - max(ends.values(), default=0)
    return 0.0


def _pixels(frame: Any) -> np.ndarray:
    """Deep grey and 16-bit RGB are measurements, which the model's value range scales. Deep YUV is made for display."""
    bits = frame.format.components[0].bits
    if bits > 8 and frame.format.name.startswith("gray"):
        return frame.to_ndarray(format="gray16le")
    return frame.to_ndarray(format="rgb48le" if bits == 16 and frame.format.is_rgb else "rgb24")


def _display_matrix(frame: Any) -> np.ndarray:
    """[2, 2]: a stored pixel at (x, y) is shown at (x, y) @ matrix. Phones record on their side, and say so here."""
    stored = frame.side_data.get("DISPLAYMATRIX")
    return np.eye(2) if stored is None else np.frombuffer(bytes(stored), np.int32).reshape(3, 3)[:2, :2].astype(float)


def _upright(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        pixels, matrix = pixels.swapaxes(0, 1), matrix[::-1]
    return np.ascontiguousarray(pixels[:: -1 if matrix[1, 1] < 0 else 1, :: -1 if matrix[0, 0] < 0 else 1])


@contextmanager
def video_writer(path: Path, rate: float, size: tuple[int, int]) -> Iterator[Callable[..., None]]:
    """A function that adds an RGB frame to an MP4 file of `size`, height first.

    It also takes the frame's time in seconds. Without one, frames follow each other at `rate`.
    """
    import av

    tick, interval, last = Fraction(1, TICKS_A_SECOND), round(TICKS_A_SECOND / rate), None

    @contextmanager
    def reporting() -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            raise UserError(f"Cannot write {path}: {error.strerror}.") from error

    def encode(frame: av.VideoFrame | None) -> None:
        with reporting():
            for packet in stream.encode(frame):
                packet.duration = interval  # it counts for the last frame, which lasts as long as the one before
                container.mux(packet)

    def add(pixels: np.ndarray, time: float | None = None) -> None:
        nonlocal last, interval
        following = 0 if last is None else last + interval
        wanted = following if time is None else round(time * TICKS_A_SECOND)
        frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
        frame.time_base = tick
        frame.pts = wanted if last is None or wanted > last else following  # joined recordings may jump back
        interval, last = interval if last is None else frame.pts - last, frame.pts
        encode(frame)

    with drafts_of(path) as (draft,):
        container = av.open(str(draft.absolute()), "w")
        try:
            stream: Any = container.add_stream("mpeg4", Fraction(rate).limit_denominator(1001))
            stream.codec_context.height, stream.codec_context.width = size
            stream.codec_context.thread_count = min(MAX_THREADS, thread_limit() or CORES)
            stream.time_base = stream.codec_context.time_base = tick
            stream.codec_context.options = {"qmin": str(QUANTISER), "qmax": str(QUANTISER)}
            yield add
            encode(None)
            with reporting():
                container.close()
        finally:
            with suppress(av.FFmpegError):
                container.close()
        with writing(path), draft.open("ab") as file:
            file.write(MARK)
