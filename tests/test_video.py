"""Timestamps, rotation and damage, on files that PyAV's own encoders write."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest

from deploy_rcnn import UserError
from deploy_rcnn.video import timed_frames, video_writer
from tests.support.videos import EVEN, FRAMES, VARYING, write_video

KINDS = [(".mkv", "libx264"), (".mp4", "libx264"), (".mov", "mpeg4"), (".webm", "libvpx-vp9"), (".avi", "mpeg4")]


def read_until_error(path):
    frames = []
    with pytest.raises(UserError) as error:
        frames.extend(timed_frames(path))
    return frames, str(error.value)


@pytest.mark.parametrize(("suffix", "codec"), KINDS)
@pytest.mark.parametrize(("times", "sound"), [(EVEN, 0), (VARYING, 0), (EVEN, 5)], ids=["even", "varying", "sound"])
def test_an_intact_video_is_read_whole_at_its_own_times(tmp_path, suffix, codec, times, sound):
    frames = list(timed_frames(write_video(tmp_path / f"v{suffix}", codec, times, sound)))
    np.testing.assert_allclose([frame.time for frame in frames], times, atol=0.025 if sound else 0.001)
    assert np.abs(frames[41].pixels.astype(int) - FRAMES[41]).mean() < 8


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [(".avi", "libx264"), (".mts", "libx264"), (".mpg", "mpeg2video"), (".wmv", "wmv2"), (".flv", "libx264")],
)
def test_other_containers_are_read_whole_and_in_order(tmp_path, suffix, codec):
    frames = list(timed_frames(write_video(tmp_path / f"v{suffix}", codec, EVEN)))
    np.testing.assert_allclose([frame.time for frame in frames], EVEN, atol=0.001)


@pytest.mark.parametrize(("suffix", "codec"), [*KINDS, (".flv", "libx264"), (".wmv", "wmv2")])
@pytest.mark.parametrize("share", [0.6, 0.92])
@pytest.mark.parametrize("times", [EVEN, VARYING], ids=["even", "varying"])
def test_a_video_that_is_cut_short_gives_its_frames_and_is_named(tmp_path, suffix, codec, share, times):
    whole = (path := write_video(tmp_path / f"v{suffix}", codec, times)).read_bytes()
    path.write_bytes(whole[: int(share * len(whole))])
    frames, message = read_until_error(path)
    assert 15 < len(frames) < 60
    assert "cut short" in message


@pytest.mark.parametrize(("suffix", "codec"), KINDS[:3])
def test_damage_in_the_middle_is_named_and_the_frames_after_it_are_read(tmp_path, suffix, codec):
    content = bytearray((path := write_video(tmp_path / f"v{suffix}", codec, EVEN)).read_bytes())
    content[len(content) // 2 : len(content) // 2 + 1500] = bytes(1500)
    path.write_bytes(content)
    frames, message = read_until_error(path)
    assert (frames[-1].time, "damaged" in message) == (pytest.approx(EVEN[-1]), True)


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((0, 1, -1, 0), lambda x: np.rot90(x, -1)),  # a phone held upright
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, -1), lambda x: np.rot90(x, 2)),
        ((-1, 0, 0, 1), np.fliplr),
    ],
)
def test_frames_are_turned_as_a_player_turns_them(tmp_path, matrix, shown):
    def packed(a, b, c, d):
        return struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)

    stored = list(timed_frames(path := write_video(tmp_path / "v.mp4", "libx264", EVEN[:3])))
    before, track = path.read_bytes().split(b"tkhd")
    path.write_bytes(before + b"tkhd" + track.replace(packed(1, 0, 0, 1), packed(*matrix), 1))
    np.testing.assert_array_equal([x.pixels for x in timed_frames(path)], [shown(x.pixels) for x in stored])


@pytest.mark.parametrize("deep", [True, False], ids=["thermal", "bt709"])
def test_a_thermal_video_keeps_its_values_and_an_hd_one_its_colours(tmp_path, deep):
    with av.open(str(tmp_path / "v.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 25, width=16, height=16, pix_fmt="gray16le" if deep else "yuv444p")
        if deep:
            frame = av.VideoFrame.from_ndarray(
                expected := np.arange(29000, 29256, dtype="u2").reshape(16, 16), "gray16le"
            )
        else:
            stream.codec_context.colorspace, expected = 1, np.full((16, 16, 3), (0, 255, 0))
            green = np.full((16, 16, 3), (173, 42, 26), "u1")  # in BT.709
            frame = av.VideoFrame.from_ndarray(green.transpose(2, 0, 1).copy(), "yuv444p")
        frame.pts, frame.time_base = 0, Fraction(1, 25)
        container.mux(stream.encode(frame) + stream.encode())
    (found,) = timed_frames(tmp_path / "v.mkv")
    np.testing.assert_allclose(found.pixels, expected, atol=0 if deep else 2)


def test_a_title_in_latin_1_does_not_stop_a_video(tmp_path):
    path = write_video(tmp_path / "v.avi", "mpeg4", EVEN[:3])
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"Caf\xe9"))
    assert len(list(timed_frames(path))) == 3


def test_frames_of_an_odd_size_are_written_at_their_times_even_if_the_clock_jumps_back(tmp_path):
    with video_writer(tmp_path / "v.mp4", 10, (33, 47)) as add:
        for time in (0, 3, 3.04, 1):
            add(FRAMES[0][:33, :47], time)
    frames = list(timed_frames(tmp_path / "v.mp4"))
    assert [(x.time, x.pixels.shape) for x in frames] == [(time, (33, 47, 3)) for time in (0, 3, 3.04, 3.08)]
