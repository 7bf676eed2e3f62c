"""The one interface that every form of a model runs behind."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from deploy_rcnn import contract
from deploy_rcnn.config import Size
from deploy_rcnn.description import Description
from deploy_rcnn.errors import UserError

Arrays = dict[str, np.ndarray]
B = TypeVar("B", bound="Backend")

LANES = 2  # calls that a backend on a GPU has under way at once


def timed(infer: Callable[..., Arrays], *inputs: np.ndarray) -> tuple[Arrays, float]:
    started = time.perf_counter()
    return infer(*inputs), time.perf_counter() - started


class Backend(ABC):
    """Any thread may call `infer`."""

    gpu: str | None = None  # the name of the one that it runs on

    def __init__(
        self, description: Description, stages: bool, batch_size: int = 1, input_sizes: tuple[Size, ...] = ()
    ) -> None:
        fixed = description.config.resize.fixed
        self.description = description
        self.batch_size = batch_size  # the number of images a call that suits it
        self.input_sizes = (fixed,) if fixed else input_sizes  # empty if it takes any multiple of 32
        self.output_names = [*contract.OUTPUTS, *(contract.stage_names(description.levels) if stages else ())]

    @property
    def lanes(self) -> int:
        """The number of calls at once that keeps it busiest."""
        return LANES if self.gpu else 1

    @abstractmethod
    def infer(self, images: np.ndarray, image_sizes: np.ndarray) -> Arrays:
        """The tensors in `output_names`, for the two inputs of the graph contract."""

    def timed_infer(self, images: np.ndarray, image_sizes: np.ndarray) -> tuple[Arrays, float]:
        """The same, with the seconds that the network took: without the copies, where a backend can tell."""
        return timed(self.infer, images, image_sizes)

    def probe(self, inputs: Arrays) -> Arrays:
        """Every stage, the detections, `contract.NORMALISED` and each `contract.LAYER`.

        Beside the contract's two, `inputs` holds each stage's tensors under their `contract.given` names. Every stage
        starts from those, and not from the stage before.
        """
        raise UserError("This model cannot be given another's stages.")

    @abstractmethod
    def close(self) -> None:
        """Free the model."""

    def __enter__(self: B) -> B:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
