from types import SimpleNamespace

import pytest

from deploy_rcnn.train import schedule as schedules
from deploy_rcnn.train.schedule import Schedule


@pytest.mark.parametrize(("step", "validation"), [(0.5, 5), (4, 20), (0.05, 100)])
def test_a_timed_run_ends_on_time_with_its_rate_run_down(monkeypatch, step, validation):
    clock = [10.0]
    monkeypatch.setattr(schedules, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    schedule, validated, rates = Schedule(deadline=600, validation_seconds=validation), 0, []
    while schedule.done < 1:
        rates.append(schedule.learning_rate_factor)
        clock[0] += step
        schedule.advance(step)
        if schedule.validation_is_due(validated):
            clock[0], validated = clock[0] + validation, schedule.done
    assert (clock[0], validated) == (pytest.approx(600, abs=step), 1)
    assert (rates[0], max(rates), rates[-1]) == pytest.approx((0, 1, 0), abs=0.02)
