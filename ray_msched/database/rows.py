"""Records and runs to rows, and back."""

from __future__ import annotations

import json
import math
import sqlite3
import zlib
from typing import Any

from ray_msched.database.file import DatabaseError
from ray_msched.database.record import CACHE_MODES, REPLAYED, Record, Run
from ray_msched.database.schema import VALUE_COLUMNS
from ray_msched.database.standing import initial_standing

# What `decode_record` takes, and the tables that it comes from.
RECORD_FIELDS = ", ".join(
    ["records.id, runs.id, workload, target, cache, dictionary, trace"]
    + [f"records.{name}" for name in VALUE_COLUMNS]
)
RECORD_JOINS = "CROSS JOIN runs ON runs.number = records.run CROSS JOIN tasks ON tasks.id = records.task"
RUN_FIELDS = "id, experiment, started, ended, settings, versions, summary"

_INSERT_RECORD = f"""INSERT INTO records
    (run, serial, task, standing, revised, trace, {", ".join(VALUE_COLUMNS)})
    VALUES ({", ".join("?" * (6 + len(VALUE_COLUMNS)))})"""
_RAW_DEFLATE = -15


def stored(value: Any, kind: type) -> Any:
    """`value` as SQLite and JSON can hold it: no NumPy scalars, lone surrogates, NaN or infinity."""
    if value is None:
        return None
    if kind is str:
        return str(value).encode(errors="backslashreplace").decode()
    return kind(value) if math.isfinite(value) else None


def as_text(value: Any) -> str:
    """JSON; what JSON cannot hold, such as a path or a user's object among the settings, as its text."""
    return json.dumps(value, separators=(",", ":"), default=_plain)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def check_cache(cache: str, or_replayed: bool = True) -> None:
    if cache not in CACHE_MODES and not (or_replayed and cache == REPLAYED):
        raise DatabaseError(f"Unknown cache mode {cache!r}.\nFix: use {' or '.join(map(repr, CACHE_MODES))}.")


def run_number(connection: sqlite3.Connection, run: str) -> int:
    row = connection.execute("SELECT number FROM runs WHERE id = ?", (run,)).fetchone()
    if row is None:
        raise DatabaseError(f"This database has no run {run!r}.\nFix: use the id that begin_run returned.")
    return row[0]


def insert_record(
    connection: sqlite3.Connection, record: Record, *, serial: int | None = None, revised: float | None = None
) -> tuple[int, int, int]:
    """Return the new row's id, run and task. If it has a repeat timing, the caller settles the standings."""
    run = run_number(connection, record.run)
    task, dictionary = _task(connection, record)
    if serial is None:
        query = "SELECT coalesce(max(serial) + 1, 0) FROM records WHERE run = ?"
        (serial,) = connection.execute(query, (run,)).fetchone()
    trace = None
    if record.trace is not None:
        text = record.trace if isinstance(record.trace, bytes) else as_text(record.trace).encode()
        if dictionary is None:
            dictionary = text
            connection.execute("UPDATE tasks SET dictionary = ? WHERE id = ?", (dictionary, task))
        compressor = zlib.compressobj(wbits=_RAW_DEFLATE, memLevel=5, zdict=dictionary)
        trace = compressor.compress(text) + compressor.flush()
    values = {name: stored(getattr(record, name), kind) for name, kind in VALUE_COLUMNS.items()}
    standing = initial_standing(values["status"], values["seconds"])
    cursor = connection.execute(
        _INSERT_RECORD, (run, serial, task, standing, revised, trace, *values.values())
    )
    assert cursor.lastrowid is not None
    return cursor.lastrowid, run, task


def _task(connection: sqlite3.Connection, record: Record) -> tuple[int, bytes | None]:
    key = (record.workload, record.target, record.cache)
    query = "SELECT id, dictionary FROM tasks WHERE workload = ? AND target = ? AND cache = ?"
    if row := connection.execute(query, key).fetchone():
        return row
    check_cache(record.cache)
    try:
        connection.execute("INSERT INTO tasks (workload, target, cache) VALUES (?, ?, ?)", key)
    except sqlite3.IntegrityError as error:
        raise DatabaseError(
            f"This database lacks workload {record.workload!r} or target {record.target!r}.\n"
            "Fix: use the values that commit_workload and commit_target returned."
        ) from error
    return connection.execute(query, key).fetchone()


def decode_trace(trace: bytes | None, dictionary: bytes) -> Any:
    if trace is None:
        return None
    return json.loads(zlib.decompressobj(_RAW_DEFLATE, zdict=dictionary).decompress(trace))


def decode_record(row: tuple[Any, ...]) -> Record:
    id, run, workload, target, cache, dictionary, trace, *values = row
    return Record(
        id=id,
        run=run,
        workload=workload,
        target=target,
        cache=cache,
        trace=decode_trace(trace, dictionary),
        **dict(zip(VALUE_COLUMNS, values, strict=True)),
    )


def insert_run(connection: sqlite3.Connection, run: Run) -> None:
    """Add the run, or the end of one that this file knows only as begun."""
    summary = None if run.summary is None else as_text(run.summary)
    connection.execute(
        f"""INSERT INTO runs ({RUN_FIELDS}) VALUES (?, ?, ?, ?, ?, ?, ?)
        ON CONFLICT (id) DO UPDATE SET ended = excluded.ended, summary = excluded.summary
        WHERE ended IS NULL""",
        (
            run.id,
            run.experiment,
            run.started,
            run.ended,
            as_text(run.settings),
            as_text(run.versions),
            summary,
        ),
    )


def decode_run(row: tuple[Any, ...]) -> Run:
    id, experiment, started, ended, settings, versions, summary = row
    return Run(
        id=id,
        experiment=experiment,
        started=started,
        ended=ended,
        settings=json.loads(settings),
        versions=json.loads(versions),
        summary=summary and json.loads(summary),
    )
