"""Places builds and timings on nodes, and repeats work that was lost with its worker.

A timing needs its whole node, which leaves cores idle while the last builds end. So a node
alternates: it builds on every slot, and then times a burst of what has been built. A GPU is a node of its
own, which times whatever is ready while its machine builds on.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

from ray_msched.database.record import NODE_FAILED
from ray_msched.runtime import Measurement, Problem
from ray_msched.search.candidate import Candidate
from ray_msched.search.events import Events
from ray_msched.search.task import Settings, TaskStatus
from ray_msched.search.workers.builder import Builder, Built, build_candidate, failure
from ray_msched.search.workers.nodes import Node, timing_nodes
from ray_msched.search.workers.pool import NodeLost, WorkerLost, Workers
from ray_msched.search.workers.runner import Entry, Runner, Timed, prepare, time_burst, time_finalists
from ray_msched.target import Target

_CRASHES = 3  # of a worker, before the candidate is blamed
_TRIES = 3  # on a machine that fails, before the candidate is left for a later run
_BURST_SECONDS = 2.0  # so that records arrive steadily even when kernels are slow
_GPU_BURST = 4
_PATIENCE = 2.0  # seconds that a built candidate waits for a burst to fill


@dataclass(frozen=True, eq=False)
class Subject:
    """A task, with the handles by which workers know its DAG and its problem."""

    status: TaskStatus
    dag: Any
    problem: Any


@dataclass(eq=False)
class Job:
    subject: Subject
    candidate: Candidate
    on_built: Callable[[Job], None]
    on_timed: Callable[[Job], None]
    number: int = 0
    built: Built | None = None
    timed: Timed | None = None
    node: str | None = None
    crashes: int = 0
    mishaps: int = 0
    since: float = field(default_factory=time.monotonic)

    @property
    def target(self) -> Target:
        return self.subject.status.target

    def entry(self, problem: int = 0) -> Entry:
        assert self.built is not None and self.built.artifact is not None
        return Entry(problem, self.built.artifact, self.candidate, self.subject.status.best_seconds)


class Dispatcher:
    """With `settings.deterministic`, results are held until all are in, and then given in order."""

    def __init__(
        self, workers: Workers, events: Events, builder: Builder, runner: Runner, settings: Settings
    ) -> None:
        self._workers, self._events, self._settings = workers, events, settings
        self._builder, self._runner = workers.share(builder), workers.share(runner)
        self._nodes: Sequence[Node] = ()
        self._offers: dict[Target, list[Node]] = {}
        self._room: dict[Target, int] = {}
        self._kinds: dict[Target, set[str]] = {}
        self._unbuilt: deque[Job] = deque()
        self._untimed: dict[Target, deque[Job]] = defaultdict(deque)
        self._held: list[tuple[Job, Callable[[Job], None]]] = []
        self._running: set[Future[Any]] = set()
        self._building: Counter[str] = Counter()
        self._timing: set[str] = set()
        self._in_flight: Counter[Target] = Counter()
        self._handles: dict[object, tuple[Any, Any]] = {}
        self._callers: dict[bytes, bytes] = {}
        self._jobs = 0
        self.may_time = True
        """While false, builds run on to a second burst."""
        self.build_seconds, self.run_seconds = 0.3, 0.05  # running means

    @property
    def is_idle(self) -> bool:
        return not self._running and not any(self._in_flight.values()) and not self._held

    def subject(self, status: TaskStatus, problem: Problem | None = None) -> Subject:
        """The tasks of one workload share its handles."""
        if (key := (status.dag, problem)) not in self._handles:
            share = self._workers.share
            self._handles[key] = share(status.dag), share(problem or Problem(status.dag))
        return Subject(status, *self._handles[key])

    def run_until_idle(self, target: Target) -> None:
        """For jobs that need no strategy. Those that lose their last node are dropped."""
        while not self.is_idle:
            self.refresh()
            if not self.offers(target):
                self.drop_waiting(target)
            self.release_held()
            self.start_bursts(hurry=not self._unbuilt)
            self.start_builds()
            self._events.handle(0.1 * bool(self._running))

    def refresh(self) -> None:
        if (nodes := self._workers.nodes()) != self._nodes:
            self._nodes, self._offers = nodes, {}

    def offers(self, target: Target) -> list[Node]:
        """The nodes that time `target`, provided that some node can build it."""
        if target not in self._offers:
            nodes = timing_nodes(self._nodes, target)
            # A task's times stay comparable only if it keeps to the kinds of node that it began on.
            kinds = self._kinds[target] = self._kinds.get(target) or {node.target.key for node in nodes}
            buildable = any(node.can_build(target) for node in self._nodes)
            self._offers[target] = [node for node in self._nodes if buildable and node.target.key in kinds]
            self._room[target] = sum(map(_burst_size, self._offers[target]))
            if target.kind == "cuda":
                self._room[target] += sum(node.slots for node in self._nodes if node.can_build(target))
        return self._offers[target]

    def room(self, target: Target) -> int:
        """How many candidates keep the target's nodes busy."""
        return self._room[target] if self.offers(target) else 0

    def has_room(self, target: Target) -> bool:
        return not self._is_full(target) and not self._unbuilt and self._builder_for(target) is not None

    def seconds_to_finish(self, target: Target) -> float:
        """How long a candidate submitted now would take to be built and timed."""
        queued = 1 + self._in_flight[target] / max(len(self.offers(target)), 1)
        return self.build_seconds + queued * self.run_seconds

    def prepare(self, subject: Subject) -> None:
        """Compute the reference on one slot of each node, beside the first builds."""

        def finish(node: Node, future: Future[None]) -> None:
            self._building[node.id] -= 1
            with contextlib.suppress(WorkerLost):  # the first burst will prepare again
                future.result()

        for node in self.offers(subject.status.target):
            self._building[node.id] += 1
            future = self._workers.submit_timing(node, prepare, self._runner, subject.problem)
            self._watch(future, functools.partial(finish, node))

    def build(self, job: Job) -> None:
        job.number = self._jobs = self._jobs + 1
        self._in_flight[job.target] += 1
        self._unbuilt.append(job)
        self.start_builds()

    def time(self, job: Job) -> None:
        job.since, job.crashes, job.mishaps = time.monotonic(), 0, 0
        self._in_flight[job.target] += 1
        self._untimed[job.target].append(job)

    def compare(self, jobs: Sequence[Job], then: Callable[[Future[list[Measurement]]], None]) -> bool:
        """Time finalists together, if a node is free."""
        for node in self.offers(jobs[0].target):
            if node.id not in self._timing:
                entries, cache = [job.entry() for job in jobs], self._settings.cache
                self._time_on(node, then, time_finalists, entries, cache, jobs[0].subject.problem)
                return True
        return False

    def start_builds(self) -> None:
        for _ in range(len(self._unbuilt)):
            if node := self._builder_for(self._unbuilt[0].target):
                self._start_build(node, self._unbuilt.popleft())
            else:
                self._unbuilt.rotate(-1)

    def start_bursts(self, hurry: bool) -> None:
        """Unless in a `hurry`, only where a burst is full or has waited long."""
        for target, waiting in self._untimed.items():
            for node in self.offers(target) if waiting and self.may_time else ():
                is_free = node.id not in self._timing and not self._building[node.id]
                if waiting and is_free and (hurry or self._burst_is_due(node, target)):
                    self._start_burst(node, waiting)

    def release_held(self) -> None:
        if self._held and not any(self._in_flight.values()):
            held, self._held = self._held, []
            for job, handler in sorted(held, key=lambda pair: pair[0].number):
                handler(job)

    def drop_waiting(self, target: Target) -> list[Job]:
        """Withdraw the target's jobs that no worker has."""
        dropped = [job for job in self._unbuilt if job.target == target] + list(self._untimed.pop(target, ()))
        self._unbuilt = deque(job for job in self._unbuilt if job.target != target)
        self._in_flight[target] -= len(dropped)
        return dropped

    def abandon(self) -> None:
        for future in self._running:
            self._events.forget(future)
            self._workers.cancel(future)
        for work in (self._running, self._unbuilt, self._untimed, self._held, self._in_flight):
            work.clear()
        self._building.clear()
        self._timing.clear()

    def _is_full(self, target: Target) -> bool:
        room = self.room(target)
        return self._in_flight[target] >= (room if self.may_time else 2 * room)

    def _burst_is_due(self, node: Node, target: Target) -> bool:
        waiting = self._untimed[target]
        overdue = node.host is not None or time.monotonic() - waiting[0].since > _PATIENCE
        return overdue or len(waiting) >= _burst_size(node) or (self._is_full(target) and not self._unbuilt)

    def _builder_for(self, target: Target) -> Node | None:
        free = [n for n in self._nodes if self._building[n.id] < n.slots and n.id not in self._timing]
        able = [node for node in free if node.can_build(target) and not self._is_draining(node)]
        return max(able, key=lambda node: node.slots - self._building[node.id], default=None)

    def _is_draining(self, node: Node) -> bool:
        return self.may_time and any(
            waiting
            and self.offers(target)
            and node.target.key in self._kinds[target]
            and self._burst_is_due(node, target)
            for target, waiting in self._untimed.items()
        )

    def _watch(self, future: Future[Any], then: Callable[[Future[Any]], None]) -> None:
        def finish(future: Future[Any]) -> None:
            self._running.remove(future)
            then(future)

        self._running.add(future)
        self._events.when_done(future, finish)

    def _time_on(
        self, node: Node, then: Callable[[Future[Any]], None], function: Any, *arguments: Any
    ) -> None:
        def finish(future: Future[Any]) -> None:
            self._timing.remove(node.id)
            then(future)

        self._timing.add(node.id)
        self._watch(self._workers.submit_timing(node, function, self._runner, *arguments), finish)

    def _start_build(self, node: Node, job: Job) -> None:
        def finish(future: Future[Built]) -> None:
            self._building[node.id] -= 1
            try:
                job.built = future.result()
            except WorkerLost as loss:
                if not _is_to_blame(job, loss):
                    self._unbuilt.appendleft(job)
                    return
                job.built = Built(None, 0.0, failure=failure("build_failed", _blame(loss)))
            if _deserves_another_try(job, job.built.failure):
                self._unbuilt.append(job)
                return
            if artifact := job.built.artifact:  # each comes with its own copy of the one caller
                caller = self._callers.setdefault(artifact.caller, artifact.caller)
                job.built = replace(job.built, artifact=replace(artifact, caller=caller))
            self.build_seconds += 0.25 * (job.built.seconds - self.build_seconds)
            self._deliver(job, node, job.on_built)

        self._building[node.id] += 1
        arguments = self._builder, job.subject.dag, job.target, job.candidate
        self._watch(self._workers.submit(node, build_candidate, *arguments), finish)

    def _start_burst(self, node: Node, waiting: deque[Job]) -> None:
        # After a crash, one at a time, so that the innocent are not blamed.
        size = 1 if any(job.crashes for job in waiting) else min(_burst_size(node), len(waiting))
        jobs = [waiting.popleft() for _ in range(size)]

        def finish(future: Future[list[Timed]]) -> None:
            try:
                results = future.result()
            except WorkerLost as loss:
                blamed = [_is_to_blame(job, loss) for job in jobs] == [True]
                results = [Timed(failure("crashed", _blame(loss)), time.time(), 0.0)] if blamed else []
            self._untimed[jobs[0].target].extendleft(reversed(jobs[len(results) :]))
            for job, timed in zip(jobs, results, strict=False):
                if _deserves_another_try(job, timed.measurement):
                    self._untimed[job.target].append(job)
                    continue
                job.timed = timed
                self.run_seconds += 0.25 * (timed.seconds - self.run_seconds)
                self._deliver(job, node, job.on_timed)

        subjects = list(dict.fromkeys(job.subject for job in jobs))
        entries = [job.entry(subjects.index(job.subject)) for job in jobs]
        limit = min(_BURST_SECONDS, self._settings.seconds_left)
        problems = [subject.problem for subject in subjects]
        self._time_on(node, finish, time_burst, entries, self._settings.cache, limit, *problems)

    def _deliver(self, job: Job, node: Node, handler: Callable[[Job], None]) -> None:
        job.node = node.name
        self._in_flight[job.target] -= 1
        if self._settings.deterministic:
            self._held.append((job, handler))
        else:
            handler(job)


def _burst_size(node: Node) -> int:
    if node.host:
        return _GPU_BURST
    return 1 if node.slots == 1 else min(4 * node.slots, node.slots + 24)


def _deserves_another_try(job: Job, result: Measurement | None) -> bool:
    if result is None or result.status != NODE_FAILED:
        return False
    job.mishaps += 1
    return job.mishaps < _TRIES


def _is_to_blame(job: Job, loss: WorkerLost) -> bool:
    job.crashes += not isinstance(loss, NodeLost)
    return job.crashes >= _CRASHES


def _blame(loss: WorkerLost) -> str:
    return f"Its worker process died {_CRASHES} times: {loss}"
