from types import SimpleNamespace

import pytest
import torch

from deploy_rcnn.config import Resize
from deploy_rcnn.preprocess import prepare
from tests.support import torchvision_models
from tests.support.pictures import picture


@pytest.fixture(scope="session")
def theirs(tmp_path_factory):
    """A small torchvision detector, its state dict in a file, and what it finds in one picture."""
    pixels, folder = prepare(picture(), Resize(150, 200)).pixels, tmp_path_factory.mktemp("torchvision")
    model = torchvision_models.make_small(pixels, min_size=150, max_size=200)
    torch.save(model.state_dict(), folder / "model.pth")
    picture().save(folder / "picture.png")
    found = torchvision_models.found_by(model, pixels)
    return SimpleNamespace(
        model=model, path=folder / "model.pth", pixels=pixels, found=found, image=folder / "picture.png"
    )
