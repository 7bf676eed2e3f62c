"""The one interface that every form of a model runs behind."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NoReturn, TypeVar
from weakref import WeakSet

import numpy as np

from deploy_rcnn import contract
from deploy_rcnn.config import Size
from deploy_rcnn.description import Description
from deploy_rcnn.errors import UserError
from deploy_rcnn.process import FORK_REMEDY, after_fork, never_free
from deploy_rcnn.threads import thread_limit

Arrays = dict[str, np.ndarray]
B = TypeVar("B", bound="Backend")

LANES = 2  # calls that a backend on a GPU has under way at once


def timed(infer: Callable[..., Arrays], *inputs: np.ndarray) -> tuple[Arrays, float]:
    started = time.perf_counter()
    return infer(*inputs), time.perf_counter() - started


def _refuse_after_fork(*_: object) -> NoReturn:
    raise UserError(f"This model was opened on a GPU before the process forked, and no GPU allows that. {FORK_REMEDY}")


class Backend(ABC):
    """Any thread may call `infer`."""

    gpu: str | None = None  # the name of the one that it runs on
    threads: int | None = None  # the limit that it was opened under

    def __init__(
        self, description: Description, stages: bool, batch_size: int = 1, input_sizes: tuple[Size, ...] = ()
    ) -> None:
        fixed = description.config.resize.fixed
        self.description = description
        self.batch_size = batch_size  # the number of images a call that suits it
        self.input_sizes = (fixed,) if fixed else input_sizes  # empty if it takes any multiple of 32
        self.output_names = [*contract.OUTPUTS, *(contract.stage_names(description.levels) if stages else ())]
        self.threads = thread_limit()
        _backends.add(self)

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

    @property
    def survives_fork(self) -> bool:
        return self.gpu is None

    def forked(self) -> None:
        """Called in a forked child, before anything else runs there."""
        if not self.survives_fork:
            never_free(self)
            vars(self).update(dict.fromkeys(("infer", "timed_infer", "probe"), _refuse_after_fork), close=lambda: None)

    def __reduce__(self) -> NoReturn:
        raise UserError("An open model cannot be copied or sent to another process. Send its path, and open it there.")

    def __enter__(self: B) -> B:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_backends: WeakSet[Backend] = WeakSet()


def _tell_backends_of_fork() -> None:
    for backend in list(_backends):
        backend.forked()


after_fork(_tell_backends_of_fork)
