"""Candidates' checks and timings on a GPU, in a process that lasts until one of them fails."""

from __future__ import annotations

import functools
import gc
import math

from ray_msched.runtime.call.cuda.device import device_at
from ray_msched.runtime.measure.cuda.timing import Stopwatch
from ray_msched.runtime.measure.cuda.verify import DeviceCase, DeviceRun
from ray_msched.runtime.measure.measurement import Measurement
from ray_msched.runtime.measure.timing import time_calls
from ray_msched.runtime.measure.trial import COMPARING_SECONDS, HOPELESS_FACTOR, Fixture, Trial, alarm
from ray_msched.runtime.measure.verify import POISONS, WrongResult
from ray_msched.target.driver import CudaError

_KEPT_PROBLEMS = 8  # whose inputs stay on the GPU


class GpuTrials:
    """Uses the first GPU that the process can see."""

    def __init__(self) -> None:
        self._device = device_at(0)
        with self._device.current():
            self._stopwatch = Stopwatch(self._device)
        self._cases = functools.lru_cache(_KEPT_PROBLEMS)(self._uploaded)

    def run(self, trial: Trial, fixture: Fixture) -> Measurement:
        """SIGALRM ends the process, and so the kernel, if a call outlasts the time-out."""
        try:
            with self._device.current():
                return self._measured(trial, fixture)
        except WrongResult as fault:
            return Measurement("wrong", error=str(fault))
        except CudaError as fault:
            return Measurement("crashed", error=str(fault))
        finally:
            alarm(0)
            gc.collect()

    def _uploaded(self, fixture: Fixture) -> list[DeviceCase]:
        return [DeviceCase(case, self._device) for case in fixture.cases]

    def _measured(self, trial: Trial, fixture: Fixture) -> Measurement:
        cases, run = self._cases(fixture), DeviceRun(trial.artifact, self._device)
        for turn, poison in enumerate(POISONS if trial.check else ()):
            which = turn % len(cases)
            samples = fixture.samples[which] if trial.check == "sample" else None
            alarm(trial.timeout)
            run.check(cases[which], poison, samples, lambda: alarm(COMPARING_SECONDS))
        addresses = run.addresses(cases[0])
        run.module.launch(addresses, packs=True)
        enqueue, watch = functools.partial(run.module.launch, addresses), self._stopwatch
        timed = (
            watch.cold(enqueue, trial.artifact.program.target.l2_bytes) if trial.cold else watch.warm(enqueue)
        )

        def batch(calls: int) -> float:
            alarm(2 * trial.timeout)
            return timed(calls)

        batch(1)  # the time to make a graph must not count as warming up
        measurement = time_calls(batch, hopeless_seconds=HOPELESS_FACTOR * (trial.best_seconds or math.inf))
        run.check_guards()
        return measurement
