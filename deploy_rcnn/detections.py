"""The result of inference on one image."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Detections:
    """The objects found in one image, best first. `found[found.scores > 0.8]` filters them."""

    boxes: NDArray[np.float32]  # [N, 4]: x1, y1, x2, y2
    scores: NDArray[np.float32]  # [N]
    labels: NDArray[np.int32]  # [N]: indices into `classes`
    classes: tuple[str, ...]
    full: bool = False  # the model's limit on detections was reached, so there may be more

    @property
    def names(self) -> NDArray[np.str_]:
        """[N]: the class name of each detection."""
        return np.array(self.classes)[self.labels]

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Any) -> "Detections":
        index = np.atleast_1d(np.arange(len(self))[rows])
        return replace(self, boxes=self.boxes[index], scores=self.scores[index], labels=self.labels[index])

    def from_score(self, threshold: float) -> "Detections":
        """Those that score `threshold` or more."""
        kept = self[self.scores >= threshold]
        return replace(kept, full=self.full and len(kept) == len(self))
