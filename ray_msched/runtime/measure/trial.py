"""One candidate's check and timing, in a process that is thrown away afterwards."""

from __future__ import annotations

import math
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from ray_msched.runtime.call.kernel import Kernel
from ray_msched.runtime.call.library import LoadError, NotAKernel
from ray_msched.runtime.call.memory import aligned_copy, fenced_copy
from ray_msched.runtime.measure.measurement import Measurement, Status
from ray_msched.runtime.measure.problem import Problem
from ray_msched.runtime.measure.timing import WINDOW_SECONDS, Batch, time_calls, time_in_turns
from ray_msched.runtime.measure.verify import NUMPY_OFFSET, POISONS, GuardedRun, WrongResult, choose_sample
from ray_msched.runtime.measure.yardstick import Yardstick
from ray_msched.runtime.toolchain.build import Artifact

# Wide enough that a wave of noise, which can halve the machine's speed, drops no contender.
HOPELESS_FACTOR = 3.0
_CONTENDING_FACTOR = 1.05
COMPARING_SECONDS = 600.0


@dataclass(frozen=True)
class Trial:
    problem: str
    artifact: Artifact
    timeout: float
    check: str | None  # "sample", "whole", or None for one that has passed already
    cold: bool = False
    best_seconds: float | None = None
    is_timed: bool = True


class Fixture:
    """A problem's inputs and reference, laid out once for all of its trials."""

    def __init__(self, problem: Problem) -> None:
        rng = np.random.default_rng(problem.seed % 2**64)
        self.cases, self.drift_cases = problem.cases, problem.drift_cases
        self.yardstick = Yardstick()
        self.fenced = [[fenced_copy(array) for array in case.inputs] for case in self.cases]
        self.samples = [[choose_sample(expected, rng) for expected in case.expected] for case in self.cases]
        timed = self.cases[0].inputs
        timed[:] = [aligned_copy(array, NUMPY_OFFSET) for array in timed]
        self.bytes = sum(
            2 * sum(array.nbytes for array in case.inputs) + 16 * sum(np.size(e.value) for e in case.expected)
            for case in self.cases + self.drift_cases
        )


def run_trial(trial: Trial, fixture: Fixture) -> tuple[Measurement, float | None]:
    """Also gives the yardstick's time, if it ran. SIGALRM ends a call that outlasts the time-out."""
    hopeless = HOPELESS_FACTOR * trial.best_seconds if trial.best_seconds else math.inf
    run = GuardedRun(trial.artifact)
    try:
        checked = [_check(trial, fixture, run, turn) for turn in range(len(POISONS))] if trial.check else []
        for case in fixture.drift_cases if trial.check else ():
            alarm(trial.timeout)
            run.check(case, case.inputs, POISONS[0], None, lambda: alarm(COMPARING_SECONDS))
        # The checks were calls too, though cold ones: for a slow kernel they settle the matter.
        if checked and (not trial.is_timed or min(checked) > max(hopeless, WINDOW_SECONDS / 2)):
            return Measurement("ok", min(checked), calls=len(checked), stopped_early=True), None
        timed = _time(trial, fixture, run, hopeless)
        run.check_guards()
    except WrongResult as fault:
        return Measurement("wrong", error=str(fault)), None
    except LoadError as fault:
        status: Status = "build_failed" if isinstance(fault, NotAKernel) else "node_failed"
        return Measurement(status, error=str(fault)), None
    return timed


def _check(trial: Trial, fixture: Fixture, run: GuardedRun, turn: int) -> float:
    which = turn % len(fixture.cases)
    samples = fixture.samples[which] if trial.check == "sample" else None
    alarm(trial.timeout)
    return run.check(
        fixture.cases[which],
        fixture.fenced[which],
        POISONS[turn],
        samples,
        lambda: alarm(COMPARING_SECONDS),
    )


def _time(
    trial: Trial, fixture: Fixture, run: GuardedRun, hopeless: float
) -> tuple[Measurement, float | None]:
    batch, yardstick = _batch(trial, fixture, run, trial.artifact), fixture.yardstick.artifact
    if yardstick is None or trial.cold:
        return time_calls(batch, hopeless_seconds=hopeless, is_warm=trial.check is not None), None
    rival = _batch(trial, fixture, GuardedRun(yardstick), yardstick, run.outputs)
    contending = fixture.yardstick.usual_seconds / (_CONTENDING_FACTOR * (trial.best_seconds or math.inf))
    return time_in_turns(batch, rival, hopeless_seconds=hopeless, contending_speed=contending)


def _batch(
    trial: Trial, fixture: Fixture, run: GuardedRun, artifact: Artifact, outputs: Sequence[np.ndarray] = ()
) -> Batch:
    """Makes the call that a user makes, with its constants packed beforehand."""
    arrays, outputs = fixture.cases[0].inputs, tuple(outputs or run.outputs)
    alarm(trial.timeout)
    caller, inputs = run.bind(arrays)
    kernel = Kernel(artifact, _caller=caller)
    out = outputs[0] if len(outputs) == 1 else outputs

    def warm_batch(calls: int) -> float:
        alarm(trial.timeout)
        start = perf_counter()
        for _ in range(calls):
            kernel(*inputs, out=out)
        return perf_counter() - start

    def cold_batch(calls: int) -> float:
        seconds = 0.0
        for _ in range(calls):
            alarm(COMPARING_SECONDS)
            for array in (*arrays, *outputs, *caller.idle_scratch, caller.packed):
                if array is not None:
                    caller.evict(array)
            seconds += warm_batch(1)
        return seconds

    return cold_batch if trial.cold else warm_batch


def alarm(seconds: float) -> None:
    signal.setitimer(signal.ITIMER_REAL, seconds)
