import numpy as np
from PIL import Image

from deploy_rcnn.config import Resize
from deploy_rcnn.data import Sample
from deploy_rcnn.train.batches import augment


def test_boxes_follow_their_pixels_on_a_turned_photograph(tmp_path):
    upright, exif = np.zeros((300, 200, 3), np.uint8), Image.Exif()
    upright[40:120, 30:90], exif[0x0112] = 255, 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "a.jpg", exif=exif)
    sample = Sample(
        tmp_path / "a.jpg", (300, 200), np.array([[30.0, 40, 90, 120]]), np.array([2]), np.array([False]), None
    )
    lefts = []
    for seed in range(20):
        pixels, (box,), labels = augment(sample, Resize(128, 256), np.random.default_rng(seed))
        rows, columns = (pixels[..., 0] > 127).nonzero()
        np.testing.assert_allclose(box, [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=0.75)
        assert labels.tolist() == [2]
        lefts.append(box[0] / pixels.shape[1])
    assert min(lefts) < 0.2 < 0.5 < max(lefts)
