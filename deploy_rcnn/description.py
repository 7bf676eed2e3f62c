"""What every artefact says about itself."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from deploy_rcnn.config import MAX_CLASSES, MAX_SIDE, ModelConfig, Size, check_range
from deploy_rcnn.errors import UserError

T = TypeVar("T")

FORMAT_VERSION = 2
METADATA_KEY = "deploy_rcnn"  # in a safetensors header, and in an ONNX file's metadata_props


@dataclass(frozen=True)
class Description:
    config: ModelConfig
    classes: tuple[str, ...]
    category_ids: tuple[int, ...]  # the training data's own id for each class
    usual_size: Size | None = None  # the input size that most training images had
    imported_from: str | None = None  # the framework that the weights were trained in, if not this one
    precision: Literal["fp32", "fp16", "bf16", "int8"] = "fp32"  # of the convolutions and linear layers
    float_layers: tuple[str, ...] = ()  # of an INT8 model: those that cost too much accuracy
    ap_drop: float | None = None  # in points, against FP32, where that was measured
    format_version: int = FORMAT_VERSION

    def __post_init__(self) -> None:
        object.__setattr__(self, "format_version", FORMAT_VERSION)  # the one that it is written in, whichever was read
        if not self.classes or not all(self.classes):
            raise UserError("Every class needs a name.")
        if len(self.classes) > MAX_CLASSES:
            raise UserError(f"There are {len(self.classes)} classes, and the limit is {MAX_CLASSES}.")
        if repeated := [name for name, count in Counter(self.classes).items() if count > 1]:
            raise UserError(f"Two classes are named '{repeated[0]}'.")
        if len(self.category_ids) != len(self.classes):
            raise UserError(f"There are {len(self.classes)} classes, and {len(self.category_ids)} category ids.")
        check_range("usual_size", self.usual_size or 1, 1, MAX_SIDE)

    @classmethod
    def numbered(cls, config: ModelConfig, classes: int) -> "Description":
        """With numbers for the classes' names."""
        return cls(config, tuple(map(str, range(classes))), tuple(range(classes)))

    @property
    def levels(self) -> int:
        return len(self.config.anchor_sizes)

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()


class NewerFormat(UserError):
    """A later release wrote the file."""


@dataclass(frozen=True)
class _Versioned:
    format_version: int


def parse_stored(text: str | bytes | None, kind: type[T], source: Path) -> T:
    """Read a JSON document of ours that came out of the file `source`."""
    if text is None:
        raise UserError(f"{source} was not written by deploy-rcnn: it holds no description of its model.")
    try:
        require_known_version(msgspec.json.decode(text, type=_Versioned).format_version, source)
        return msgspec.json.decode(text, type=kind)
    except NewerFormat:
        raise
    except (msgspec.DecodeError, UnicodeError, UserError, RecursionError) as error:
        raise UserError(f"The description in {source} is damaged: {error}") from error


def require_known_version(version: int, source: Path) -> None:
    if version > FORMAT_VERSION:
        raise NewerFormat(
            f"{source} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade."
        )
