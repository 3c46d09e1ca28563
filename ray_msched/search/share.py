"""Some of an experiment's arms, searched on some of its nodes by a process of their own.

It keeps a scratch database, and the run's driver repeats each change to that in the real one.
"""

from __future__ import annotations

import queue
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ray_msched.database import Database, Record, rows
from ray_msched.database.record import Run
from ray_msched.runtime import Artifact
from ray_msched.runtime.toolchain.scratch import scratch_folder
from ray_msched.search.audit import time_entrants
from ray_msched.search.dispatch import Dispatcher
from ray_msched.search.driver import Parts, commit_tasks, search
from ray_msched.search.events import Events
from ray_msched.search.rounds import Entrant
from ray_msched.search.task import Settings, Task, TaskStatus
from ray_msched.search.workers.pool import Workers

TaskKey = tuple[str | None, str, str]  # the arm, the workload's hash and the target's key
Change = tuple[Any, ...]  # a method of Database, and its arguments

_GATHERING_SECONDS = 0.25


@dataclass(frozen=True)
class Assignment:
    """What a share is to search. `earlier` are its arms' records, which get the ids 1, 2, ... there."""

    tasks: list[Task]
    run: str
    runs: list[Run]
    earlier: list[Record]
    settings: Settings
    elapsed: float
    parts: Parts


class Ending(NamedTuple):
    status: TaskStatus
    record: Record | None
    artifact: Artifact | None
    first_error: str | None


class Share:
    """`changes` is called from another thread than the rest."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._changes: queue.SimpleQueue[Change] = queue.SimpleQueue()
        self._stops: dict[TaskKey, str] = {}

    def search(self, given: Assignment) -> tuple[list[Ending], dict[str, float]]:
        self._parts = given.parts
        self._settings = replace(given.settings, started=time.monotonic() - given.elapsed, audits=False)
        summary: dict[str, float] = dict.fromkeys(
            ("trials", "failed", "training_seconds", "prediction_seconds"), 0
        )
        with scratch_folder() as folder, _Journal(Path(folder, "share.db"), self._changes) as database:
            commit_tasks(given.tasks, database)
            with database.file.writing() as connection:
                for run in given.runs:
                    rows.insert_run(connection, run)
            database.commit_records(given.earlier)
            arguments = given.run, database, self._workers, self._settings, given.parts
            outcomes = search(given.tasks, *arguments, [self], summary)
        return [
            Ending(each.status, each.record, each.artifact, each.first_error) for each in outcomes
        ], summary

    def audit(self, work: Sequence[tuple[Task, Mapping[int, Entrant]]]) -> dict[int, float]:
        dispatcher = Dispatcher(
            self._workers, Events(), self._parts.builder, self._parts.runner, self._settings
        )
        dispatcher.refresh()
        seconds: dict[int, float] = {}
        for task, entrants in work:
            subject = dispatcher.subject(TaskStatus(task.context.dag, task.context.target), task.problem)
            seconds |= time_entrants(subject, entrants, dispatcher, self._settings)
        return seconds

    def changes(self, stops: Mapping[TaskKey, str]) -> list[Change]:
        """Those since the last call.

        `stops` has the tasks that the driver's callbacks have ended, and why.
        """
        self._stops |= stops
        time.sleep(_GATHERING_SECONDS)
        return [self._changes.get() for _ in range(self._changes.qsize())]

    def apply(self, task: TaskStatus, record: Record) -> None:
        if reason := self._stops.get(key_of(record)):
            task.stop(reason)

    def close(self) -> None:
        self._workers.close()


class _Journal(Database):
    def __init__(self, path: Path, changes: queue.SimpleQueue[Change]) -> None:
        super().__init__(path)
        self._changes = changes

    def commit_record(self, record: Record) -> int:
        record = replace(record, trace=rows.as_text(record.trace).encode())
        id = super().commit_record(record)
        self._changes.put(("commit_record", record))
        return id

    def confirm(self, seconds: Mapping[int, float]) -> None:
        super().confirm(seconds)
        self._changes.put(("confirm", dict(seconds)))

    def reject(self, id: int, status: str, error: str | None) -> None:
        super().reject(id, status, error)
        self._changes.put(("reject", id, status, error))


def key_of(record: Record) -> TaskKey:
    return record.arm, record.workload, record.target
