"""Telling the kinds of model file apart, and loading any checkpoint. PyTorch is imported on first use."""

from __future__ import annotations

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, Union

from deploy_rcnn.description import METADATA_KEY
from deploy_rcnn.errors import UserError, require_file, require_torch
from deploy_rcnn.files import PathLike
from deploy_rcnn.import_hints import LIVE, NO_HINTS, PUBLISHED, ImportHints

if TYPE_CHECKING:
    from torch import nn

    from deploy_rcnn.model.faster_rcnn import FasterRCNN

ModelSource: TypeAlias = Union[PathLike, "nn.Module"]
"""A model's file, the name of published weights, or a live torchvision model."""

CHECKPOINT = ".safetensors"
FOREIGN = "foreign"
ONNX = ".onnx"
ENGINE = ".engine"
FOREIGN_SUFFIXES = (".pth", ".pt", ".pkl", ".ckpt", ".bin", ".tar")
MAX_HEADER = 10**8  # safetensors' own limit


def is_live(model: ModelSource) -> bool:
    if isinstance(model, PathLike):
        return False
    if "torch" not in sys.modules or not isinstance(model, sys.modules["torch"].nn.Module):
        raise UserError(f"A model is a file's path or a live torchvision model, not {type(model).__name__}.")
    return True


def path_of(model: ModelSource) -> Path:
    return Path(LIVE if is_live(model) else model)  # type: ignore[arg-type]


def kind_of(model: ModelSource) -> str:
    path = path_of(model)
    if is_live(model) or str(path) in PUBLISHED:
        return FOREIGN
    require_file(path)
    suffix = path.suffix.lower()
    if suffix in FOREIGN_SUFFIXES or (suffix == CHECKPOINT and _is_foreign_safetensors(path)):
        return FOREIGN
    if suffix not in (CHECKPOINT, ONNX, ENGINE):
        raise UserError(
            f"{path} is not a model. Give a {CHECKPOINT}, {ONNX} or {ENGINE} file, or another framework's .pth or .pkl."
        )
    return suffix


def _is_foreign_safetensors(path: Path) -> bool:
    with suppress(ValueError, AttributeError), path.open("rb") as file:
        header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), MAX_HEADER)))
        return METADATA_KEY not in (header.get("__metadata__") or {})
    return False  # it is damaged, and loading it will say so


def check_hints(hints: ImportHints, *models: ModelSource) -> None:
    """Each must be a model, and an option that would do nothing is an error."""
    kinds = list(map(kind_of, models))
    if hints.given() and FOREIGN not in kinds:
        option = min(hints.given()).replace("_", "-")
        raise UserError(f"--{option} is for another framework's checkpoint, and no such model is given.")


def load_model(model: ModelSource, hints: ImportHints = NO_HINTS) -> FasterRCNN:
    """Our model, from our own checkpoint, another framework's, or a live model."""
    kind, path = kind_of(model), path_of(model)
    if kind not in (CHECKPOINT, FOREIGN):
        raise UserError(f"{path} is not a checkpoint. Give the run's {CHECKPOINT} file, or another framework's.")
    require_torch(f"Reading {path}")
    if kind == FOREIGN:
        from deploy_rcnn.importers import import_model

        return import_model(path if isinstance(model, PathLike) else model, hints)
    from deploy_rcnn.model.checkpoint import load_checkpoint

    return load_checkpoint(path)
