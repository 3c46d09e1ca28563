"""The database as tuning and loading use it."""

from __future__ import annotations

import functools
import json
import math
import os
import platform
import secrets
import sqlite3
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any, Self

from ray_msched.database import rows
from ray_msched.database.file import DatabaseError, SqliteFile
from ray_msched.database.record import Brief, Record, Run
from ray_msched.database.standing import settle
from ray_msched.ir import ComputeDAG
from ray_msched.ir.bands import typical, typical_flops
from ray_msched.ir.dtypes import itemsize
from ray_msched.target import Target


class Database:
    """Trials by workload and device. Every change is committed before its method returns.

    Wherever a method takes `dag` or `target`, the structural hash or the key will do as well.
    """

    def __init__(self, path: str | os.PathLike[str], *, readonly: bool = False) -> None:
        self.file = SqliteFile(path, readonly=readonly)

    @property
    def path(self) -> Path:
        return self.file.path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.file.close()

    # Writing

    def commit_workload(self, dag: ComputeDAG) -> str:
        """Store the DAG, unless one of the same structure is there, and return its hash."""
        size = typical(
            dag, lambda each: sum(math.prod(t.shape) * itemsize(t.dtype) for t in each.inputs + each.outputs)
        )
        name, text = rows.stored(dag.name, str), rows.as_text(dag.as_json())
        with self.file.writing() as connection:
            connection.execute(
                "INSERT OR IGNORE INTO workloads VALUES (?, ?, ?, ?, ?)",
                (dag.structural_hash, name, float(typical_flops(dag)), float(size), text),
            )
        return dag.structural_hash

    def commit_target(self, target: Target) -> str:
        with self.file.writing() as connection:
            connection.execute(
                "INSERT OR IGNORE INTO targets VALUES (?, ?)", (target.key, rows.as_text(target.as_json()))
            )
        return target.key

    def begin_run(self, settings: Mapping[str, Any], *, experiment: str | None = None) -> str:
        """Store the settings and library versions. Runs that share an `experiment` can be read as one."""
        run = Run(
            id=f"{datetime.now(UTC):%Y%m%d-%H%M%S.%f}-{secrets.token_hex(2)}",
            experiment=rows.stored(experiment, str),
            started=time.time(),
            ended=None,
            settings=dict(settings),
            versions=_versions(),
            summary=None,
        )
        with self.file.writing() as connection:
            rows.insert_run(connection, run)
        return run.id

    def end_run(self, run: str, summary: Mapping[str, Any]) -> None:
        with self.file.writing() as connection:
            connection.execute(
                "UPDATE runs SET ended = ?, summary = ? WHERE number = ?",
                (time.time(), rows.as_text(dict(summary)), rows.run_number(connection, run)),
            )

    def commit_record(self, record: Record) -> int:
        return self.commit_records([record])[0]

    def commit_records(self, records: Iterable[Record]) -> list[int]:
        """All of them or none, and far sooner than one by one."""
        ids, unsettled = [], set()
        with self.file.writing() as connection:
            for record in records:
                id, run, task = rows.insert_record(connection, record)
                ids.append(id)
                if record.confirmed_seconds is not None:
                    unsettled.add((run, task))
            for run, task in unsettled:
                settle(connection, run, task)
        return ids

    def confirm(self, seconds: Mapping[int, float]) -> None:
        """Store the finalists' repeat timings, by record id. They replace earlier repeat timings."""
        with self.file.writing() as connection:
            for id, value in seconds.items():
                if not 0 < value < math.inf:
                    raise DatabaseError(f"Record {id} cannot have taken {value} s.\nFix: reject it instead.")
                connection.execute(
                    "UPDATE records SET confirmed_seconds = ?, revised = ? WHERE id = ?",
                    (float(value), time.time(), int(id)),
                )
            for run, task in {_place(connection, id)[:2] for id in seconds}:
                settle(connection, run, task)

    def commit_audit(self, seconds: Mapping[int, float | None], chosen: Collection[int]) -> None:
        """Store timings that no ranking uses, by record id; None erases one. `chosen` won their searches."""
        with self.file.writing() as connection:
            connection.executemany(
                """UPDATE records SET audit_seconds = :seconds, chosen = :chosen, revised = :now
                WHERE id = :id AND (audit_seconds IS NOT :seconds OR chosen IS NOT :chosen)""",
                [
                    {"id": id, "seconds": value, "chosen": 1 if id in chosen else None, "now": time.time()}
                    for id, value in seconds.items()
                ],
            )

    def reject(self, id: int, status: str, error: str | None) -> None:
        """Turn a record into a failure. Wrong numbers condemn all the task's trials of its program."""
        if status == "ok":
            raise DatabaseError("A rejected record cannot be 'ok'.\nFix: give the kind of failure.")
        with self.file.writing() as connection:
            run, task, program = _place(connection, id)
            rejected = {int(id): run}
            if status == "wrong" and program:
                query = "SELECT id, run FROM records WHERE task = ? AND program = ? AND status = 'ok'"
                rejected.update(connection.execute(query, (task, program)))
            connection.executemany(
                """UPDATE records SET status = ?, error = ?, seconds = NULL, confirmed_seconds = NULL,
                audit_seconds = NULL, chosen = NULL, revised = ? WHERE id = ?""",
                [(status, rows.stored(error, str), time.time(), each) for each in rejected],
            )
            for run in set(rejected.values()):
                settle(connection, run, task)

    # Reading

    def top_k(
        self,
        dag: ComputeDAG | str,
        target: Target | str,
        k: int,
        *,
        cache: str = "warm",
        run: str | None = None,
        arm: str | None = None,
        experiment: str | None = None,
    ) -> list[Record]:
        """The best `k` working records, best first, each program once. `standing.py` has the order."""
        source, values = _selection(dag, target, cache, run, arm, experiment)
        query = f"SELECT program, {rows.RECORD_FIELDS} {source} AND standing > 0 ORDER BY standing, seconds"
        best: dict[object, Record] = {}
        with self.file.reading() as connection, closing(connection.execute(query, values)) as cursor:
            while len(best) < k and (row := cursor.fetchone()):
                program, id = row[:2]
                if (program or id) not in best:
                    best[program or id] = rows.decode_record(row[1:])
        return list(best.values())

    def records(
        self,
        dag: ComputeDAG | str,
        target: Target | str,
        *,
        cache: str = "warm",
        run: str | None = None,
        arm: str | None = None,
        experiment: str | None = None,
    ) -> Iterator[Record]:
        """The task's records as they are now, failures included, oldest first."""
        source, values = _selection(dag, target, cache, run, arm, experiment)
        ids = self._column(f"SELECT records.id {source} ORDER BY records.id", *values)
        return map(self.record, ids)

    def briefs(
        self,
        dag: ComputeDAG | str,
        target: Target | str,
        *,
        cache: str = "warm",
        run: str | None = None,
        experiment: str | None = None,
    ) -> list[Brief]:
        """The same records as `records` gives, without their traces and most of their fields."""
        source, values = _selection(dag, target, cache, run, None, experiment)
        fields = ", ".join(["records.id", "runs.id", *Brief._fields[2:]])
        return list(
            map(Brief._make, self.file.query(f"SELECT {fields} {source} ORDER BY records.id", *values))
        )

    def record(self, id: int) -> Record:
        query = f"SELECT {rows.RECORD_FIELDS} FROM records {rows.RECORD_JOINS} WHERE records.id = ?"
        with self.file.reading() as connection:
            row = connection.execute(query, (int(id),)).fetchone()
            if row is None:
                raise _no_record(id)
            return rows.decode_record(row)

    def has_workload(self, dag: ComputeDAG | str) -> bool:
        return bool(self._column("SELECT 1 FROM workloads WHERE hash = ?", _hash(dag)))

    def workload(self, structural_hash: str) -> ComputeDAG:
        with self.file.explained():
            for text in self._column("SELECT dag FROM workloads WHERE hash = ?", structural_hash):
                return ComputeDAG.from_json(json.loads(text))
        raise DatabaseError(f"{self.path} has no workload {structural_hash}.\nFix: tune it first.")

    def workloads(self) -> list[ComputeDAG]:
        return [self.workload(each) for each in self._column("SELECT hash FROM workloads ORDER BY rowid")]

    def tolerances(self) -> list[float]:
        """Those that its workloads have."""
        query = "SELECT DISTINCT json_extract(dag, '$.structure.tolerance') AS t FROM workloads WHERE t > 0"
        return self._column(query)

    def targets(self, dag: ComputeDAG | str | None = None) -> list[Target]:
        """The devices on which `dag` has records; without it, on which any workload has."""
        query = """SELECT target FROM targets
            WHERE key IN (SELECT target FROM tasks WHERE workload = coalesce(?, workload)) ORDER BY rowid"""
        texts = self._column(query, None if dag is None else _hash(dag))
        with self.file.explained():
            return [Target.from_json(json.loads(text)) for text in texts]

    def runs(self, *, experiment: str | None = None) -> list[Run]:
        """Oldest first."""
        query = (
            f"SELECT {rows.RUN_FIELDS} FROM runs WHERE experiment IS coalesce(?, experiment) ORDER BY started"
        )
        with self.file.explained():
            return [rows.decode_run(row) for row in self.file.query(query, experiment)]

    def last_elapsed(self, run: str) -> float | None:
        """How far into the run its last record came. A killed run has no other account of its time."""
        query = "SELECT max(elapsed) FROM records WHERE run = (SELECT number FROM runs WHERE id = ?)"
        return self._column(query, run)[0]

    def count(self) -> int:
        """The number of records."""
        return self._column("SELECT count(*) FROM records")[0]

    def _column(self, query: str, *values: object) -> list[Any]:
        return [value for (value,) in self.file.query(query, *values)]


