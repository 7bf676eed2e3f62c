"""Telling the kinds of model file apart, and loading any checkpoint. PyTorch is imported on first use."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from deploy_rcnn.description import METADATA_KEY
from deploy_rcnn.errors import UserError, require_file, require_torch
from deploy_rcnn.import_hints import NO_HINTS, PUBLISHED, ImportHints

if TYPE_CHECKING:
    from deploy_rcnn.model.faster_rcnn import FasterRCNN

CHECKPOINT = ".safetensors"
FOREIGN = "foreign"
ONNX = ".onnx"
ENGINE = ".engine"
FOREIGN_SUFFIXES = (".pth", ".pt", ".pkl", ".ckpt", ".bin", ".tar")
MAX_HEADER = 10**8  # safetensors' own limit


def kind_of(path: Path) -> str:
    if str(path) in PUBLISHED:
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


def check_hints(hints: ImportHints, *paths: Path) -> None:
    """Each path must be a model, and an option that would do nothing is an error."""
    kinds = [kind_of(path) for path in paths]
    if hints.given() and FOREIGN not in kinds:
        option = min(hints.given()).replace("_", "-")
        raise UserError(f"--{option} is for another framework's checkpoint, and no such model is given.")


def load_model(path: Path, hints: ImportHints = NO_HINTS) -> FasterRCNN:
    """Our model, from our own checkpoint or from another framework's."""
    kind = kind_of(path)
    if kind not in (CHECKPOINT, FOREIGN):
        raise UserError(f"{path} is not a checkpoint. Give the run's {CHECKPOINT} file, or another framework's.")
    require_torch(f"Reading {path}")
    if kind == FOREIGN:
        from deploy_rcnn.importers import import_model

        return import_model(path, hints)
    from deploy_rcnn.model.checkpoint import load_checkpoint

    return load_checkpoint(path)
