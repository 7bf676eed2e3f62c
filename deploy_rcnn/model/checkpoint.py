"""A checkpoint is one safetensors file, with the model's description in its header."""

from pathlib import Path

import safetensors.torch

from deploy_rcnn.description import METADATA_KEY, Description, parse_stored
from deploy_rcnn.errors import UserError, require_file
from deploy_rcnn.files import write_files
from deploy_rcnn.model.faster_rcnn import FasterRCNN


def save_checkpoint(model: FasterRCNN, path: Path) -> None:
    weights = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    write_files({path: safetensors.torch.save(weights, {METADATA_KEY: model.description.to_json()})})


def load_checkpoint(path: Path) -> FasterRCNN:
    """The model, on the CPU and ready for inference."""
    require_file(path)
    try:
        with safetensors.safe_open(path, "pt") as file:
            description = parse_stored((file.metadata() or {}).get(METADATA_KEY), Description, path)
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"{path} is not a whole safetensors file ({error}). Copy it again.") from error
    model = FasterRCNN(description)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise UserError(f"The weights in {path} do not fit the model that it describes. {error}") from error
    return model.eval()
