"""Moving records between databases, directly or through JSON lines."""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path

from ray_msched.database import rows
from ray_msched.database.file import DatabaseError
from ray_msched.database.jsonl import HEADER, Entry, TravellingRecord, as_json, read_entries
from ray_msched.database.output import replacing
from ray_msched.database.record import Run
from ray_msched.database.standing import settle
from ray_msched.database.store import Database
from ray_msched.ir import ComputeDAG
from ray_msched.target import Target

PathLike = str | os.PathLike[str]

_REVISABLE = ("status", "error", "seconds", "confirmed_seconds", "audit_seconds", "chosen")


def merge(sources: PathLike | Iterable[PathLike], into: PathLike) -> int:
    """Add the sources' records to `into`, which is created if need be. Return how many were new."""
    paths = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    for path in paths:  # a mistyped source is found before anything is written
        Database(path, readonly=True).close()
    added = 0
    with Database(into) as destination, destination.file.writing():
        for path in paths:
            with Database(path, readonly=True) as source:
                if not source.path.samefile(destination.path):
                    added += _absorb(destination, _entries(source))
    return added


def export_jsonl(database: PathLike, path: PathLike) -> int:
    """Write the whole database as JSON lines, and return the number of records."""
    count = 0
    with (
        Database(database, readonly=True) as source,
        replacing(path) as partial,
        partial.open("w", encoding="utf-8", newline="\n") as file,
    ):
        print(json.dumps(HEADER), file=file)
        for entry in _entries(source):
            print(rows.as_text(as_json(entry)), file=file)
            count += isinstance(entry, TravellingRecord)
    return count


def import_jsonl(path: PathLike, into: PathLike) -> int:
    """Validate every line of an export, then add its records to `into`. Return how many were new."""
    entries = read_entries(Path(path).expanduser())
    with Database(into) as destination:
        return _absorb(destination, entries)


def _entries(source: Database) -> Iterator[Entry]:
    """Everything in the database, each entry after those that it refers to."""
    with source.file.reading():
        (last,) = source.file.query("SELECT coalesce(max(id), 0) FROM records")[0]
        definitions: list[Entry] = [*source.workloads(), *source.targets(), *source.runs()]
    yield from definitions
    query = f"""SELECT serial, revised, {rows.RECORD_FIELDS} FROM records {rows.RECORD_JOINS}
        WHERE records.id > ? AND records.id <= ? ORDER BY records.id"""
    for start in range(0, last, 1000):
        with source.file.explained():
            page = source.file.query(query, start, min(start + 1000, last))
            records = [TravellingRecord(rows.decode_record(row[2:]), *row[:2]) for row in page]
        yield from records


def _absorb(destination: Database, entries: Iterable[Entry]) -> int:
    added, touched = 0, set()
    with destination.file.writing() as connection:
        for entry in entries:
            if isinstance(entry, ComputeDAG):
                destination.commit_workload(entry)
            elif isinstance(entry, Target):
                destination.commit_target(entry)
            elif isinstance(entry, Run):
                rows.insert_run(connection, entry)
            else:
                is_new, run, task = _absorb_record(connection, entry)
                added += is_new
                touched.add((run, task))
        for run, task in touched:
            settle(connection, run, task)
    return added


def _absorb_record(connection: sqlite3.Connection, entry: TravellingRecord) -> tuple[bool, int, int]:
    record = entry.record
    run = rows.run_number(connection, record.run)
    query = "SELECT id, task, trial, status, revised FROM records WHERE run = ? AND serial = ?"
    known = connection.execute(query, (run, entry.serial)).fetchone()
    if known is None:
        _, run, task = rows.insert_record(connection, record, serial=entry.serial, revised=entry.revised)
        return True, run, task
    id, task, trial, status, revised = known
    if trial != record.trial:
        raise DatabaseError(
            f"Two different records claim serial {entry.serial} of run {record.run}. Nothing was added.\n"
            "Fix: give the one that was added by hand a serial of its own."
        )
    # Copies of one record differ only in what happened later: a rejection stands, else the newer timing.
    if status == "ok" and (record.status != "ok" or (entry.revised or 0) > (revised or 0)):
        connection.execute(
            """UPDATE records SET status = ?, error = ?, seconds = ?, confirmed_seconds = ?,
            audit_seconds = ?, chosen = ?, revised = ? WHERE id = ?""",
            (*(getattr(record, name) for name in _REVISABLE), entry.revised, id),
        )
    return False, run, task
