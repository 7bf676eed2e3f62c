"""Another framework's config, as nested dictionaries with that framework's defaults behind them."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

from deploy_rcnn.errors import UserError

ABOVE_ZERO = 1e-12
"""Their size filters keep what is above a limit, and ours what reaches it."""


def without_scope(name: str) -> str:
    """MMDetection's registries take `mmdet.FasterRCNN` for `FasterRCNN`. Another package's class is not theirs."""
    return re.sub(r"^(mmdet|mmcv|mmengine)\.", "", name)


@dataclass
class Settings:
    source: str | os.PathLike
    tree: dict[str, Any]
    defaulted: dict[str, Any] = field(default_factory=dict)

    def find(self, path: str) -> Any:
        """The value at a dotted path, or None."""
        value: Any = self.tree
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
            if isinstance(value, UserError):  # a part of the config that only running it could tell
                raise value
        return value

    def get(self, path: str, default: Any, *older_paths: str) -> Any:
        for each in (path, *older_paths):
            if (value := self.find(each)) is not None:
                return value
        self.defaulted[path] = default
        return default

    def choice(self, path: str, *supported: Any) -> Any:
        """A setting of which we reproduce only some values. The first is the framework's default."""
        value = self.find(path)
        value = supported[0] if value is None else list(value) if isinstance(value, tuple) else value
        if path.endswith("type") and isinstance(value, str):
            value = without_scope(value)
        if value not in supported:
            only = " or ".join(map(repr, supported))
            raise UserError(f"{self.source} sets {path} to {value!r}, which is not supported: only {only} is.")
        return value

    def remarks(self) -> list[str]:
        taken = ", ".join(f"{'.'.join(path.split('.')[-2:])} {value}" for path, value in self.defaulted.items())
        return [f"the framework's defaults are taken for {taken}"] if taken else []
