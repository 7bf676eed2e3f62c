"""How long training runs, when it validates, and its learning rate on the way."""

import math
import time
from dataclasses import dataclass

WARMUP, DECAY = 0.03, 0.7  # shares of the run
SLOW_STEPS = 2  # the first ones load kernels and allocate memory, and say nothing of the rest
VALIDATING_SHARE = 0.04
VALIDATIONS = (0.1, 0.3, 0.5, 0.7, 0.85)  # as shares of the run; there is one more at the end


@dataclass
class Schedule:
    """A run of `steps` steps, or else one whose last validation ends at `deadline`, on `time.monotonic`'s clock."""

    steps: int | None = None
    deadline: float = math.inf
    validation_steps: float = 0.0  # a guess at one validation's cost, which serves until one has been timed
    validation_seconds: float = 0.0
    last_validated: float = 0.0
    step: int = 0
    done: float = 0.0  # the share of the run

    def advance(self, step_seconds: float) -> None:
        self.step += 1
        if self.steps is not None:
            self.done = self.step / self.steps
            return
        if self.step > SLOW_STEPS and self.validation_steps:
            self.validation_seconds = min(self.validation_seconds or math.inf, self.validation_steps * step_seconds)
        # This step's part of the time that was left; so validation, which takes no steps, does not skip any rates.
        left = self.deadline - self.validation_seconds - time.monotonic()
        self.done = 1.0 if left < step_seconds / 2 else 1 - (1 - self.done) * left / (left + step_seconds)

    @property
    def learning_rate_factor(self) -> float:
        """A warm-up, a plateau, and a straight line down to zero."""
        return min(1, 0.01 + self.done / WARMUP) * min(1, (1 - self.done) / DECAY)

    def validated(self, seconds: float) -> None:
        self.validation_seconds = seconds
        self.last_validated = self.done
        self.validation_steps = 0

    @property
    def validation_is_due(self) -> bool:
        if self.done >= 1:
            return True
        # In a timed run, each validation must leave the steps nearly all of the time.
        left = self.deadline - time.monotonic()
        since = self.done - self.last_validated
        affordable = left == math.inf or self.validation_seconds < VALIDATING_SHARE * since * left / (1 - self.done)
        affordable = affordable and left > 5 * self.validation_seconds
        return affordable and any(self.last_validated < share <= self.done for share in VALIDATIONS)
