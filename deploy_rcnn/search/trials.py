"""Scoring and timing candidates, over input sizes and precisions, and confirming the fastest."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import dataclass, field, replace

import onnx

from deploy_rcnn.config import Resize, Size
from deploy_rcnn.folders import spread
from deploy_rcnn.precision.gate import Drop, Evidence, Gate
from deploy_rcnn.precision.reduction import Reduction
from deploy_rcnn.preprocess import upright_size
from deploy_rcnn.progress import Progress
from deploy_rcnn.runtime.backend import Backend
from deploy_rcnn.runtime.onnx_file import describe, description_of
from deploy_rcnn.validate.benchmark import benchmark

log = logging.getLogger(__name__)

SCALES = [step / 25 for step in range(7, 25)]
TIMED_SECONDS = 1.0
TIMED_IMAGES = 8
REDUCED, MOST_GAINED = 2, 2.0  # of the fastest FP32 candidates; the second only if it is within that factor
WORTH_TAKING = 0.97  # of the time; a smaller gain may be noise

Opener = Callable[[onnx.ModelProto], AbstractContextManager[Backend]]


@dataclass
class Trial:
    precision: str
    input_size: Size
    proposals: int
    levels: int
    milliseconds: float  # from an image file to its detections
    ap_drop: float  # in points, on the images that the search chooses by
    confirmed_drop: float | None = None  # on the others, for those that were tried there
    chosen: bool = False
    confirmed_margin: float | None = None  # half of the 95% confidence interval of `confirmed_drop`

    def __str__(self) -> str:
        return "{}, {}x{}, {} proposals, {} levels".format(
            self.precision, *self.input_size, self.proposals, self.levels
        )


@dataclass
class Search:
    open: Opener  # on the backend that the winner is for
    evidence: Evidence
    gate: Gate
    allowed: float
    progress: Progress
    tried: list[tuple[Trial, onnx.ModelProto]] = field(default_factory=list)

    def milliseconds(self, backend: Backend) -> float:
        backend.batch_size = 1
        images = spread(self.evidence.scored, TIMED_IMAGES)
        return benchmark(backend, images, TIMED_SECONDS, self.progress).latency.median_ms

    def try_out(self, model: onnx.ModelProto, drop: float | None = None) -> Trial:
        description = description_of(model)
        config = description.config
        with self.open(model) as backend:
            drop = self.gate.drop(backend, self.progress) if drop is None else drop
            size = config.resize.usual_input_size(map(upright_size, spread(self.evidence.scored, TIMED_IMAGES)))
            trial = Trial(
                description.precision, size, config.proposals, description.levels, self.milliseconds(backend), drop
            )
        log.info("%s: %.1f ms, AP %+.2f", trial, trial.milliseconds, -drop)
        # A candidate that fails needs no weights kept.
        self.tried.append((trial, model if drop <= self.allowed else onnx.ModelProto()))
        return trial

    def try_smaller_inputs(self, model: onnx.ModelProto) -> None:
        """By bisection, for the smallest that passes."""
        description = description_of(model)

        def passes(resize: Resize) -> bool:
            usual = resize.usual_input_size(map(upright_size, self.evidence.calibration))
            smaller = deepcopy(model)
            describe(smaller, replace(description, config=replace(description.config, resize=resize), usual_size=usual))
            return self.try_out(smaller).ap_drop <= self.allowed

        own = description.config.resize
        bisect_left([resize for resize in dict.fromkeys(map(own.scaled, SCALES)) if resize != own], True, key=passes)

    def passing(self) -> list[tuple[Trial, onnx.ModelProto]]:
        """The fastest first."""
        return sorted((x for x in self.tried if x[0].ap_drop <= self.allowed), key=lambda x: x[0].milliseconds)

    def try_precisions(self, precisions: Sequence[str]) -> None:
        for trial, model in self.passing()[:REDUCED]:
            if self.passing()[0][0].milliseconds * MOST_GAINED < trial.milliseconds:
                break
            # The limit is on the whole drop, which `self.gate` measures from the model as it was.
            reduction = Reduction(model, self.evidence, self.allowed, progress=self.progress)
            if "fp16" in precisions and (half := reduction.fp16_alternative) is not None:
                self.try_out(half)
            if "int8" in precisions:
                whole = self.try_out(reduction.int8_without([]))
                # If it is no faster with every layer, sparing some is not worth the search.
                worth_it = whole.ap_drop > self.allowed and whole.milliseconds <= WORTH_TAKING * trial.milliseconds
                if worth_it and (left := reduction.choose_float_layers(self.gate, trial.ap_drop)):
                    self.try_out(reduction.int8_without(left))

    def confirm(self, gate: Gate) -> onnx.ModelProto:
        """The fastest that also passes on images that had no say in the search. The first one tried always does."""
        for trial, model in self.passing():
            drop = Drop(0.0, 0.0)
            if trial is not self.tried[0][0]:
                with self.open(model) as backend:
                    drop = gate.judge(backend, self.progress)
            trial.confirmed_drop, trial.confirmed_margin = drop.points, drop.margin
            if drop.points <= self.allowed:
                break
        trial.chosen = True
        describe(model, replace(description_of(model), ap_drop=trial.confirmed_drop))
        return model
