"""A large experiment: its arms and its nodes are dealt to several drivers, and this one only records."""

from __future__ import annotations

import itertools
import json
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

from ray_msched.database import Database, Record
from ray_msched.errors import Error
from ray_msched.search.audit import Audit
from ray_msched.search.callback import MeasureCallback
from ray_msched.search.driver import Outcome, Parts, recorded_run
from ray_msched.search.learner import Learner
from ray_msched.search.rounds import Entrant
from ray_msched.search.share import Assignment, Change, Share, TaskKey, key_of
from ray_msched.search.task import Settings, Task, TaskStatus
from ray_msched.search.workers.nodes import Node, timing_nodes
from ray_msched.search.workers.pool import WorkerLost, Workers

NODES_FOR_A_DRIVER = 16


class RemoteShare(Protocol):
    def call(self, method: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """One of `Share`'s methods, on the share."""

    def close(self) -> None: ...


@runtime_checkable
class DivisibleWorkers(Protocol):
    def divide(self, machines: Sequence[Sequence[str]]) -> list[RemoteShare]:
        """A share for each list of node ids. Nodes that join later go to any one of them."""


def count_drivers(tasks: Sequence[Task], workers: Workers, settings: Settings) -> int:
    """Each needs an arm, and a machine for each target."""
    if settings.experiment is None or settings.trials or not isinstance(workers, DivisibleWorkers):
        return 1
    nodes, targets = workers.nodes(), {task.context.target for task in tasks}
    machines = [{node.host or node.id for node in timing_nodes(nodes, target)} for target in targets]
    timers = {node.id for target in targets for node in timing_nodes(nodes, target)}
    wanted = settings.drivers or math.ceil(len(timers) / NODES_FOR_A_DRIVER)
    return max(min(wanted, len({task.arm for task in tasks}), *map(len, machines)), 1)


def run_in_shares(
    count: int,
    tasks: Sequence[Task],
    database: Database,
    workers: Workers,
    settings: Settings,
    parts: Parts,
    callbacks: Sequence[MeasureCallback],
    description: Mapping[str, Any],
) -> list[Outcome]:
    assert isinstance(workers, DivisibleWorkers)
    hands = deal_tasks(tasks, count)
    with recorded_run(tasks, database, settings, description) as (run, summary), ExitStack() as stack:
        machines = deal_machines(workers.nodes(), [len(hand) for hand in hands])
        remotes = [stack.enter_context(closing(remote)) for remote in workers.divide(machines)]
        try:
            runs = database.runs(experiment=settings.experiment)
            followers = []
            for remote, hand in zip(remotes, hands, strict=True):
                earlier = _earlier(hand, database, settings)
                work = Assignment(hand, run, runs, earlier, settings, settings.elapsed, parts)
                followers.append(_Follower(remote, work, database, callbacks))
            while following := [each for each in followers if not each.is_done]:
                futures.wait([each.changes for each in following], return_when=futures.FIRST_COMPLETED)
                for follower in following:
                    follower.step()
            outcomes: dict[int, Outcome] = {}
            for follower in followers:
                outcomes |= follower.outcomes(summary)
            _audit(tasks, remotes, run, database, settings)
        except WorkerLost as loss:
            raise Error(
                f"A driver of this experiment was lost: {loss}\nFix: run it again, which resumes."
            ) from loss
    return [outcomes[id(task)] for task in tasks]


def deal_tasks(tasks: Sequence[Task], count: int) -> list[list[Task]]:
    """Whole arms, by seed, so that each share has a mixture of methods."""
    arms = defaultdict(list)
    for task in sorted(tasks, key=lambda task: task.seed):
        arms[task.arm].append(task)
    hands: list[list[Task]] = [[] for _ in range(count)]
    for place, arm in enumerate(arms.values()):
        hands[place * count // len(arms)] += arm
    return hands


def deal_machines(nodes: Sequence[Node], loads: Sequence[int]) -> list[list[str]]:
    """Each kind in proportion to the loads."""
    dealt: list[list[str]] = [[] for _ in loads]
    counts: Counter[tuple[int, object]] = Counter()
    for node in (node for node in nodes if not node.host):
        kind = frozenset(gpu.target.key for gpu in node.devices) or node.target.key
        share = min(range(len(loads)), key=lambda each: (counts[each, kind] / loads[each], len(dealt[each])))
        counts[share, kind] += 1
        dealt[share].append(node.id)
    return dealt


class _Follower:
    """Repeats one share's changes in the database, and tells the callbacks."""

    def __init__(
        self, remote: RemoteShare, work: Assignment, database: Database, callbacks: Sequence[MeasureCallback]
    ) -> None:
        self._remote, self._work, self._database, self._callbacks = remote, work, database, callbacks
        self._ids = [0, *(record.id or 0 for record in work.earlier)]  # by the share's id
        self._statuses = {
            _key(task): TaskStatus(task.context.dag, task.context.target, task.weight, task.arm)
            for task in work.tasks
        }
        for record in work.earlier:
            self._count(record)
        self._search = remote.call(Share.search, work)
        self._ask()
        self.is_done = False

    def step(self) -> None:
        if not self.changes.done():
            return
        changes: list[Change] = self.changes.result()
        self._apply(changes)
        self.is_done = self._is_last
        if self.is_done:
            self._search.result()  # an error there ends the run at once
        else:
            self._ask()

    def outcomes(self, summary: dict[str, float]) -> dict[int, Outcome]:
        """By the task's identity."""
        endings, sums = self._search.result()
        for name, value in sums.items():
            summary[name] += value
        outcomes = {}
        for task, ending in zip(self._work.tasks, endings, strict=True):
            record = ending.record and self._database.record(self._ids[ending.record.id])
            status = replace(ending.status, dag=task.context.dag)
            rest = ending.artifact, ending.first_error, Learner(task.cost_model)
            outcomes[id(task)] = Outcome(task, self._work.run, status, record, *rest)
        return outcomes

    def _ask(self) -> None:
        self._is_last = self._search.done()
        stops = {key: status.ended for key, status in self._statuses.items() if status.ended}
        self.changes = self._remote.call(Share.changes, stops)

    def _apply(self, changes: list[Change]) -> None:
        for method, group in itertools.groupby(changes, lambda change: change[0]):
            if method == "commit_record":
                self._commit([record for _, record in group])
            elif method == "confirm":
                self._database.confirm({self._ids[id]: s for _, each in group for id, s in each.items()})
            else:
                for _, id, status, error in group:
                    self._database.reject(self._ids[id], status, error)

    def _commit(self, records: list[Record]) -> None:
        for record, id in zip(records, self._database.commit_records(records), strict=True):
            self._ids.append(id)
            status = self._count(record)
            if record.trial:  # a repeat timing is not a trial
                for callback in self._callbacks:
                    callback.apply(status, replace(record, id=id, trace=json.loads(record.trace)))

    def _count(self, record: Record) -> TaskStatus:
        status = self._statuses[key_of(record)]
        if record.trial:
            status.trials, status.failed = status.trials + 1, status.failed + (not record.seconds)
            status.best_seconds = min(status.best_seconds, record.seconds or math.inf)
            status.curve.append(status.best_seconds)
        return status


def _key(task: Task) -> TaskKey:
    return task.arm, task.context.dag.structural_hash, task.context.target.key


def _earlier(tasks: Sequence[Task], database: Database, settings: Settings) -> list[Record]:
    return [
        record
        for task in tasks
        for record in database.records(
            task.context.dag,
            task.context.target,
            cache=settings.cache,
            arm=task.arm,
            experiment=settings.experiment,
        )
    ]


def _audit(
    tasks: Sequence[Task], remotes: Sequence[RemoteShare], run: str, database: Database, settings: Settings
) -> None:
    """Entrants are dealt at random, so that no arm is judged on the nodes that it was tuned on."""
    audits = []
    work: list[list[tuple[Task, dict[int, Entrant]]]] = [[] for _ in remotes]
    for task in {_key(task)[1:]: task for task in tasks}.values():
        audit = Audit(TaskStatus(task.context.dag, task.context.target), run, database, settings)
        if audit.is_due:
            audits.append(audit)
            entrants = list(audit.entrants(0.0).items())
            random.Random(len(entrants)).shuffle(entrants)
            for number, own in enumerate(work):
                own.append((task, dict(entrants[number :: len(remotes)])))
    calls = [remote.call(Share.audit, own) for remote, own in zip(remotes, work, strict=True)]
    seconds = {id: value for call in calls for id, value in call.result().items()}
    for audit in audits:
        audit.commit(seconds)
