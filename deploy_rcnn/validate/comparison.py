"""What parity finds, and its verdict."""

from dataclasses import dataclass, field
from pathlib import Path

from deploy_rcnn.validate.causes import EXPLANATIONS
from deploy_rcnn.validate.close_calls import Excuse
from deploy_rcnn.validate.diagnosis import Diagnosis
from deploy_rcnn.validate.matching import Match
from deploy_rcnn.validate.stages import StageError
from deploy_rcnn.validate.tolerances import BORDERLINE_SHARE, TOLERANCES

ALWAYS_UNPAIRED = 2  # among a handful of detections, a share means little


@dataclass
class Comparison:
    reference: Path
    candidate: Path
    precision: str = "fp32"  # the coarser of the two
    verdict: str = "inconclusive"  # or "pass", or "fail"
    images: int = 0
    agreeing: int = 0  # detections; below FP32, those that have a partner
    borderline: int = 0  # that differ by a close call
    differing: int = 0
    # In FP32, the largest but for the close calls, in pixels of the network's input. Below, the median, as a
    # share of the box's longer side.
    box_error: float = 0.0
    score_error: float = 0.0
    image: str | None = None  # the one that `stages` come from: one that differs, if any does
    stage: str | None = None  # the first that parts
    layer: str | None = None  # the first within it
    cause: str | None = None  # the likely one
    stages: list[StageError] = field(default_factory=list)
    settings: list[str] = field(default_factory=list)  # those in which the two differ
    tied: int = 0  # detections that differ only by the order in which equal scores were taken
    undecidable_images: int = 0  # left out: their anchors tie, and the reference cannot show how it chose among them

    def add(self, result: Match, excuse: Excuse | None) -> None:
        if excuse == "undecidable":
            self.undecidable_images += 1
            return
        self.agreeing += result.agreeing
        if excuse == "tie":
            self.tied += result.differing
        elif excuse:
            self.borderline += result.differing
        else:
            self.differing += result.differing
        box_error, score_error = result.agreeing_errors if excuse else (result.box_error, result.score_error)
        self.box_error = max(self.box_error, box_error)
        self.score_error = max(self.score_error, score_error)

    def decide(self) -> None:
        allowed = TOLERANCES[self.precision]
        total = self.agreeing + self.tied + self.borderline + self.differing
        if self.precision == "fp32":
            failed = self.differing > 0 or self.borderline > max(1, BORDERLINE_SHARE * total)
        else:
            excused = max(allowed.unpaired * total, ALWAYS_UNPAIRED) if self.agreeing else 0
            failed = self.differing > excused or self.box_error > allowed.box or self.score_error > allowed.score
        self.verdict = "fail" if failed else "pass" if self.agreeing or self.tied else "inconclusive"

    def take(self, diagnosis: Diagnosis, image: str) -> None:
        self.image = image
        self.stages = diagnosis.stages
        self.stage = diagnosis.stage
        self.layer = diagnosis.layer
        self.cause = diagnosis.cause
        self.verdict = "fail" if diagnosis.stage else self.verdict

    @property
    def summary(self) -> str:
        if self.verdict == "inconclusive":
            return self._why_inconclusive()
        sentences = [self._counts()]
        if self.undecidable_images:
            sentences.append(f"Anchors tie on {self.undecidable_images} of the images, which are left out.")
        if self.stage:
            sizes = (f" by {x.error:.2g} ({x.tolerance:.2g} is allowed)" for x in self.stages if x.stage == self.stage)
            layer = f", from the layer {self.layer}" if self.layer else ""
            sentences.append(f"They first part at: {self.stage}{next(sizes, '')}{layer}, on {self.image}.")
        if self.cause:
            sentences.append(f"Likely cause: {self.cause}; {EXPLANATIONS[self.cause]}.")
        if self.settings and self.verdict == "fail":
            sentences.append(f"Their settings differ: {'; '.join(self.settings)}.")
        return " ".join(sentences)

    def _why_inconclusive(self) -> str:
        if self.undecidable_images:
            return (
                f"Anchors tie on {self.undecidable_images} of {self.images} images, as on a blank picture, and "
                "nothing is found in any other. Give --data with objects in it."
            )
        if self.borderline:
            return f"The one detection in {self.images} images is borderline. Give --data with more objects in it."
        margin = TOLERANCES[self.precision].margin
        what = f"has a score {margin} above its cut, as {self.precision} needs," if margin else "finds anything"
        return (
            f"Neither model {what} in {self.images} images. "
            "Give --data with objects in it; if it has some, the model needs more training."
        )

    def _counts(self) -> str:
        total = self.agreeing + self.tied + self.borderline + self.differing
        allowed = TOLERANCES[self.precision]
        if self.precision != "fp32":
            return (
                f"{self.agreeing} of {total} clear detections on {self.images} images have a partner, with median "
                f"errors of {self.box_error:.2%} of a box and {self.score_error:.2g} in score ({self.precision} "
                f"needs {1 - allowed.unpaired:.0%}, {allowed.box:.1%} and {allowed.score})."
            )
        if self.differing:
            return f"{self.differing} of {total} detections on {self.images} images differ."
        if self.verdict == "fail":
            return f"{self.borderline} of {total} detections are borderline, and only {BORDERLINE_SHARE:.0%} may be."
        more = {"borderline": self.borderline, "where scores tie": self.tied}
        excused = "".join(f" ({count} more {kind})" for kind, count in more.items() if count)
        errors = f"{self.box_error:.2g} px and {self.score_error:.2g} in score"
        return f"{self.agreeing} detections on {self.images} images agree to {errors}{excused}."
