"""The result of inference on one image."""

from contextlib import suppress
from dataclasses import dataclass, replace
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from deploy_rcnn.config import ValueRange
from deploy_rcnn.errors import UserError, require

if TYPE_CHECKING:
    from PIL import Image

    from deploy_rcnn.preprocess import ImageSource

SHOWN_ROWS, SHOWN_SIDE = 20, 800  # in a notebook


@dataclass(frozen=True, eq=False)
class Detections:
    """The objects found in one image, best first. `found[found.scores > 0.8]` filters them."""

    boxes: NDArray[np.float32]  # [N, 4]: x1, y1, x2, y2
    scores: NDArray[np.float32]  # [N]
    labels: NDArray[np.int32]  # [N]: indices into `classes`
    classes: tuple[str, ...]
    full: bool = False  # the model's limit on detections was reached, so there may be more
    image: Path | None = None  # the file that they were found in, if it was one
    value_range: ValueRange | None = None  # the model's, with which a picture of more than 8 bits is drawn

    @property
    def names(self) -> NDArray[np.str_]:
        """[N]: the class name of each detection."""
        return np.array([self.classes[label] for label in self.labels.tolist()], np.str_)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Any) -> "Detections":
        index = np.atleast_1d(np.arange(len(self))[rows])
        return replace(self, boxes=self.boxes[index], scores=self.scores[index], labels=self.labels[index])

    def from_score(self, threshold: float) -> "Detections":
        """Those that score `threshold` or more."""
        kept = self[self.scores >= threshold]
        return replace(kept, full=self.full and len(kept) == len(self))

    def draw(self, image: "ImageSource | None" = None) -> "Image.Image":
        """A copy of the image with the boxes on it. By default, of the file that they were found in."""
        from deploy_rcnn.drawing import draw

        if image is None and self.image is None:
            raise UserError("These detections come from no file, so give `draw` the image.")
        return draw(self.image if image is None else image, self)  # type: ignore[arg-type]

    def to_supervision(self) -> Any:
        """As a `supervision.Detections`."""
        kind = require("supervision", "This conversion", "pip install supervision").Detections
        return kind(
            self.boxes.copy(),
            confidence=self.scores.copy(),
            class_id=self.labels.astype(int),
            data={"class_name": self.names},
        )

    def _repr_html_(self) -> str:
        from deploy_rcnn.drawing import data_url

        shown = self[:SHOWN_ROWS]
        picture = ""
        with suppress(UserError):
            picture = f'<img src="{data_url(self.draw(), SHOWN_SIDE)}">'
        rows = "".join(
            f"<tr><td>{escape(name)}</td><td>{score:.3f}</td><td>{[round(x) for x in box]}</td></tr>"
            for name, score, box in zip(shown.names.tolist(), shown.scores, shown.boxes.tolist(), strict=True)
        )
        head = f"<caption>{len(self)} detections</caption><tr><th>name</th><th>score</th><th>box</th></tr>"
        return f"{picture}<table>{head}{rows}</table>"
