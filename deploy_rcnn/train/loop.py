"""The training loop."""

import logging
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from deploy_rcnn.data import Sample
from deploy_rcnn.model.backend import TorchBackend
from deploy_rcnn.model.checkpoint import save_checkpoint
from deploy_rcnn.progress import Progress
from deploy_rcnn.run_files import BEST, LAST
from deploy_rcnn.train.batches import Loader
from deploy_rcnn.train.journal import Journal
from deploy_rcnn.train.learner import Learner
from deploy_rcnn.train.schedule import Schedule
from deploy_rcnn.train.state import Entry, Standing, save_state
from deploy_rcnn.validate.metrics import Metrics, measure

log = logging.getLogger(__name__)

READ_EVERY = 16  # steps; reading the losses waits for the GPU
ENTRIES = 50  # in a run's history, beside the validations
SAVE_SECONDS = 30.0  # between saves of the state
SAVING_SHARE = 0.02  # of the time, at most; a large state is saved less often


@contextmanager
def _deferred_interrupts() -> Iterator[list[int]]:
    """Ctrl-C and a polite kill are noted, so that the step can end and be saved. A second one acts at once.

    The program's own handler gets the signal afterwards. One that was set outside Python cannot be put back, and stays.
    """
    received: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if in_main}
    before = {number: handler for number, handler in before.items() if handler is not None}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def note(number: int, _frame: object) -> None:
        received.append(number)
        restore()

    for number in before:
        signal.signal(number, note)
    try:
        yield received
    finally:
        restore()
        for number in map(signal.Signals, received):
            if callable(handler := before[number]) and handler is not signal.default_int_handler:
                handler(number, None)


@dataclass
class Loop:
    folder: Path
    learner: Learner
    loader: Loader
    validation: Sequence[Sample]
    schedule: Schedule
    standing: Standing
    started: float  # on `time.monotonic`'s clock, as if the run had never stopped
    progress: Progress
    _losses: list[list[float]] = field(default_factory=list)  # since the last entry

    def run(self) -> None:
        """Keep the weights with the best validation AP, and the state to resume from."""
        schedule = self.schedule
        team = self.learner.team
        batches = self.loader.from_step(schedule.step, pinned=team.device.type == "cuda")
        journal = Journal(self.folder, self.standing.history) if team.leads else None
        next_save = time.monotonic() + SAVE_SECONDS
        entered = schedule.done
        with _deferred_interrupts() as interrupts, closing(batches), closing(journal or batches):
            while schedule.done < 1:
                began = time.monotonic()
                self.learner.step(next(batches), schedule.learning_rate_factor)
                if team.device.type == "cpu" or self.learner.steps % READ_EVERY == 0:
                    self._losses += self.learner.read_losses()
                schedule.advance(time.monotonic() - began)
                schedule.done, stopping = team.greatest(schedule.done, len(interrupts))
                validating = schedule.validation_is_due
                saving = stopping or time.monotonic() > next_save
                if journal and (validating or saving or schedule.done - entered >= 1 / ENTRIES):
                    self._losses += self.learner.read_losses()
                    journal.add(self._entry(self._validate() if validating else None))
                    entered = schedule.done
                elif not journal:
                    self._losses.clear()
                if journal and (validating or saving):
                    next_save = self._save()
                self.progress("Training", schedule.done)
                if stopping:
                    log.info("Stopped after step %d. `--resume` goes on from there.", schedule.step)
                    raise KeyboardInterrupt

    def _validate(self) -> Metrics:
        began = time.monotonic()
        standing = self.standing
        with TorchBackend(self.learner.averaged, self.learner.team.device.type) as backend:
            backend.batch_size = self.learner.settings.batch_size or 1
            metrics = measure(backend, self.validation, standing.model.classes, self.progress)
        if standing.best is None or metrics.ap >= standing.best.ap:
            save_checkpoint(self.learner.averaged, self.folder / BEST)
            standing.best = metrics
        log.info(
            "epoch %5.1f   loss %.3f   validation AP %.3f   AP50 %.3f%s",
            self.schedule.step / self.loader.steps_an_epoch,
            np.mean(self._losses, 0).sum(),
            metrics.ap,
            metrics.ap50,
            "   saved" if standing.best is metrics else "",
        )
        self.schedule.validated(time.monotonic() - began)
        return metrics

    def _entry(self, metrics: Metrics | None) -> Entry:
        losses = np.mean(self._losses, 0).tolist()
        self._losses = []
        step = self.schedule.step
        rate = (self.learner.settings.learning_rate or 0) * self.schedule.learning_rate_factor
        scores = (metrics.ap, metrics.ap50) if metrics else ()
        return Entry(step, step / self.loader.steps_an_epoch, time.monotonic() - self.started, rate, *losses, *scores)

    def _save(self) -> float:
        """Returns when the next is due."""
        began = time.monotonic()
        standing = self.standing
        schedule = self.schedule
        standing.step = schedule.step
        standing.done = schedule.done
        standing.last_validated = schedule.last_validated
        standing.seconds = began - self.started
        save_state(self.folder / LAST, self.learner, standing)
        return time.monotonic() + max(SAVE_SECONDS, (time.monotonic() - began) / SAVING_SHARE)
