"""Everything that a run can be told. What is left out is fitted, and the run saves the whole."""

import math
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import yaml

from deploy_rcnn.config import MAX_BATCH, Size, ValueRange
from deploy_rcnn.description import FORMAT_VERSION, require_known_version
from deploy_rcnn.errors import UserError
from deploy_rcnn.import_hints import LIVE, PUBLISHED
from deploy_rcnn.presets import find_preset
from deploy_rcnn.text_files import read_yaml

Positive = Annotated[float, msgspec.Meta(gt=0, le=1e6)]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
Count = Annotated[int, msgspec.Meta(ge=1)]
PATHS = ("data", "images", "init")


@dataclass(frozen=True)
class Settings:
    data: str | None = None
    images: str | None = None
    model: str | None = None
    backbone: str | None = None
    init: str | None = None
    pooling: Literal["align", "max"] | None = None
    epochs: int | None = None
    minutes: float | None = None
    seed: int | None = None
    device: str | None = None
    precision: Literal["fp32", "fp16", "bf16"] | None = None

    size: Size | None = None
    short_side: Count | None = None
    long_side: Count | None = None
    value_range: ValueRange | None = None
    strides: Annotated[tuple[Count, ...], msgspec.Meta(min_length=1)] | None = None
    anchor_sizes: Annotated[tuple[tuple[Positive, ...], ...], msgspec.Meta(min_length=1)] | None = None
    anchor_ratios: Annotated[tuple[Positive, ...], msgspec.Meta(min_length=1)] | None = None
    proposals: Count | None = None
    max_detections: Count | None = None

    batch_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_BATCH)] | None = None  # of each process
    learning_rate: Positive | None = None
    backbone_learning_rate: Share | None = None
    weight_decay: Share | None = None
    box_samples: Annotated[int, msgspec.Meta(ge=4)] | None = None
    averaging: Share | None = None  # the averaged weights remember about this share of the steps so far
    zoom: Annotated[float, msgspec.Meta(ge=1, le=4)] | None = None  # the most, either way
    colour: Annotated[float, msgspec.Meta(ge=0, le=0.9)] | None = None  # the most that a channel's gain moves
    mirror: bool | None = None
    flip: bool | None = None  # upside down

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def over(self, weaker: "Settings") -> "Settings":
        length = {"epochs": None, "minutes": None} if self.epochs or self.minutes else {}
        return replace(weaker, **length | self.given())

    def with_whole_paths(self) -> "Settings":
        """So that the saved file means the same from any folder."""
        paths = {name: x for name, x in self.given().items() if name in PATHS and x not in (*PUBLISHED, LIVE)}
        return replace(self, **{name: str(Path(value).absolute()) for name, value in paths.items()})  # type: ignore[arg-type]

    def check(self) -> None:
        if self.model:
            find_preset(self.model)
        if self.epochs is not None and self.minutes is not None:
            raise UserError("Give --epochs or --minutes, not both.")
        if any(length is not None and not 0 < length < math.inf for length in (self.epochs, self.minutes)):
            raise UserError("--epochs and --minutes must be above 0.")
        if not 0 <= (self.seed or 0) < 2**32:
            raise UserError(f"The seed must be from 0 to {2**32 - 1}, not {self.seed}.")
        if self.init and (self.model or self.backbone):
            raise UserError("--init brings its own architecture, so it does not go with --model or --backbone.")

    def to_yaml(self) -> bytes:
        document = msgspec.json.decode(msgspec.json.encode({**self.given(), "format_version": FORMAT_VERSION}))
        return yaml.safe_dump(document, sort_keys=False, default_flow_style=None, allow_unicode=True).encode()


def as_settings(values: dict[str, Any], source: object = "train") -> Settings:
    known = [item.name for item in fields(Settings)]
    if unknown := sorted(set(values) - set(known)):
        raise UserError(f"{source} has no setting '{unknown[0]}'. There are: {', '.join(known)}.")
    values = {name: str(x) if name in PATHS and isinstance(x, Path) else x for name, x in values.items()}
    try:
        settings = msgspec.convert(values, Settings, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"A setting of {source} is not valid: {error}.") from error
    settings.check()
    return settings


def read_settings(path: Path) -> Settings:
    """Paths in the file count from its own folder."""
    values = read_yaml(path) or {}
    if not isinstance(values, dict):
        raise UserError(f"{path} must map the names of settings to their values.")
    values = {name.replace("-", "_"): value for name, value in values.items() if value not in ("", "~")}
    if isinstance(version := values.pop("format_version", None), str) and version.isdecimal():
        require_known_version(int(version[:9]), path)
    if isinstance(values.get("size"), str):
        values["size"] = values["size"].lower().split("x")
    for name in PATHS:
        if isinstance(values.get(name), str) and values[name] not in ("null", *PUBLISHED):
            values[name] = path.parent / Path(values[name]).expanduser()
    return as_settings({name: None if value == "null" else value for name, value in values.items()}, path)
