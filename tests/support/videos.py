from fractions import Fraction

import av
import numpy as np

from tests.support.pictures import picture

FRAMES = [np.asarray(picture((48, 64), seed)) for seed in range(60)]
EVEN = [number / 25 for number in range(60)]
VARYING = [*EVEN[:30], *(1.2 + 0.12 * number for number in range(30))]


def write_video(path, codec, times, sound=0):
    """`FRAMES` at `times`, with `sound` seconds of silence. An MP4's index comes first, so a cut one still opens."""
    options = {"movflags": "faststart"} if path.suffix in (".mp4", ".mov") else {}
    with av.open(str(path), "w", options=options) as container:
        video = container.add_stream(codec, 25, width=64, height=48, bit_rate=400_000, gop_size=12, thread_count=1)
        video.codec_context.options = {"deadline": "realtime", "cpu-used": "8"} if "vpx" in codec else {}
        if sound:
            name = {".webm": "libopus", ".avi": "pcm_s16le"}.get(path.suffix, "aac")
            audio = container.add_stream(name, 48000, layout="mono")
        for pixels, time in zip(FRAMES, times, strict=False):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = round(25 * time), Fraction(1, 25)
            container.mux(video.encode(frame))
        container.mux(video.encode())
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 48000 * sound), np.int16), layout="mono")
            silence.sample_rate, silence.pts = 48000, 0
            container.mux(audio.encode(silence) + audio.encode())
    return path
