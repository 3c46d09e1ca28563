"""One task's strategy and model as a source of new candidates, to be measured or looked up."""

from __future__ import annotations

import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from ray_msched.errors import Error
from ray_msched.runtime import Measurement, device_lock
from ray_msched.search.candidate import Candidate
from ray_msched.search.events import Handler
from ray_msched.search.learner import Learner
from ray_msched.search.strategy import Proposal, SearchSetup
from ray_msched.search.task import Task, TaskStatus
from ray_msched.search.workers.builder import failure, replayed
from ray_msched.search.workers.population import featurised
from ray_msched.space import MeasureCandidate

DUPLICATE = failure("duplicate", "This program has been measured already.")

_DUPLICATE_PROGRAMS, _DUPLICATE_SCHEDULES = 64, 1024  # in a row, before the space counts as exhausted


class Offer(NamedTuple):
    proposal: Proposal | None
    """None for a starting schedule, which the strategy did not propose."""
    candidate: Candidate


class Proposer:
    """`before_asking` trains the model, if that is due."""

    def __init__(
        self, task: Task, learner: Learner, status: TaskStatus, before_asking: Callable[[], None]
    ) -> None:
        self._task, self._learner, self._status, self._before_asking = task, learner, status, before_asking
        self.strategy_name: str = vars(type(task.strategy)).get("name", type(task.strategy).__name__)
        self.model_name = learner.model.name if task.learns else None
        self.programs: set[str] = set()
        self.has_begun = False
        self._group = zlib.crc32(f"{status.dag.structural_hash} {status.target.key}".encode())
        self._waiting: deque[Offer] = deque()
        self._results: list[tuple[Proposal, Measurement]] = []
        self._schedules: set[int] = set()
        self._same_schedules = self._same_programs = self._stalled = 0
        self._search_seconds = self._model_seconds = 0.0

    def begin(self, setup: SearchSetup) -> None:
        self.has_begun, self._context = True, setup.context
        self._schedules = {candidate.fingerprint for candidate, _ in setup.history}
        for candidate, seconds in setup.history:
            self._learn(candidate, seconds)
        strategy = self._task.strategy
        with self._clocked():
            # Every strategy gets the same start, whether or not it knows what to do with one.
            if not getattr(strategy, "proposes_first", False):
                starts = (self._candidate(MeasureCandidate.of(sch, "default")) for sch in setup.first)
                self._waiting.extend(Offer(None, candidate) for candidate in starts)
            strategy.pre_tuning(setup)

    def next_offer(self) -> Offer | None:
        """A schedule that has not been offered before; None if the strategy has none now."""
        while self._status.ended is None and (self._waiting or self._ask()):
            offer = self._waiting.popleft()
            if offer.candidate.fingerprint not in self._schedules:
                self._schedules.add(offer.candidate.fingerprint)
                self._same_schedules = 0
                return offer
            self._note(offer, DUPLICATE)
            self._same_schedules += 1
            if self._same_schedules >= _DUPLICATE_SCHEDULES:
                self._exhausted()
        return None

    def accepts(self, offer: Offer, program: str | None) -> bool:
        """Whether the offer's program is new, and so a trial. Two schedules may give one source."""
        if program in self.programs:
            self._note(offer, DUPLICATE)
            self._same_programs += 1
            if self._same_programs >= _DUPLICATE_PROGRAMS:
                self._exhausted()
            return False
        self._same_programs = 0
        if program:
            self.programs.add(program)
        return True

    def report(self, offer: Offer, measurement: Measurement, teaches: bool = True) -> None:
        self.count(measurement.seconds)
        if teaches:
            self._learn(offer.candidate, measurement.seconds)
        self._note(offer, measurement)
        self.check_patience()

    def count(self, seconds: float | None) -> None:
        status = self._status
        status.trials += 1
        status.failed += not seconds
        self._stalled = 0 if seconds and seconds < 0.99 * status.best_seconds else self._stalled + 1
        status.best_seconds = min(status.best_seconds, seconds or status.best_seconds)
        status.curve.append(status.best_seconds)

    def check_patience(self) -> None:
        if self._task.patience is not None and self._stalled >= self._task.patience:
            self._status.stop(f"no gain in {self._stalled} trials")

    def handle(self, future: Future[Any], handler: Handler) -> None:
        """Give the strategy the work that it was waiting for. That work may say what `seconds` it took."""
        self._search_seconds += 0.0 if future.exception() else getattr(future.result(), "seconds", 0.0)
        with device_lock().shared(), self._clocked():
            self._notify()
            handler(future)

    def take_costs(self) -> tuple[float, float]:
        """The seconds spent on search and on the model since this was last asked."""
        costs, self._search_seconds, self._model_seconds = (
            (self._search_seconds, self._model_seconds),
            0.0,
            0.0,
        )
        return costs

    def close(self) -> None:
        if self.has_begun:
            self._notify()
            self._task.strategy.post_tuning()

    @contextmanager
    def _clocked(self) -> Iterator[None]:
        began, model_began = time.monotonic(), self._learner.model.seconds
        try:
            yield
        finally:
            in_model = self._learner.model.seconds - model_began
            self._model_seconds += in_model
            self._search_seconds += time.monotonic() - began - in_model

    def _note(self, offer: Offer, measurement: Measurement) -> None:
        if offer.proposal is not None:
            self._results.append((offer.proposal, measurement))

    def _notify(self) -> None:
        if self._results:
            proposals, results = zip(*self._results, strict=True)
            self._results = []
            self._task.strategy.notify_runner_results(list(proposals), list(results))

    def _ask(self) -> bool:
        with device_lock().shared(), self._clocked():
            self._before_asking()
            self._notify()
            batch: Sequence[Proposal] | None = self._task.strategy.generate_measure_candidates()
            self._waiting.extend(Offer(proposal, self._candidate(proposal)) for proposal in batch or ())
        if batch is None:
            self._exhausted()
        return bool(batch)

    def _candidate(self, proposal: Proposal) -> Candidate:
        if isinstance(proposal, MeasureCandidate):
            sch, origin = proposal.sch, proposal.origin or self.strategy_name
        elif not isinstance(proposal, Candidate):
            name = type(self._task.strategy).__name__
            raise Error(f"{name} proposed a {type(proposal).__name__}. Wrap it: MeasureCandidate.of(sch).")
        elif proposal.features is not None or not self._task.learns:
            return proposal
        else:
            sch, origin = replayed(self._context.dag, proposal.trace), proposal.origin
        if not self._task.learns:
            return Candidate.of(sch, origin, predicted=proposal.predicted)
        (candidate,) = featurised(self._context, self._learner.extractor, [(sch, origin)])
        return replace(candidate, predicted=proposal.predicted)

    def _learn(self, candidate: Candidate, seconds: float | None) -> None:
        if self._task.learns and candidate.features is not None:
            self._learner.observe(candidate.features, seconds, self._group, self._status.dag.structural_hash)

    def _exhausted(self) -> None:
        if self._schedules:
            self._status.stop("the search found no new schedule")
            return
        tally = self._context.tally.most_common()
        faults = [
            f"{part} {outcome} {n}" for (part, outcome), n in tally if outcome in ("rejected", "raised")
        ]
        causes = "; ".join([*faults[:3], *filter(None, [self._context.last_error])])
        self._status.stop(f"no schedule was valid ({causes})" if causes else "the strategy proposed nothing")
