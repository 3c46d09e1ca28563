"""The loop that spends a run's budget on its tasks. It waits for no node in particular."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cost_models import CostModelError
from ray_msched.database import Database, DatabaseError, Record
from ray_msched.errors import Error
from ray_msched.runtime import Artifact
from ray_msched.search.audit import Audit, time_entrants
from ray_msched.search.budget import Budget
from ray_msched.search.callback import MeasureCallback
from ray_msched.search.dispatch import Dispatcher, Job
from ray_msched.search.events import Events
from ray_msched.search.final import hold_finals
from ray_msched.search.history import Histories
from ray_msched.search.learner import Learner, TorchImport
from ray_msched.search.strategy import BATCH_SIZE
from ray_msched.search.task import Settings, Task, TaskStatus
from ray_msched.search.task_scheduler import GradientBased, TaskScheduler
from ray_msched.search.transfer import Neighbourhood
from ray_msched.search.trials import Services, Trials
from ray_msched.search.workers.builder import Builder, LocalBuilder
from ray_msched.search.workers.pool import Workers, ask_for_node
from ray_msched.search.workers.runner import LocalRunner, Runner

_TICK = 0.1  # seconds between looks at the clock and the nodes, when nothing happens
_GRACE = 0.4  # seconds for which late work is awaited, since killing its worker costs more
_TASKS_IN_A_WAVE = 256
_SILENCE = 30.0  # seconds that a strategy may say "wait" with nothing to wait for


@dataclass(frozen=True)
class Outcome:
    """How one task ended. `record` and `artifact` are its best, if anything worked."""

    task: Task
    run: str
    status: TaskStatus
    record: Record | None
    artifact: Artifact | None
    first_error: str | None
    learner: Learner


class Parts(NamedTuple):
    builder: Builder
    runner: Runner
    scheduler: TaskScheduler


def run_tasks(
    tasks: Sequence[Task],
    database: Database,
    workers: Workers,
    settings: Settings,
    *,
    builder: Builder | None = None,
    runner: Runner | None = None,
    scheduler: TaskScheduler | None = None,
    callbacks: Sequence[MeasureCallback] = (),
    description: Mapping[str, Any] | None = None,
) -> list[Outcome]:
    """Tune `tasks` under one budget. `description` is stored with the run."""
    parts = Parts(builder or LocalBuilder(), runner or LocalRunner(), scheduler or GradientBased())
    with recorded_run(tasks, database, settings, description) as (run, summary):
        return search(tasks, run, database, workers, settings, parts, callbacks, summary)


@contextlib.contextmanager
def recorded_run(
    tasks: Sequence[Task], database: Database, settings: Settings, description: Mapping[str, Any] | None
) -> Iterator[tuple[str, dict[str, float]]]:
    """Gives the run's id, and the sums that are stored as its summary however it ends."""
    names = ("trials", "seconds", "cache", "history", "deterministic")
    stated = {name: getattr(settings, name) for name in names}
    run = database.begin_run(stated | dict(description or {}), experiment=settings.experiment)
    summary: dict[str, float] = dict.fromkeys(
        ("trials", "failed", "training_seconds", "prediction_seconds"), 0
    )
    try:
        commit_tasks(tasks, database)
        yield run, summary
    except BaseException as error:
        with contextlib.suppress(DatabaseError):  # it may be what failed
            database.end_run(
                run, summary | {"wall_seconds": settings.elapsed, "stopped_by": type(error).__name__}
            )
        if isinstance(error, CostModelError):
            raise Error(str(error)) from error
        raise
    database.end_run(run, summary | {"wall_seconds": settings.elapsed})


def commit_tasks(tasks: Sequence[Task], database: Database) -> None:
    for dag in dict.fromkeys(task.context.dag for task in tasks):
        database.commit_workload(dag)
    for target in dict.fromkeys(task.context.target for task in tasks):
        database.commit_target(target)


