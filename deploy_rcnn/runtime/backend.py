"""The one interface that every form of a model runs behind."""

from abc import ABC, abstractmethod
from typing import TypeVar

import numpy as np

from deploy_rcnn import contract
from deploy_rcnn.config import Size
from deploy_rcnn.description import Description

Arrays = dict[str, np.ndarray]
B = TypeVar("B", bound="Backend")


class Backend(ABC):
    def __init__(
        self, description: Description, stages: bool, batch_size: int = 1, input_sizes: tuple[Size, ...] = ()
    ) -> None:
        fixed = description.config.resize.fixed
        self.description = description
        self.batch_size = batch_size  # the number of images a call that suits it
        self.input_sizes = (fixed,) if fixed else input_sizes  # empty if it takes any multiple of 32
        self.output_names = [*contract.OUTPUTS, *(contract.stage_names(description.levels) if stages else ())]

    @abstractmethod
    def infer(self, images: np.ndarray, image_sizes: np.ndarray) -> Arrays:
        """The tensors in `output_names`, for the two inputs of the graph contract."""

    @abstractmethod
    def close(self) -> None:
        """Free the model."""

    def __enter__(self: B) -> B:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
