"""Telling the usual faults apart, each by an experiment."""

from dataclasses import dataclass

import numpy as np

from deploy_rcnn import contract
from deploy_rcnn.config import ModelConfig
from deploy_rcnn.errors import UserError
from deploy_rcnn.runtime.backend import Arrays, Backend
from deploy_rcnn.runtime.pipeline import unpack
from deploy_rcnn.validate.borderline import could_follow
from deploy_rcnn.validate.layers import added_errors, layer_errors, rms_error
from deploy_rcnn.validate.matching import BOX_TOLERANCE, distances, in_classes
from deploy_rcnn.validate.stages import levels_of, real_proposals
from deploy_rcnn.validate.tolerances import TOLERANCES

EXPLANATIONS = {
    "resizing": "the two scale or resample the picture differently",
    "channel order": "one takes RGB and the other BGR",
    "normalisation": "the pixels' mean or deviation differs",
    "padding": "what lies outside the image is not zeroed alike",
    "FP16 overflow": "that layer's output passes 65504",
    "badly quantised layer": "the steps of its input or of its weights do not suit their values",
    "layer": "its weights differ, or an operation just before it does",
    "wrong level": "boxes are cropped from another level of the pyramid",
    "half-pixel shift": "ROIAlign is aligned on one side and not on the other",
    "sampling": "ROIAlign's samples a bin, or a level's scale, differ",
    "class order": "the same classes have other numbers",
    "box decoding": "the anchors, the weights of the deltas or the clipping differ",
    "selection": "a threshold of NMS, or a limit on the count, differs",
}
_LAYERS = {"pyramid": ("backbone.", "pyramid."), "objectness and deltas": ("rpn.",), "head outputs": ("box_head.",)}
_BETTER = 5  # a guess is taken when it makes the error this many times smaller