def search(
    tasks: Sequence[Task],
    run: str,
    database: Database,
    workers: Workers,
    settings: Settings,
    parts: Parts,
    callbacks: Sequence[MeasureCallback],
    summary: dict[str, float],
) -> list[Outcome]:
    events = Events()
    dispatcher = Dispatcher(workers, events, parts.builder, parts.runner, settings)
    services = Services(
        run, settings, database, workers, events, dispatcher, callbacks, Neighbourhood(database)
    )
    learners = {id(task.cost_model): Learner(task.cost_model) for task in tasks}
    outcomes: dict[int, Outcome] = {}
    try:
        for wave in _waves(tasks, settings):
            histories = Histories(database, settings)
            everyone = [
                Trials(task, learners[id(task.cost_model)], services, histories.of(task)) for task in wave
            ]
            try:
                _Driver(everyone, services, parts.scheduler).run()
            finally:
                summary["trials"] += sum(each.status.trials - each.resumed_trials for each in everyone)
                summary["failed"] += sum(each.status.failed - each.resumed_failures for each in everyone)
            outcomes |= {id(trials.task): _outcome(trials, run) for trials in everyone}
    except BaseException:
        dispatcher.abandon()
        raise
    finally:
        summary["training_seconds"] += sum(each.model.training_seconds for each in learners.values())
        summary["prediction_seconds"] += sum(each.model.prediction_seconds for each in learners.values())
    return [outcomes[id(task)] for task in tasks]


def _waves(tasks: Sequence[Task], settings: Settings) -> list[list[Task]]:
    """A few workloads at a time, with all their arms, unless they share a budget. That bounds the memory."""
    if settings.trials or settings.seconds or settings.arm_trials or not all(task.trials for task in tasks):
        return [list(tasks)]
    by_workload = defaultdict(list)
    for task in tasks:
        by_workload[task.context.dag].append(task)
    waves: list[list[Task]] = [[]]
    for rivals in by_workload.values():
        if waves[-1] and len(waves[-1]) + len(rivals) > _TASKS_IN_A_WAVE:
            waves.append([])
        waves[-1] += rivals
    return waves


