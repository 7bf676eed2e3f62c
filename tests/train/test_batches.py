from itertools import islice

import numpy as np
import torch
from PIL import Image

from deploy_rcnn.config import Resize
from deploy_rcnn.data import Sample, read_dataset
from deploy_rcnn.train.batches import Loader
from deploy_rcnn.train.settings import Settings

SETTINGS = Settings(batch_size=1, zoom=1.25, colour=0.1, mirror=True, flip=True)


def test_boxes_follow_their_pixels_on_a_turned_photograph(tmp_path):
    upright, exif = np.zeros((300, 200, 3), np.uint8), Image.Exif()
    upright[40:120, 30:90], exif[0x0112] = 200, 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "a.jpg", exif=exif)
    sample = Sample(
        tmp_path / "a.jpg", (300, 200), np.array([[30.0, 40, 90, 120]]), np.array([2]), np.array([False]), None
    )
    corners = set()
    for batch in islice(Loader([sample], Resize(128, 256), SETTINGS).from_step(0), 30):
        ((box,),), (rows, columns) = batch.truth.boxes.numpy(), (batch.images[0, ..., 0] > 100).numpy().nonzero()
        np.testing.assert_allclose(box, [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=0.75)
        assert batch.truth.labels.tolist() == [[2]]
        corners.add(tuple(box[1::-1] > 0.4 * batch.image_sizes[0].numpy()))
    assert len(corners) == 4


def test_processes_share_out_each_epoch_and_can_start_at_any_step(trained):
    samples, settings = read_dataset(trained.data / "val").samples[:13], Settings(batch_size=2, zoom=1.25, mirror=True)
    loaders = [Loader(samples, Resize(64, 128), settings, rank, 2) for rank in range(2)]
    first, second = (list(islice(loader.from_step(0), 7)) for loader in loaders)
    files = [file for batch in first[:4] + second[:4] for file in batch.files]
    assert (len(files), set(files)) == (14, {sample.image for sample in samples})  # neither is left with no image
    assert torch.equal(next(loaders[1].from_step(6)).images, second[6].images)


def test_an_image_that_is_cut_short_is_named_and_training_goes_on(trained, tmp_path, caplog):
    (tmp_path / "a.jpg").write_bytes(trained.images[0].read_bytes()[:900])
    sample = Sample(
        tmp_path / "a.jpg", (240, 320), np.array([[1.0, 2, 30, 40]]), np.array([0]), np.array([False]), None
    )
    assert next(Loader([sample], Resize(64, 128), SETTINGS).from_step(0)).truth.labels.tolist() == [[-1]]
    assert "a.jpg" in caplog.text
