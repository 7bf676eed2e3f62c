"""Lowering a model's precision as far as its accuracy allows."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx

from deploy_rcnn import contract
from deploy_rcnn.config import Size
from deploy_rcnn.data.shapes import drawn_pictures
from deploy_rcnn.errors import CheckFailed, UserError
from deploy_rcnn.folders import spread
from deploy_rcnn.precision.blame import harm_by_layer, layers_by_added_error, overflowing_layer
from deploy_rcnn.precision.calibration import Calibration, calibrate
from deploy_rcnn.precision.gate import CannotScore, Drop, Evidence, Gate, interval
from deploy_rcnn.precision.half import to_fp16
from deploy_rcnn.precision.int8 import quantisable, to_int8, without_int8
from deploy_rcnn.preprocess import ImageSource, prepare
from deploy_rcnn.progress import Progress, silent, tracked
from deploy_rcnn.runtime.backend import Arrays, Backend
from deploy_rcnn.runtime.onnx_file import describe, description_of
from deploy_rcnn.runtime.onnx_graph import compute_in_fp32, layers
from deploy_rcnn.runtime.onnx_runtime import OnnxBackend
from deploy_rcnn.runtime.pipeline import named_inputs

log = logging.getLogger(__name__)

PRECISIONS = ("fp32", "fp16", "int8")
HARM_LEFT = (1 / 2, 1 / 4, 1 / 10, 1 / 30, 1 / 100, 1 / 300)  # after each try, which leaves more layers in float
LEAST_INT8_WORK = 0.25  # below this share, a model is INT8 only in name
AIM = 0.6  # of the allowed drop: other images will differ, so a try that only just passes is not the last
NEEDS_DATA = "INT8 is calibrated on images like those to come. Give --data; labels are optional."
NO_LIMIT = 100  # points
BLAME_PIXELS, BLAMED = 600_000, 5


def check_request(precision: str | None, max_ap_drop: float) -> None:
    if precision not in (None, *PRECISIONS):
        raise UserError(f"The precision is {', '.join(PRECISIONS)}, not '{precision}'.")
    if not 0 <= max_ap_drop <= NO_LIMIT:
        raise UserError(f"--max-ap-drop is in points of AP, from 0 to 100, not {max_ap_drop}.")


@dataclass
class Reduction:
    """One model, with the data to judge its reduced forms by. What is worked out is kept for the next form."""

    source: onnx.ModelProto  # of any precision
    evidence: Evidence | None
    max_ap_drop: float = 1.0
    for_tensorrt: bool = False
    input_sizes: tuple[Size, ...] = ()  # an engine's, so that both sides are padded alike
    progress: Progress = silent

    def __post_init__(self) -> None:
        self.description = description_of(self.source)
        # An INT8 file no longer has its FP32 weights. It is the reference, and what its export lost is added.
        self.earlier_drop = (self.description.ap_drop or 0) if self.description.precision == "int8" else 0

    def to(self, precision: str) -> onnx.ModelProto:
        """Raises `CheckFailed` if that costs more than `max_ap_drop`."""
        if self.description.precision not in ("fp32", precision):
            raise UserError(f"This file is {self.description.precision}. For {precision}, start from an FP32 export.")
        if precision == "fp32":
            return self.source
        return self._fp16() if precision == "fp16" else self._int8()

    @cached_property
    def gate(self) -> Gate | None:
        """What gives the verdict. None if no loss could show on the images, and there is no limit to hold."""
        assert self.evidence
        causes = []
        for part in filter(None, (self.evidence, self.evidence.choosing)):
            try:
                return self._open_gate(part)
            except CannotScore as cause:
                causes.append(cause)
        if self.max_ap_drop < NO_LIMIT:
            raise CannotScore(f"{causes[0]} --max-ap-drop {NO_LIMIT} goes on without the check.")
        log.warning("The accuracy is not checked. %s", causes[0])
        return None

    def _open_gate(self, evidence: Evidence) -> Gate:
        with self._backend(self._unrounded()) as backend:
            return Gate.open(backend, evidence, self.progress)

    def confirm(self, what: str, precision: str, points: float, margin: float | None = None) -> float:
        """The whole drop of something that was made from the reduced model and lost `points`, if it is allowed."""
        return self._verdict(
            what, precision, Drop(points, margin), lambda: list(self.harm) if precision == "int8" else []
        )

    def _judge(self, what: str, model: onnx.ModelProto, blame: Callable[[], Sequence[str]]) -> onnx.ModelProto:
        """The model, with its drop in its description."""
        description = description_of(model)
        drop = None
        if self.gate:
            with self._backend(model) as backend:
                measured = self.gate.judge(backend, self.progress)
            drop = self._verdict(what, description.precision, measured, blame)
        describe(model, replace(description, ap_drop=drop))
        return model

    def _verdict(self, what: str, precision: str, measured: Drop, blame: Callable[[], Sequence[str]]) -> float:
        assert self.gate and self.evidence
        drop = replace(measured, points=self.earlier_drop + measured.points)
        limited = self.max_ap_drop < NO_LIMIT
        if limited and drop.points > self.max_ap_drop:
            blamed = f" Most to blame: {', '.join(names[:BLAMED])}." if (names := blame()) else ""
            raise CheckFailed(
                f"{what} costs {drop.points:.2f} points of AP ({interval(drop.points, drop.margin)}), {self.gate}, "
                f"and --max-ap-drop allows {self.max_ap_drop:g}, so nothing was saved.{blamed}"
            )
        change = 0 - drop.points
        log.info("%s changes AP by %+.2f points (%s), %s.", what, change, interval(change, drop.margin), self.gate)
        if self.description.precision == "int8" and self.description.ap_drop is None:
            log.warning("That is against the INT8 file, whose own loss against FP32 was never measured.")
        if precision == "int8" and {x.image for x in self.gate.samples} & set(self.evidence.calibration):
            log.warning(
                "No other image could be scored than those that calibrate INT8, so the real loss may be larger."
            )
        elif limited and self.gate.reference_ap <= self.max_ap_drop:
            log.warning("--max-ap-drop allows all of this model's AP to be lost. Lower it for a real check.")
        elif limited and (drop.margin is None or drop.points + drop.margin > self.max_ap_drop):
            log.warning(
                "So few images cannot rule out a loss above --max-ap-drop %g. Give more to be sure.", self.max_ap_drop
            )
        return drop.points

    def _backend(self, model: onnx.ModelProto) -> Backend:
        backend = OnnxBackend(model)
        backend.input_sizes = backend.input_sizes or self.input_sizes
        return backend

    def _described(self, model: onnx.ModelProto, precision: str, **fields: object) -> onnx.ModelProto:
        describe(model, replace(self.description, precision=precision, **fields))  # type: ignore[arg-type]
        return model

    def _inputs(self, images: Sequence[ImageSource]) -> Iterator[Arrays]:
        for image in images:
            yield named_inputs([prepare(image, self.description.config.resize)])

    def _few_inputs(self) -> list[Arrays]:
        images: list[ImageSource] = [*(self.evidence.calibration if self.evidence else drawn_pictures(4))]
        pixels = next(self._inputs(images))[contract.IMAGES][..., 0].size
        return list(self._inputs(spread(images, min(4, math.ceil(BLAME_PIXELS / pixels)))))

    def _fp16(self) -> onnx.ModelProto:
        already = self.description.precision == "fp16"
        model = self.source if already else self._described(to_fp16(self.source), "fp16")
        if layer := overflowing_layer(model, self._few_inputs()):
            raise CheckFailed(f"FP16 overflows in {layer}, so nothing was saved. Use --precision int8 or fp32.")
        if not self.evidence:
            if self.description.ap_drop is None:
                log.warning("FP16's accuracy is not checked. Give --data to have it scored against FP32.")
            return model
        return self._judge(
            "FP16", model, lambda: layers_by_added_error(self._unrounded(), model, self._few_inputs()[0])
        )

    def _unrounded(self) -> onnx.ModelProto:
        model = deepcopy(self.source)
        compute_in_fp32(model, rounding=False)
        return self._described(model, "fp32")

    @cached_property
    def _calibrated(self) -> tuple[onnx.ModelProto, Calibration]:
        if self.description.precision == "int8":
            model, stored = without_int8(self.source)
            costs = calibrate(model, self._few_inputs()[:1]).costs if self.evidence else {}
            return model, replace(stored, costs=costs)
        if not self.evidence:
            raise UserError(NEEDS_DATA)
        images = self.evidence.calibration
        inputs = tracked(self._inputs(images), len(images), "Calibrating", self.progress)
        return self.source, calibrate(self.source, inputs)

    @cached_property
    def _candidates(self) -> list[str]:
        """From an INT8 file, only those whose input it has a range for."""
        model, calibration = self._calibrated
        ranged = {name for name, own in layers(model).items() if all(x.input[0] in calibration.ranges for x in own)}
        return [name for name in quantisable(model) if name in ranged and name not in self.description.float_layers]

    @cached_property
    def harm(self) -> dict[str, float]:
        model, calibration = self._calibrated

        def alone(name: str) -> onnx.ModelProto:
            return to_int8(model, calibration, [name], self.for_tensorrt)

        return harm_by_layer(model, alone, self._candidates, self._few_inputs(), self.progress)

    @cached_property
    def fp16_alternative(self) -> onnx.ModelProto | None:
        """The model that INT8 is made from, in FP16 and not scored; None if that overflows."""
        model = self._described(to_fp16(self._calibrated[0]), "fp16", float_layers=())
        if layer := overflowing_layer(model, self._few_inputs()):
            log.info("FP16 overflows in %s, so the layers that are not INT8 stay FP32.", layer)
        return None if layer else model

    def int8_without(self, left: Sequence[str]) -> onnx.ModelProto:
        """For TensorRT, the other layers are FP16."""
        chosen = [name for name in self._candidates if name not in left]
        floats, calibration = self._calibrated
        if self.for_tensorrt and self.fp16_alternative is not None:
            floats = self.fp16_alternative
        model = to_int8(floats, calibration, chosen, self.for_tensorrt)
        float_layers = tuple(dict.fromkeys((*self.description.float_layers, *left)))
        return self._described(model, "int8", float_layers=float_layers)

    def _work(self, left: Sequence[str]) -> float:
        return sum(self._calibrated[1].costs[name] for name in self._candidates if name not in left)

    def tries(self) -> Iterator[list[str]]:
        """Ever longer lists of layers to leave in float: first those that do the most harm for the least work."""
        yield []
        costs = self._calibrated[1].costs
        count = 0
        order = sorted(self.harm, key=lambda name: -self.harm[name] / costs[name])
        remaining = np.cumsum([self.harm[name] for name in reversed(order)])[::-1]
        for share in HARM_LEFT:
            more = int((remaining > share * remaining[0]).sum())
            if more > count and self._work(order[:more]) >= LEAST_INT8_WORK:
                count = more
                yield order[:count]

    def choose_float_layers(self, gate: Gate, spent: float = 0.0) -> list[str]:
        """The first of `tries` that is well within the limit on the gate's images, or else the best.

        `spent` is what the model loses there before it is quantised.
        """
        drops = []
        for left in self.tries():
            with self._backend(self.int8_without(left)) as backend:
                drops.append((gate.drop(backend, self.progress), left))
            if drops[-1][0] <= spent + AIM * (self.max_ap_drop - self.earlier_drop - spent):
                break
        return min(drops)[1]

    def _int8(self) -> onnx.ModelProto:
        if not self.evidence:
            model = self.int8_without([])
            log.warning("TensorRT's form of INT8 is not scored. Give --data to have its accuracy checked again.")
            return model
        # The images of the verdict have no say in this, and the verdict is given once.
        left: list[str] = []
        choosing = self.evidence.choosing
        if self.gate and choosing and self.max_ap_drop < NO_LIMIT and self.gate.samples[0].image not in choosing.scored:
            with suppress(CannotScore):
                left = self.choose_float_layers(self._open_gate(choosing))
        note = f" These layers stay in float: {', '.join(left)}." if left else ""
        log.info("INT8 does %.0f%% of the work.%s", 100 * self._work(left), note)
        return self._judge("INT8", self.int8_without(left), lambda: [name for name in self.harm if name not in left])