class _Driver:
    def __init__(self, everyone: list[Trials], services: Services, scheduler: TaskScheduler) -> None:
        self._everyone, self._services, self._scheduler = everyone, services, scheduler
        self._settings, self._dispatcher = services.settings, services.dispatcher
        self._learners = list(dict.fromkeys(trials.learner for trials in everyone))
        self._budget = Budget(everyone, self._settings, self._dispatcher)
        self._offered_at = {trials.status.target: time.monotonic() for trials in everyone}
        self._busy_at = time.monotonic()
        self._round: list[Job] = []

    def run(self) -> None:
        self._dispatcher.refresh()
        self._dispatcher.prepare(self._everyone[0].subject)
        TorchImport.begin([trials.task for trials in self._everyone], self._settings)
        budget, slots = self._budget, sum(node.slots for node in self._services.workers.nodes())
        for trials in self._everyone:
            trials.resume(budget.expected_trials(trials, slots), functools.partial(budget.progress, trials))
        while self._step():
            self._services.events.handle(_TICK)
        self._dispatcher.abandon()
        for trials in self._everyone:
            trials.close()
        hold_finals(self._everyone, self._services)
        if self._settings.audits:
            self._hold_audits()
        for learner in self._learners:
            if learner.is_ready and learner.update_seconds < self._settings.seconds_left:
                learner.update()

    def _hold_audits(self) -> None:
        services = self._services
        built = {leader.record.id: leader.job.built for trials in self._everyone for leader in trials.leaders}
        for trials in {(t.status.dag.structural_hash, t.status.target): t for t in self._everyone}.values():
            audit = Audit(trials.status, services.run, services.database, self._settings)
            if audit.is_due:
                entrants = audit.entrants(self._dispatcher.run_seconds, built)
                audit.commit(time_entrants(trials.subject, entrants, self._dispatcher, self._settings))

    def _step(self) -> bool:
        """Start whatever can be started, and say whether the search goes on."""
        dispatcher = self._dispatcher
        dispatcher.refresh()
        self._end_tasks_without_nodes()
        dispatcher.release_held()
        dispatcher.may_time = not TorchImport.running()  # a timer that waited for it would hold up the builds
        dispatcher.start_bursts(hurry=False)
        dispatcher.start_builds()
        if self._settings.deterministic:
            self._feed_round()
        else:
            self._feed()
        live = self._budget.live()
        if self._settings.wait_for_nodes:
            self._ask_for_nodes(live)
        is_breeding = any(trials.deferred for trials in live)
        dispatcher.start_bursts(hurry=not is_breeding)
        if is_breeding or not dispatcher.is_idle or not all(dispatcher.offers(t.status.target) for t in live):
            self._busy_at = time.monotonic()
        elif time.monotonic() - self._busy_at > _SILENCE:
            for trials in live:
                trials.status.stop(f"the strategy proposed nothing for {_SILENCE:g} s")
        is_owed_a_kernel = any(
            not t.leaders and (t.status.in_flight or t.revisiting or t in live) for t in self._everyone
        )
        if self._budget.search_seconds_left() < -_GRACE and not is_owed_a_kernel:
            return False
        return bool(live or self._round) or not dispatcher.is_idle

    def _ask_for_nodes(self, live: list[Trials]) -> None:
        for target in {trials.status.target for trials in live}:
            if not self._dispatcher.has_room(target):
                ask_for_node(self._services.workers, target.kind)

    def _feed(self) -> None:
        """Fill the free slots. A task whose strategy says "wait" leaves its turn to the others."""
        waiting: set[Trials] = set()
        while roomy := set(filter(self._dispatcher.has_room, self._offered_at)):
            able = [t for t in self._budget.live() if t not in waiting and t.status.target in roomy]
            if not able:
                return
            trials = self._choose(able)
            if job := trials.next_job():
                self._dispatcher.build(job)
            else:
                waiting.add(trials)

    def _feed_round(self) -> None:
        """Gather a batch while nothing is in flight, so that no decision depends on who finishes first."""
        if not self._dispatcher.is_idle:
            return
        for learner in self._learners:
            learner.update_for_all()
        waiting: set[Trials] = set()
        while len(self._round) < BATCH_SIZE and (
            able := [t for t in self._budget.live() if t not in waiting]
        ):
            if any(trials.deferred for trials in able):
                return
            trials = self._choose(able)
            if job := trials.next_job():
                self._round.append(job)
            elif not trials.deferred:
                waiting.add(trials)
        jobs, self._round = self._round, []
        for job in jobs:
            self._dispatcher.build(job)

    def _choose(self, able: list[Trials]) -> Trials:
        by_status = {trials.status: trials for trials in self._budget.furthest_behind(able)}
        choice = self._scheduler.next_task(list(by_status))
        if choice not in by_status:
            name = type(self._scheduler).__name__
            raise Error(f"{name}.next_task returned {choice!r}. Return one of the tasks that it is given.")
        return by_status[choice]

    def _end_tasks_without_nodes(self) -> None:
        for target, offered_at in self._offered_at.items():
            if self._dispatcher.offers(target):
                self._offered_at[target] = time.monotonic()
            elif time.monotonic() - offered_at >= min(
                self._settings.wait_for_nodes, self._settings.seconds_left
            ):
                dropped = self._dispatcher.drop_waiting(target)
                for trials in self._everyone:
                    if trials.status.target == target:
                        trials.status.is_stranded |= trials.status.ended is None
                        trials.status.stop(f"no node is left for {target.name}; run again to resume")
                        lost = sum(job.subject is trials.subject for job in dropped)
                        trials.status.in_flight = max(trials.status.in_flight - lost, 0)
                        trials.revisiting = 0


def _outcome(trials: Trials, run: str) -> Outcome:
    best = trials.leaders[0] if trials.leaders else None
    trials.status.in_flight = 0
    trials.status.best_seconds = best.seconds if best else math.inf
    artifact = best.job.entry().artifact if best else None
    record = best.record if best else None
    return Outcome(trials.task, run, trials.status, record, artifact, trials.first_error, trials.learner)
