"""`Detector` on files that hold many pictures."""

import numpy as np
import pytest

from deploy_rcnn import Detector, UserError
from deploy_rcnn.video import timed_frames
from tests.support.pictures import picture
from tests.support.videos import EVEN, write_video


@pytest.mark.parametrize("kind", ["video", "pages", "bytes of pages", "folder"])
def test_one_file_streams_all_its_pictures_and_is_never_taken_for_its_first(trained, tmp_path, kind):
    pictures = [picture((96, 128), seed) for seed in range(4)]
    if kind == "video":
        given = str(write_video(tmp_path / "v.mp4", "mpeg4", EVEN[:4]))
        pictures = [frame.pixels for frame in timed_frames(tmp_path / "v.mp4")]
    elif kind == "folder":
        for number, each in enumerate(pictures):
            each.save((given := tmp_path) / f"{number}.png")
    else:
        pictures[0].save(given := tmp_path / "a.tif", save_all=True, append_images=pictures[1:])
        given = given if kind == "pages" else given.read_bytes()
    with Detector(trained.onnx, "cpu") as detector:
        for found, expected in zip(detector.stream(given), detector(pictures), strict=True):
            assert len(found)
            np.testing.assert_array_equal(found.boxes, expected.boxes)
        with pytest.raises(UserError, match="is a folder" if kind == "folder" else r"Detector\.stream"):
            detector(given)
