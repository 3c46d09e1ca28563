"""One task's trials, from its strategy's proposals to rows in the database."""

from __future__ import annotations

import math
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from ray_msched.database import Database, Record
from ray_msched.errors import Error
from ray_msched.runtime import Measurement, Problem, device_lock
from ray_msched.schedule import Schedule
from ray_msched.search.callback import MeasureCallback
from ray_msched.search.candidate import Candidate
from ray_msched.search.dispatch import Dispatcher, Job, Subject
from ray_msched.search.events import Events, Handler
from ray_msched.search.history import History, read_history
from ray_msched.search.learner import Learner
from ray_msched.search.strategy import Proposal, SearchSetup
from ray_msched.search.task import Settings, Task, TaskStatus
from ray_msched.search.transfer import Neighbourhood
from ray_msched.search.workers.builder import failure
from ray_msched.search.workers.pool import Workers
from ray_msched.search.workers.population import featurised
from ray_msched.space import MeasureCandidate

_LEADERS = 8  # kept compiled, in case the first few fail the whole check
_EARLIER_LEADERS = 2
_TRANSFERRED = 6
_DUPLICATE_PROGRAMS, _DUPLICATE_SCHEDULES = 64, 1024  # in a row, before the space counts as exhausted


@dataclass(frozen=True)
class Services:
    """What the tasks of one run share."""

    run: str
    settings: Settings
    database: Database
    workers: Workers
    events: Events
    dispatcher: Dispatcher
    callbacks: Sequence[MeasureCallback]
    neighbourhood: Neighbourhood


@dataclass(eq=False)
class Leader:
    """A working candidate that may become the task's best."""

    job: Job
    record: Record
    is_earlier: bool = False
    is_confirmed: bool = False

    @property
    def seconds(self) -> float:
        return self.record.best_estimate or math.inf


