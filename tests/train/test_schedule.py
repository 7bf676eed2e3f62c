from types import SimpleNamespace

import pytest

from deploy_rcnn.train import schedule as schedules
from deploy_rcnn.train.schedule import Schedule


@pytest.mark.parametrize(("step", "validation"), [(0.5, 5), (4, 20), (0.05, 100)])
def test_a_timed_run_ends_on_time_with_its_rate_run_down(monkeypatch, step, validation):
    clock = [10.0]
    monkeypatch.setattr(schedules, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    schedule, rates = Schedule(deadline=600, validation_steps=validation / step), []
    while schedule.done < 1:
        rates.append(schedule.learning_rate_factor)
        seconds = step if schedule.step else 20  # as on a GPU
        clock[0] += seconds
        schedule.advance(seconds)
        if schedule.validation_is_due:
            clock[0] += validation
            schedule.validated(validation)
    assert (clock[0], schedule.last_validated) == (pytest.approx(600, abs=step), 1)
    assert (rates[0], max(rates), rates[-1]) == pytest.approx((0, 1, 0), abs=0.02)