def _selection(
    dag: ComputeDAG | str,
    target: Target | str,
    cache: str,
    run: str | None,
    arm: str | None,
    experiment: str | None,
) -> tuple[str, list[str]]:
    """The FROM and WHERE clauses for some of a task's records, and their values."""
    rows.check_cache(cache)
    conditions = ["task = (SELECT id FROM tasks WHERE workload = ? AND target = ? AND cache = ?)"]
    values = [_hash(dag), target if isinstance(target, str) else target.key, cache]
    for condition, value in (
        ("run = (SELECT number FROM runs WHERE id = ?)", run),
        ("run IN (SELECT number FROM runs WHERE experiment = ?)", experiment),
        ("arm = ?", arm),
    ):
        if value is not None:
            conditions.append(condition)
            values.append(value)
    index = "records_by_standing" if run is None else "records_by_run"
    return f"FROM records INDEXED BY {index} {rows.RECORD_JOINS} WHERE {' AND '.join(conditions)}", values


def _hash(dag: ComputeDAG | str) -> str:
    return dag if isinstance(dag, str) else dag.structural_hash


def _place(connection: sqlite3.Connection, id: int) -> tuple[int, int, str | None]:
    row = connection.execute("SELECT run, task, program FROM records WHERE id = ?", (int(id),)).fetchone()
    if row is None:
        raise _no_record(id)
    return row


def _no_record(id: int) -> DatabaseError:
    return DatabaseError(f"This database has no record {id}.\nFix: use the id that commit_record returned.")


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "sqlite": sqlite3.sqlite_version}
    for package in ("ray-msched", "numpy", "ray", "torch"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
