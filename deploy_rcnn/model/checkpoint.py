"""A checkpoint is one safetensors file, with the model's description in its header."""

from pathlib import Path

import safetensors.torch
from torch import Tensor

from deploy_rcnn.description import METADATA_KEY, Description, parse_stored
from deploy_rcnn.errors import UserError, require_file
from deploy_rcnn.files import write_files
from deploy_rcnn.model.faster_rcnn import FasterRCNN, expected_state
from deploy_rcnn.model.openmp import cpu_threads
from deploy_rcnn.model.seeding import OwnGenerator


def save_checkpoint(model: FasterRCNN, path: Path) -> None:
    weights = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    write_files({path: safetensors.torch.save(weights, {METADATA_KEY: model.description.to_json()})})


def load_checkpoint(path: Path) -> FasterRCNN:
    """The model, on the CPU and ready for inference."""
    tensors, metadata = read_tensors(path)
    weights = {name: x for name, x in tensors.items() if " " not in name}  # the others are a run's state
    return with_weights(parse_stored(metadata.get(METADATA_KEY), Description, path), weights, path)


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    require_file(path)
    try:
        with safetensors.safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118 (no dict)
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"{path} is not a whole safetensors file ({error}). Copy it again.") from error


def with_weights(description: Description, weights: dict[str, Tensor], source: Path) -> FasterRCNN:
    shapes = {name: x.shape for name, x in expected_state(description).items()}
    if odd := shapes.items() ^ {name: x.shape for name, x in weights.items()}.items():
        raise UserError(f"The weights in {source} do not fit the model that it describes, first at {min(odd)[0]}.")
    with cpu_threads(), OwnGenerator():
        model = FasterRCNN(description)
        model.load_state_dict(weights)
    return model.eval()
