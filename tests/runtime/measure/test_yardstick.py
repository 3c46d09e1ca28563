import pytest

from ray_msched.runtime import Measurement
from ray_msched.runtime.measure import timing
from ray_msched.runtime.measure.timing import time_in_turns
from ray_msched.runtime.measure.yardstick import Yardstick


def settled(usual):
    yardstick = Yardstick()
    yardstick.correct("first", Measurement("ok", usual), None)
    for _ in range(5):
        yardstick.correct("other", Measurement("ok", usual), usual)
    return yardstick


def test_a_slow_moment_is_not_held_against_a_candidate():
    assert settled(1e-3).correct("new", Measurement("ok", 1.17e-3), 1.3e-3).seconds == pytest.approx(0.9e-3)


def test_a_stalled_yardstick_cannot_make_a_candidate_look_many_times_faster():
    assert settled(1e-3).correct("new", Measurement("ok", 1.4e-3), 20e-3).seconds == pytest.approx(1e-3)


def test_corrections_do_not_compound_when_the_yardstick_is_replaced():
    yardstick = settled(1e-3)
    times = [yardstick.correct(n, Measurement("ok", 0.5e-3), 5e-3).seconds for n in range(50)]
    assert min(times) >= 0.5e-3 / 1.4 * 0.999


def test_a_much_faster_kernel_becomes_the_yardstick():
    yardstick = settled(1e-3)
    assert yardstick.artifact == "first"
    yardstick.correct("fast", Measurement("ok", 0.2e-3), 1e-3)
    assert yardstick.artifact == "fast"


def test_turns_give_both_times():
    timed, beside = time_in_turns(lambda calls: calls * 2e-4, lambda calls: calls * 3e-4, hopeless_seconds=1)
    assert (timed.seconds, beside) == pytest.approx((2e-4, 3e-4))


def test_only_a_contender_gets_more_than_three_turns(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(timing, "perf_counter", lambda: clock[0])

    def taking(seconds):
        def batch(calls):
            clock[0] += calls * seconds
            return calls * seconds

        return batch

    behind, contender = (
        time_in_turns(taking(seconds), taking(1.25e-3), hopeless_seconds=1, contending_speed=0.95)[0]
        for seconds in (1.5e-3, 1.3e-3)
    )
    assert (behind.calls, behind.stopped_early, contender.calls) == (3, False, 8)