class Trials:
    def __init__(self, task: Task, learner: Learner, services: Services) -> None:
        self.task, self.learner, self._services = task, learner, services
        dag, target = task.context.dag, task.context.target
        self.status = TaskStatus(dag, target, task.weight, task.arm)
        share = services.workers.share
        self.subject = Subject(self.status, share(dag), share(task.problem or Problem(dag)))
        self.leaders: list[Leader] = []
        self.deferred = 0  # futures that the strategy is waiting for
        self.revisiting = 0  # earlier bests that are being built again
        self.resumed_trials = self.resumed_failures = 0
        self.is_settled = False  # a resumed task whose best has won a final
        self.is_closed = False
        self.first_error: str | None = None
        self._workload = services.database.commit_workload(dag)
        self._group = zlib.crc32(f"{self._workload} {services.database.commit_target(target)}".encode())
        self._proposals: deque[Proposal] = deque()
        self._results: list[tuple[Proposal, Measurement]] = []
        self._schedules: set[int] = set()
        self._programs: set[str] = set()
        self._same_schedules = self._same_programs = self._stalled = 0

    def begin(self, expected_trials: int, progress: Callable[[], float]) -> None:
        services, task = self._services, self.task
        extractor = self.learner.extractor if self.task.learns else None
        settings = services.settings
        history = (
            read_history(services.database, task, settings, extractor) if settings.history else History()
        )
        if settings.experiment is not None:
            self._resume(history)
        self._programs = history.programs
        self._schedules = {candidate.fingerprint for candidate, _ in history.timed}
        for candidate, seconds in history.timed:
            self._learn(candidate, seconds)
        for candidate, record in history.best[:_EARLIER_LEADERS]:
            self._revisit(candidate, record)
        # A resumed search must not retrace the random steps that it took before.
        self.context = task.context.fork(zlib.crc32(f"{task.seed} {history.count}".encode()))
        self.context.tally = task.context.tally  # where the caller looks for it
        task.strategy.pre_tuning(
            SearchSetup(
                context=self.context,
                cost_model=self.learner.model,
                extractor=self.learner.extractor,
                expected_trials=expected_trials,
                progress=progress,
                first=task.first,
                transferred=self._transferred() if settings.history and not history.best else (),
                history=history.timed,
                deterministic=settings.deterministic,
                workers=services.workers,
                when_done=self._when_done,
            )
        )

    @property
    def wants_trials(self) -> bool:
        issued = self.status.trials + self.status.in_flight
        return self.status.ended is None and (self.task.trials is None or issued < self.task.trials)

    def next_job(self) -> Job | None:
        """A new candidate, counted as in flight; None if the strategy has none now."""
        while self.status.ended is None and (self._proposals or self._ask()):
            proposal = self._proposals.popleft()
            candidate = self._candidate(proposal)
            if candidate.fingerprint not in self._schedules:
                self._schedules.add(candidate.fingerprint)
                self._same_schedules = 0
                self.status.in_flight += 1
                return self._job(proposal, candidate)
            self._results.append((proposal, _DUPLICATE))
            self._same_schedules += 1
            if self._same_schedules >= _DUPLICATE_SCHEDULES:
                self._exhausted()
        return None

    def notify(self) -> None:
        if self._results:
            proposals, results = zip(*self._results, strict=True)
            self._results = []
            self.task.strategy.notify_runner_results(list(proposals), list(results))

    def close(self) -> None:
        self.notify()
        self.task.strategy.post_tuning()
        self.is_closed = True

    def _transferred(self) -> list[Schedule]:
        if not (self.task.transfers and self.task.learns):
            return []
        settings = self._services.settings
        selection = {"cache": settings.cache, "arm": self.task.arm, "experiment": settings.experiment}
        with device_lock().shared():
            return list(
                islice(self._services.neighbourhood.schedules(self.context, **selection), _TRANSFERRED)
            )

    def _resume(self, history: History) -> None:
        for seconds in history.trials:
            self._count(seconds)
        self.resumed_trials, self.resumed_failures = self.status.trials, self.status.failed
        self.is_settled = not history.best or history.best[0][1].confirmed_seconds is not None
        self._check_patience()

    def _count(self, seconds: float | None) -> None:
        status = self.status
        status.trials += 1
        status.failed += not seconds
        self._stalled = 0 if seconds and seconds < 0.99 * status.best_seconds else self._stalled + 1
        status.best_seconds = min(status.best_seconds, seconds or math.inf)
        status.curve.append(status.best_seconds)

    def _check_patience(self) -> None:
        if self.task.patience is not None and self._stalled >= self.task.patience:
            self.status.stop(f"no gain in {self._stalled} trials")

    def _job(self, proposal: Proposal, candidate: Candidate) -> Job:
        def on_built(job: Job) -> None:
            assert job.built is not None
            if job.built.program in self._programs:
                self.status.in_flight -= 1
                self._results.append((proposal, _DUPLICATE))
                self._same_programs += 1
                if self._same_programs >= _DUPLICATE_PROGRAMS:
                    self._exhausted()
                return
            self._same_programs = 0
            if job.built.program:
                self._programs.add(job.built.program)
            if job.built.failure:
                self._finish(proposal, job, job.built.failure)
            else:
                self._services.dispatcher.time(job)

        return Job(self.subject, candidate, on_built, lambda job: self._finish(proposal, job, _measured(job)))

    def _revisit(self, candidate: Candidate, earlier: Record) -> None:
        """Build an earlier best for the final; if today's source differs, its time is stale, so time it."""
        database = self._services.database

        def on_built(job: Job) -> None:
            assert job.built is not None
            self.revisiting -= 1
            if job.built.failure or job.built.program is None:
                return
            if job.built.program == earlier.program:
                self._lead(Leader(job, earlier, is_earlier=True))
            elif job.built.program not in self._programs:
                self._programs.add(job.built.program)
                self.revisiting += 1
                self.is_settled = False
                self._services.dispatcher.time(job)

        def on_timed(job: Job) -> None:
            assert earlier.id is not None
            self.revisiting -= 1
            record = self._store(job, _measured(job), trial=0)
            if record.seconds:
                database.confirm({earlier.id: record.seconds})
                self._lead(Leader(job, record, is_earlier=True))
            elif not record.blames_machine:
                database.reject(earlier.id, record.status, record.error)

        self.revisiting += 1
        self._services.dispatcher.build(Job(self.subject, candidate, on_built, on_timed))

    def _ask(self) -> bool:
        if self.learner.is_due and not self._services.settings.deterministic:
            self.learner.update()
        with device_lock().shared():
            self.notify()
            batch = self.task.strategy.generate_measure_candidates()
        if batch is None:
            self._exhausted()
        self._proposals.extend(batch or ())
        return bool(batch)

    def _candidate(self, proposal: Proposal) -> Candidate:
        if isinstance(proposal, Candidate):
            return proposal
        if not isinstance(proposal, MeasureCandidate):
            name = type(self.task.strategy).__name__
            raise Error(f"{name} proposed a {type(proposal).__name__}. Wrap it: MeasureCandidate.of(sch).")
        if not self.task.learns:
            return Candidate.of(proposal.sch)
        with device_lock().shared():
            return featurised(self.context, self.learner.extractor, [(proposal.sch, "random")])[0]

    def _when_done(self, future: Future[Any], handler: Handler) -> None:
        def finish(future: Future[Any]) -> None:
            self.deferred -= 1
            if self.status.ended is None and not self.is_closed:
                with device_lock().shared():
                    self.notify()
                    handler(future)

        self.deferred += 1
        self._services.events.when_done(future, finish)

    def _finish(self, proposal: Proposal, job: Job, measurement: Measurement) -> None:
        status, seconds = self.status, measurement.seconds
        record = self._store(job, measurement, trial=status.trials + 1)
        status.in_flight -= 1
        self.is_settled = False
        self._count(seconds)
        if seconds:
            self._lead(Leader(job, record))
        else:
            self.first_error = self.first_error or f"{measurement.status}: {measurement.error}"
        if not record.blames_machine:
            self._learn(job.candidate, seconds)
        self._results.append((proposal, measurement))
        self._check_patience()
        for callback in self._services.callbacks:
            callback.apply(status, record)

    def _store(self, job: Job, measurement: Measurement, trial: int) -> Record:
        assert job.built is not None
        services, strategy = self._services, self.task.strategy
        record = Record(
            run=services.run,
            workload=self._workload,
            target=job.target.key,
            cache=services.settings.cache,
            node=job.node,
            trial=trial,
            program=job.built.program,
            trace=job.candidate.trace.as_json(),
            status=measurement.status,
            error=measurement.error,
            seconds=measurement.seconds,
            predicted=job.candidate.predicted,
            elapsed=services.settings.elapsed,
            cost_model=self.learner.model.name,
            strategy=vars(type(strategy)).get("name", type(strategy).__name__),
            seed=self.task.seed,
            origin=job.candidate.origin,
            arm=self.task.arm,
            build_seconds=job.built.seconds,
            run_seconds=job.timed.seconds if job.timed else None,
            started=job.timed.started if job.timed else None,
        )
        return replace(record, id=services.database.commit_record(record))

    def _lead(self, leader: Leader) -> None:
        ranked = sorted([*self.leaders, leader], key=lambda each: each.seconds)
        self.leaders = [each for place, each in enumerate(ranked) if place < _LEADERS or each.is_earlier]
        self.status.best_seconds = self.leaders[0].seconds

    def _learn(self, candidate: Candidate, seconds: float | None) -> None:
        if self.task.learns and candidate.features is not None:
            self.learner.observe(candidate.features, seconds, self._group)

    def _exhausted(self) -> None:
        if self._schedules:
            self.status.stop("the search found no new schedule")
            return
        tally = self.context.tally.most_common()
        faults = [
            f"{part} {outcome} {n}" for (part, outcome), n in tally if outcome in ("rejected", "raised")
        ]
        causes = "; ".join([*faults[:3], *filter(None, [self.context.last_error])])
        self.status.stop(f"no schedule was valid ({causes})" if causes else "the strategy proposed nothing")


_DUPLICATE = failure("duplicate", "This program has been measured already.")


def _measured(job: Job) -> Measurement:
    assert job.timed is not None
    return job.timed.measurement
