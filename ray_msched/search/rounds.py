"""Timing a fixed set of candidates in shuffled rounds, so that a drifting device favours none of them."""

from __future__ import annotations

import random
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from ray_msched.runtime import Measurement
from ray_msched.search.candidate import Candidate
from ray_msched.search.dispatch import Dispatcher, Job, Subject
from ray_msched.search.workers.builder import Built


@dataclass(eq=False)
class Entrant:
    candidate: Candidate
    built: Built | None = None
    timings: list[float] = field(default_factory=list)
    failure: Measurement | None = None
    run_seconds: float = 0.0
    """What its first check and timing took."""


class Rounds:
    """`on_result` is called after each build and each timing."""

    def __init__(
        self,
        subject: Subject,
        dispatcher: Dispatcher,
        seed: int,
        on_result: Callable[[], None] = lambda: None,
    ) -> None:
        self._subject, self._dispatcher, self._on_result = subject, dispatcher, on_result
        self._order = random.Random(seed)

    def build(self, entrants: Iterable[Entrant]) -> None:
        for entrant in entrants:
            if entrant.built is None:
                self._dispatcher.build(self._job(entrant))
        self._dispatcher.run_until_idle(self._subject.status.target)

    def time(self, entrants: Collection[Entrant], rounds: int) -> None:
        for _ in range(rounds):
            able = [each for each in entrants if each.built and each.built.artifact and not each.failure]
            for entrant in self._order.sample(able, len(able)):
                self._dispatcher.time(self._job(entrant))
            self._dispatcher.run_until_idle(self._subject.status.target)

    def _job(self, entrant: Entrant) -> Job:
        def on_built(job: Job) -> None:
            assert job.built is not None
            entrant.built, entrant.failure = job.built, job.built.failure
            self._on_result()

        def on_timed(job: Job) -> None:
            assert job.timed is not None
            entrant.run_seconds = entrant.run_seconds or job.timed.seconds
            if seconds := job.timed.measurement.seconds:
                entrant.timings.append(seconds)
            else:
                entrant.failure = job.timed.measurement
            self._on_result()

        return Job(self._subject, entrant.candidate, on_built, on_timed, built=entrant.built)
