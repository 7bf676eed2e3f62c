"""A run's `last.safetensors`: all that it needs to go on."""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import safetensors.torch
from torch import Tensor

from deploy_rcnn.description import FORMAT_VERSION, METADATA_KEY, Description, parse_stored
from deploy_rcnn.files import write_files
from deploy_rcnn.model.checkpoint import read_tensors, with_weights
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.train.learner import Learner
from deploy_rcnn.validate.metrics import Metrics

RUN_KEY = "deploy_rcnn_run"


@dataclass(frozen=True)
class Entry:
    """A row of metrics.csv. The losses are means since the row before."""

    step: int
    epoch: float
    seconds: float
    learning_rate: float
    objectness_loss: float
    proposal_loss: float
    class_loss: float
    box_loss: float
    ap: float | None = None
    ap50: float | None = None


@dataclass
class Standing:
    model: Description
    pretrained: bool
    data_sha256: str  # of the training images' names and boxes
    step: int = 0
    done: float = 0.0
    last_validated: float = 0.0
    seconds: float = 0.0
    best: Metrics | None = None
    history: list[Entry] = field(default_factory=list)
    format_version: int = FORMAT_VERSION


def save_state(path: Path, learner: Learner, standing: Standing) -> None:
    """It is also a checkpoint of the latest averaged weights."""
    tensors = {f"model {name}": x for name, x in learner.model.state_dict().items()} | learner.state()
    tensors = {name.removeprefix("averaged "): x.detach().cpu().contiguous() for name, x in tensors.items()}
    metadata = {RUN_KEY: msgspec.json.encode(standing).decode(), METADATA_KEY: standing.model.to_json()}
    write_files({path: safetensors.torch.save(tensors, metadata)})


def load_state(path: Path) -> tuple[FasterRCNN, dict[str, Tensor], Standing]:
    tensors, metadata = read_tensors(path)
    standing = parse_stored(metadata.get(RUN_KEY), Standing, path)
    weights = {name.removeprefix("model "): x for name, x in tensors.items() if name.startswith("model ")}
    rest = {name if " " in name else f"averaged {name}": x for name, x in tensors.items()}
    return with_weights(standing.model, weights, path), rest, standing
