"""The whole database as plain rows, fast enough for a million, without traces."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ray_msched.database.schema import VALUE_COLUMNS
from ray_msched.database.store import Database

Rows = list[tuple[Any, ...]]

# `run` and `task` are the first values of the rows of `run_rows` and `task_rows`.
RECORD_COLUMNS: dict[str, type] = {"id": int, "run": int, "task": int, "serial": int}
RECORD_COLUMNS |= {"standing": float, "revised": float} | VALUE_COLUMNS
RUN_COLUMNS: dict[str, type] = {"number": int, "run": str, "experiment": str}
TASK_COLUMNS: dict[str, type] = {"number": int, "workload": str, "workload_hash": str, "target": str}
TASK_COLUMNS |= {"cache": str, "flops": float, "bytes": float}


def record_rows(database: Database) -> Iterator[Rows]:
    """In chunks. Runs and tasks are never removed, so those that are read afterwards cover every record."""
    with database.file.reading() as connection:
        cursor = connection.execute(f"SELECT {', '.join(RECORD_COLUMNS)} FROM records ORDER BY id")
        while chunk := cursor.fetchmany(4096):
            yield chunk


def run_rows(database: Database) -> Rows:
    return database.file.query("SELECT number, id, experiment FROM runs")


def task_rows(database: Database) -> Rows:
    return database.file.query(
        "SELECT id, name, hash, target, cache, flops, bytes FROM tasks JOIN workloads ON hash = workload"
    )
