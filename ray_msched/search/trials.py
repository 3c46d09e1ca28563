"""One task's trials, from its strategy's proposals to rows in the database."""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from ray_msched.database import Database, Record
from ray_msched.runtime import Measurement, device_lock
from ray_msched.schedule import Schedule
from ray_msched.search.callback import MeasureCallback
from ray_msched.search.candidate import Candidate
from ray_msched.search.dispatch import Dispatcher, Job
from ray_msched.search.events import Events, Handler
from ray_msched.search.history import History
from ray_msched.search.learner import Learner
from ray_msched.search.proposer import Offer, Proposer
from ray_msched.search.strategy import SearchSetup
from ray_msched.search.task import Settings, Task, TaskStatus
from ray_msched.search.transfer import Neighbourhood
from ray_msched.search.workers.pool import Workers

LEADERS = 8  # kept compiled, in case the first few fail the whole check
_EARLIER_LEADERS = 2
_TRANSFERRED = 6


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
    """Its strategy starts only when the task is first asked for a job."""

    def __init__(self, task: Task, learner: Learner, services: Services, history: History) -> None:
        self.task, self.learner, self._services, self._history = task, learner, services, history
        dag, target = task.context.dag, task.context.target
        self.status = TaskStatus(dag, target, task.weight, task.arm)
        self.subject = services.dispatcher.subject(self.status, task.problem)
        self.leaders: list[Leader] = []
        self.deferred = 0  # futures that the strategy is waiting for
        self.revisiting = 0  # earlier bests that are being built again
        self.resumed_trials = self.resumed_failures = 0
        self.is_settled = False  # a resumed task whose best has won a final
        self.is_closed = False
        self.first_error: str | None = None
        self._proposer = Proposer(task, learner, self.status, self._train_if_due)

    def resume(self, expected_trials: int, progress: Callable[[], float]) -> None:
        self._expected_trials, self._progress = expected_trials, progress
        history, best = self._history, self._history.best
        self._proposer.programs.update(brief.program for brief in history.briefs if brief.program)
        if self._services.settings.experiment is not None:
            for brief in history.briefs:
                if brief.trial:  # a repeat timing is not a trial
                    self._proposer.count(brief.seconds)
            self.resumed_trials, self.resumed_failures = self.status.trials, self.status.failed
            self.is_settled = not best or best[0].confirmed_seconds is not None
            self._proposer.check_patience()
        for candidate, record in islice(filter(None, map(history.candidate, best)), _EARLIER_LEADERS):
            self._revisit(candidate, record)

    def _begin(self) -> None:
        task, settings, history = self.task, self._services.settings, self._history
        # A resumed search must not retrace the random steps that it took before.
        self.context = task.context.fork(zlib.crc32(f"{task.seed} {history.count}".encode()))
        self.context.tally = task.context.tally  # where the caller looks for it
        self._proposer.begin(
            SearchSetup(
                context=self.context,
                cost_model=self.learner.model,
                extractor=self.learner.extractor,
                expected_trials=self._expected_trials,
                progress=self._progress,
                first=(*task.first, *(task.find_first() if task.find_first else ())),
                transferred=self._transferred() if settings.history and not history.best else (),
                history=history.timed(self.learner.extractor if task.learns else None),
                deterministic=settings.deterministic,
                workers=self._services.workers,
                when_done=self._when_done,
            )
        )

    @property
    def wants_trials(self) -> bool:
        issued = self.status.trials + self.status.in_flight
        return self.status.ended is None and (self.task.trials is None or issued < self.task.trials)

    def next_job(self) -> Job | None:
        """A new candidate, counted as in flight; None if the strategy has none now."""
        if not self._proposer.has_begun:
            self._begin()
        if (offer := self._proposer.next_offer()) is None:
            return None
        self.status.in_flight += 1
        return self._job(offer)

    def close(self) -> None:
        self._proposer.close()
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

    def _job(self, offer: Offer) -> Job:
        def on_built(job: Job) -> None:
            assert job.built is not None
            if not self._proposer.accepts(offer, job.built.program):
                self.status.in_flight -= 1
            elif job.built.failure:
                self._finish(offer, job, job.built.failure)
            else:
                self._services.dispatcher.time(job)

        return Job(
            self.subject, offer.candidate, on_built, lambda job: self._finish(offer, job, _measured(job))
        )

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
            elif job.built.program not in self._proposer.programs:
                self._proposer.programs.add(job.built.program)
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

    def _train_if_due(self) -> None:
        if self.learner.is_due and not self._services.settings.deterministic:
            self.learner.update()

    def _when_done(self, future: Future[Any], handler: Handler) -> None:
        def finish(future: Future[Any]) -> None:
            self.deferred -= 1
            if self.status.ended is None and not self.is_closed:
                self._proposer.handle(future, handler)

        self.deferred += 1
        self._services.events.when_done(future, finish)

    def _finish(self, offer: Offer, job: Job, measurement: Measurement) -> None:
        record = self._store(job, measurement, trial=self.status.trials + 1)
        self.status.in_flight -= 1
        self.is_settled = False
        self._proposer.report(offer, measurement, teaches=not record.blames_machine)
        if measurement.seconds:
            self._lead(Leader(job, record))
        else:
            self.first_error = self.first_error or f"{measurement.status}: {measurement.error}"
        for callback in self._services.callbacks:
            callback.apply(self.status, record)

    def _store(self, job: Job, measurement: Measurement, trial: int) -> Record:
        assert job.built is not None
        services, (search_seconds, model_seconds) = self._services, self._proposer.take_costs()
        record = Record(
            run=services.run,
            workload=self.status.dag.structural_hash,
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
            cost_model=self._proposer.model_name,
            strategy=self._proposer.strategy_name,
            seed=self.task.seed,
            origin=job.candidate.origin,
            arm=self.task.arm,
            variant=job.candidate.trace.variant,
            by_size=json.dumps(measurement.by_size) if measurement.by_size else None,
            build_seconds=job.built.seconds,
            run_seconds=job.timed.seconds if job.timed else None,
            started=job.timed.started if job.timed else None,
            search_seconds=search_seconds,
            model_seconds=model_seconds + self.learner.take_unclaimed_seconds(),
        )
        return replace(record, id=services.database.commit_record(record))

    def _lead(self, leader: Leader) -> None:
        ranked = sorted([*self.leaders, leader], key=lambda each: each.seconds)
        self.leaders = [each for place, each in enumerate(ranked) if place < LEADERS or each.is_earlier]
        self.status.best_seconds = self.leaders[0].seconds


def _measured(job: Job) -> Measurement:
    assert job.timed is not None
    return job.timed.measurement
