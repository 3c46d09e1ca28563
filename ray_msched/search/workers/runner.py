"""Checking and timing compiled candidates. This runs on a worker of the target."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ray_msched.database.record import NODE_FAILED
from ray_msched.errors import Error
from ray_msched.runtime import Artifact, Measurement, Measurer, Problem
from ray_msched.runtime.measure.lock import timing_lock
from ray_msched.schedule import Trace
from ray_msched.search.candidate import Candidate
from ray_msched.search.workers.builder import failure
from ray_msched.search.workers.gpus import current_gpu
from ray_msched.target import Gpu


@dataclass(frozen=True)
class RunInput:
    problem: Problem
    artifact: Artifact
    trace: Trace
    best_seconds: float | None = None
    """The time to beat: a candidate far behind it needs no careful timing."""
    cache: str = "warm"


class Runner(Protocol):
    """May also have `prepare`, `device`, `compare` and `close`, as `LocalRunner` does."""

    def run(self, job: RunInput) -> Measurement:
        """Return a failure to blame the program. An exception is the machine's fault."""


class LocalRunner:
    """Checks and times on the machine where it is called, in a child process that stays loaded."""

    def __init__(self, timeout: float | None = None) -> None:
        self.timeout = timeout
        self._open: dict[Gpu | None, Measurer] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": {}}

    def prepare(self, problem: Problem) -> None:
        """Load the inputs and compute the reference, unless that is done."""
        self._measurer.prepare(problem)

    def device(self) -> contextlib.AbstractContextManager[None]:
        """Held around a burst of runs, so that other work is cleared away once for all of them."""
        return timing_lock(current_gpu()).exclusive()

    def run(self, job: RunInput) -> Measurement:
        return self._measurer.measure(
            job.problem, job.artifact, best_seconds=job.best_seconds, timeout=self.timeout, cache=job.cache
        )

    def compare(self, jobs: Sequence[RunInput]) -> list[Measurement]:
        """Check the finalists of one problem whole, and time them interleaved."""
        return self._measurer.compare(jobs[0].problem, [job.artifact for job in jobs], cache=jobs[0].cache)

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    @property
    def _measurer(self) -> Measurer:
        gpu = current_gpu()
        return self._open.get(gpu) or self._open.setdefault(gpu, Measurer(gpu))


@dataclass(frozen=True)
class Entry:
    """One candidate of a burst."""

    problem: int
    """Its position among the burst's problems."""
    artifact: Artifact
    candidate: Candidate
    best_seconds: float = math.inf


@dataclass(frozen=True)
class Timed:
    measurement: Measurement
    started: float
    seconds: float


def prepare(runner: Runner, *problems: Problem) -> None:
    if hasattr(runner, "prepare"):
        for problem in problems:
            runner.prepare(problem)


def time_burst(
    runner: Runner, entries: Sequence[Entry], cache: str, limit: float, *problems: Problem
) -> list[Timed]:
    """Time entries from the first on, starting none after `limit` seconds."""
    deadline = time.monotonic() + limit
    prepare(runner, *problems)
    best = {entry.problem: entry.best_seconds for entry in entries}
    results: list[Timed] = []
    with runner.device() if hasattr(runner, "device") else contextlib.nullcontext():
        for entry in _until(deadline, entries):
            to_beat = best[entry.problem] if best[entry.problem] < math.inf else None
            job = RunInput(problems[entry.problem], entry.artifact, entry.candidate.trace, to_beat, cache)
            started, began = time.time(), time.monotonic()
            measurement = _run(runner, job)
            results.append(Timed(measurement, started, time.monotonic() - began))
            best[entry.problem] = min(best[entry.problem], measurement.seconds or math.inf)
    return results


def time_finalists(
    runner: Runner, entries: Sequence[Entry], cache: str, problem: Problem
) -> list[Measurement]:
    jobs = [RunInput(problem, entry.artifact, entry.candidate.trace, None, cache) for entry in entries]
    # A subclass that changes `run` alone must not have its finalists timed by other means.
    owner = next(cls for cls in type(runner).__mro__ if cls is object or {"run", "compare"} & set(vars(cls)))
    if "compare" in vars(owner):
        try:
            return [_checked(each) for each in runner.compare(jobs)]  # type: ignore[attr-defined]
        except Exception as error:
            return [failure(NODE_FAILED, error)] * len(jobs)
    return [_run(runner, job) for job in jobs]


def _until(deadline: float, entries: Sequence[Entry]) -> Iterator[Entry]:
    for entry in entries:
        yield entry
        if time.monotonic() > deadline:
            return


def _run(runner: Runner, job: RunInput) -> Measurement:
    try:
        return _checked(runner.run(job))
    except Exception as error:
        return failure(NODE_FAILED, error)


def _checked(measurement: Measurement) -> Measurement:
    if not isinstance(measurement, Measurement):
        raise Error(f"The runner returned {measurement!r}. Return a Measurement.")
    if measurement.status != "ok":
        return failure(measurement.status, measurement.error or "")
    if not 0 < (measurement.seconds or 0) < math.inf:
        return failure("unusable_time", f"The runner reported {measurement.seconds} seconds.")
    return measurement
