"""The whole database as plain rows, fast enough for a million, without traces."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ray_msched.database.schema import VALUE_COLUMNS
from ray_msched.database.store import Database

Rows = list[tuple[Any, ...]]

# Values that repeat from record to record come as one JSON array, `labels`: reading costs by the cell.
# `run` and `task` are the numbers that begin the rows of `run_rows` and `task_rows`.
LABEL_COLUMNS: dict[str, type] = {"run": int, "task": int, "seed": int}
LABEL_COLUMNS |= dict.fromkeys(("node", "status", "cost_model", "strategy", "origin", "arm", "variant"), str)
RECORD_COLUMNS: dict[str, type] = {"id": int, "serial": int, "standing": float, "revised": float}
RECORD_COLUMNS |= {name: kind for name, kind in VALUE_COLUMNS.items() if name not in LABEL_COLUMNS}
RECORD_COLUMNS |= {"labels": str}
RUN_COLUMNS: dict[str, type] = {"number": int, "run": str, "experiment": str}
TASK_COLUMNS: dict[str, type] = {"number": int, "workload": str, "workload_hash": str, "target": str}
TASK_COLUMNS |= {"cache": str, "flops": float, "bytes": float}


def record_rows(database: Database) -> Iterator[Rows]:
    """In chunks. Runs and tasks are never removed, so those that are read afterwards cover every record."""
    cells = ", ".join(RECORD_COLUMNS).replace("labels", f"json_array({', '.join(LABEL_COLUMNS)})")
    with database.file.reading() as connection:
        cursor = connection.execute(f"SELECT {cells} FROM records ORDER BY id")
        while chunk := cursor.fetchmany(256):  # small enough to stay in cache while it is converted
            yield chunk


def run_rows(database: Database) -> Rows:
    return database.file.query("SELECT number, id, experiment FROM runs")


def task_rows(database: Database) -> Rows:
    return database.file.query(
        "SELECT id, name, hash, target, cache, flops, bytes FROM tasks JOIN workloads ON hash = workload"
    )