@dataclass(frozen=True)
class Scene:
    reference: Backend
    candidate: Backend
    inputs: Arrays  # the picture, and the reference's stages under their `contract.given` names
    expected: Arrays
    actual: Arrays  # the candidate's stages and layers, from those inputs

    @classmethod
    def of(cls, reference: Backend, candidate: Backend, picture: Arrays, expected: Arrays, alone: Arrays) -> "Scene":
        """`alone` has the candidate's own stages, for their shapes and types."""
        inputs = dict(picture)
        rows = expected[contract.PROPOSAL_COUNT].item()
        for name in contract.stage_names(candidate.description.levels):
            given = np.zeros_like(alone[name])
            theirs = expected.get(name, np.zeros(0))
            is_by_proposal = name in (contract.PROPOSALS, contract.CROPS, contract.CLASS_LOGITS, contract.BOX_DELTAS)
            part = np.s_[:, :rows] if is_by_proposal and theirs.size else np.s_[:]
            if given[part].shape != theirs[part].shape:
                raise UserError(f"The reference has no `{name}` of the candidate's shape.")
            given[part] = theirs[part]
            inputs[contract.given(name)] = given
        return cls(reference, candidate, inputs, expected, candidate.probe(inputs))

    @property
    def config(self) -> ModelConfig:
        return self.reference.description.config

    def detects_rightly(self) -> bool:
        (found,) = unpack(self.actual, self.candidate.description.classes)
        found = in_classes(found, self.reference.description.classes)
        return could_follow(found, self.expected, self.config, tuple(self.inputs[contract.IMAGE_SIZES][0]))

    def explain(self, stage: str, precision: str) -> tuple[str | None, str | None]:
        """The layer, if the stage has any, and the cause."""
        if stage == "crops":
            return None, self._crops_cause()
        if stage == "proposals":
            return None, _moved_or_chosen(real_proposals(self.expected), real_proposals(self.actual))
        if stage == "detections":
            return None, self._detections_cause()
        if stage == "pyramid" and (cause := self._pixels_cause(precision)):
            return None, cause
        layer, error = self._first_layer(stage, precision)
        if stage == "head outputs" and self._classes_are_permuted():
            return layer, "class order"
        if precision == "fp16" and error == np.inf:
            return layer, "FP16 overflow"
        return layer, layer and ("badly quantised layer" if precision == "int8" else "layer")

    def _first_layer(self, stage: str, precision: str) -> tuple[str | None, float]:
        errors = {k: x for k, x in layer_errors(self.expected, self.actual).items() if k.startswith(_LAYERS[stage])}
        if not errors:
            return None, 0.0
        added = added_errors(errors)
        beyond = (name for name, error in errors.items() if error > TOLERANCES[precision].dense)
        worst = max(added, key=lambda name: added[name])
        layer = worst if precision == "int8" else next(beyond, worst)  # in INT8, every layer adds a little
        return layer, errors[layer]

    def _pixels_cause(self, precision: str) -> str | None:
        images, ((height, width),) = (self.inputs[name] for name in contract.INPUTS)
        mean, deviation = np.array([self.config.pixel_mean, self.config.pixel_std], np.float32)
        normalised = (images - mean) / deviation
        level = contract.pyramid_names(1)[0]
        error = rms_error(self.expected[level], self.actual[level])
        for swapped in (images[..., ::-1], normalised[..., ::-1] * deviation + mean):  # before normalising, or after
            guess = self.reference.infer(
                np.rint(swapped).clip(0, 255).astype(np.uint8), self.inputs[contract.IMAGE_SIZES]
            )
            if _BETTER * rms_error(guess[level], self.actual[level]) < error:
                return "channel order"

        seen = self.actual[contract.NORMALISED][0].transpose(1, 2, 0)
        allowed = min(TOLERANCES[precision].dense, 0.05)
        if seen.shape != normalised.shape[1:]:
            return "resizing"
        wanted, inside = (x[:height, :width].reshape(-1, 3).astype(np.float32) for x in (normalised[0], seen))
        if (error := rms_error(wanted, inside)) > allowed:
            fitted = [np.polyval(np.polyfit(x, y, 1), x) for x, y in zip(wanted.T, inside.T, strict=True)]
            return "normalisation" if _BETTER * rms_error(inside, np.transpose(fitted)) < min(error, 1) else "resizing"
        return "padding" if seen[height:].any() or seen[:, width:].any() else None

    def _crops_cause(self) -> str:
        """Crop from maps that hold each cell's own column, row and level, and so read off where each crop came from."""
        config = self.config
        inputs = dict(self.inputs)
        for level, name in enumerate(map(contract.given, contract.pyramid_names(len(config.crop_strides)))):
            inputs[name] = np.zeros_like(inputs[name])
            inputs[name][0, :2] = np.indices(inputs[name].shape[2:])[::-1]
            inputs[name][0, 2] = level
        boxes = real_proposals(self.expected)
        read = self.candidate.probe(inputs)[contract.CROPS][0, : len(boxes), ..., :3].astype(np.float32)
        levels = levels_of(boxes, config)
        if (np.rint(read[..., 2].max((1, 2))) != levels).any():
            return "wrong level"
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2 / np.array(config.crop_strides)[levels, None] - 0.5 * config.aligned
        shift = np.abs(np.median(read[..., :2].mean((1, 2)) - centres, 0)).max()
        return "half-pixel shift" if config.pooling == "align" and 0.02 < shift < 0.75 else "sampling"

    def _classes_are_permuted(self) -> bool:
        rows = self.expected[contract.PROPOSAL_COUNT].item()
        first, second = (x[contract.CLASS_LOGITS][0, : min(rows, 64)].T for x in (self.expected, self.actual))
        table = np.array([np.abs(second - column).mean(1) for column in first])
        return bool(_BETTER * table.min(1).sum() < table.trace() and len(set(table.argmin(1))) == len(first))

    def _detections_cause(self) -> str:
        classes = self.reference.description.classes
        (first,) = unpack(self.expected, classes)
        (second,) = unpack(self.actual, self.candidate.description.classes)
        same_box = distances(first.boxes, second.boxes) <= BOX_TOLERANCE
        same_class = first.labels[:, None] == in_classes(second, classes).labels
        if (same_box.any(1) & ~(same_box & same_class).any(1)).any():
            return "class order"
        return _moved_or_chosen(first.boxes, second.boxes)


def _moved_or_chosen(expected: np.ndarray, actual: np.ndarray) -> str:
    """The best box survives any selection, so if it is elsewhere then the boxes themselves have moved."""
    moved = len(expected) and len(actual) and distances(expected[:1], actual).min() > BOX_TOLERANCE
    return "box decoding" if moved else "selection"
