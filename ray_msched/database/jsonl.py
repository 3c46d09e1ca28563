"""Records as JSON lines: a header, then workloads, targets, runs and records, one object a line."""

from __future__ import annotations

import dataclasses
import json
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ray_msched.database import rows
from ray_msched.database.file import DatabaseError, DatabaseWarning
from ray_msched.database.record import Record, Run
from ray_msched.database.schema import VALUE_COLUMNS
from ray_msched.database.traces import schedule_of
from ray_msched.errors import Error
from ray_msched.ir import ComputeDAG
from ray_msched.schedule import Trace
from ray_msched.target import Target

VERSION = 2  # which only added fields to the records of version 1
HEADER = {"type": "ray-msched-records", "version": VERSION}

_RECORD_FIELDS = {"run": str, "serial": int, "workload": str, "target": str, "cache": str}
_RECORD_FIELDS |= VALUE_COLUMNS | {"revised": float, "trace": object}
_RUN_FIELDS = {"id": str, "experiment": str, "started": float, "ended": float}
_RUN_FIELDS |= {"settings": dict, "versions": dict, "summary": dict}


class TravellingRecord(NamedTuple):
    """A record with what tells its copies in other databases apart."""

    record: Record
    serial: int
    revised: float | None


Entry = ComputeDAG | Target | Run | TravellingRecord


def as_json(entry: Entry) -> dict[str, Any]:
    if isinstance(entry, ComputeDAG):
        return {"type": "workload", "hash": entry.structural_hash, "dag": entry.as_json()}
    if isinstance(entry, Target):
        return {"type": "target", "key": entry.key, "target": entry.as_json()}
    if isinstance(entry, Run):
        return {"type": "run", **dataclasses.asdict(entry)}
    fields = {
        name: getattr(entry if name in entry._fields else entry.record, name) for name in _RECORD_FIELDS
    }
    return {"type": "record", **fields}


def read_entries(path: Path) -> list[Entry]:
    """Lines that are not JSON, as an interrupted copy leaves, are skipped; any that lies is refused."""
    reader = _Reader()
    damaged = []
    for number, line in _lines(path):
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError):
            damaged.append(number)
            continue
        try:
            reader.read(fields)
        except (Error, ValueError) as error:
            raise DatabaseError(
                f"{path}, line {number}: {str(error).splitlines()[0]}\n"
                "Nothing was imported.\nFix: correct or remove that line, or export the database again."
            ) from error
    if not reader.has_header:
        raise DatabaseError(f"{path} holds no records.\nFix: name a file that `ray-msched db export` wrote.")
    if damaged:
        more = f" and {len(damaged) - 1} more" if len(damaged) > 1 else ""
        warnings.warn(f"{path}: skipped damaged line {damaged[0]}{more}.", DatabaseWarning, stacklevel=3)
    return reader.entries


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open(encoding="utf-8") as file:
            for number, line in enumerate(file, start=1):
                if line := line.lstrip("\ufeff").strip():  # each of several joined files may bring its mark
                    yield number, line
    except OSError as error:
        raise DatabaseError(f"Cannot read {path}: {error.strerror}.\nFix: check the path.") from error
    except UnicodeDecodeError as error:
        raise DatabaseError(
            f"{path} is not UTF-8 text.\nFix: save it as UTF-8; for a database, use `ray-msched db merge`."
        ) from error


class _Reader:
    """Checks each line against those before it."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.has_header = False
        self._known: dict[str, dict[str, Any]] = {"workload": {}, "target": {}, "run": {}}

    def read(self, line: Any) -> None:
        if not isinstance(line, dict):
            raise ValueError("it is not a JSON object.")
        kind = line.pop("type", None)
        if kind == HEADER["type"]:  # may come again, where exports were concatenated
            if line.get("version") not in range(1, VERSION + 1):
                raise ValueError(f"version {line.get('version')!r} needs another release of ray-msched.")
            self.has_header = True
        elif not self.has_header:
            raise ValueError(f"an export begins with {json.dumps(HEADER)}.")
        elif kind == "workload":
            dag = ComputeDAG.from_json(line.get("dag"))
            self._define(kind, dag, dag.structural_hash, claimed=line.get("hash"))
        elif kind == "target":
            target = Target.from_json(line.get("target"))
            self._define(kind, target, target.key, claimed=line.get("key"))
        elif kind == "run":
            run = Run(**_typed(line, _RUN_FIELDS, required=("id", "started", "settings", "versions")))
            self._define(kind, run, run.id, claimed=run.id)
        elif kind == "record":
            self.entries.append(self._record(line))
        else:
            raise ValueError(f"its type {kind!r} is none of workload, target, run and record.")

    def _define(self, kind: str, entry: Entry, key: str, *, claimed: object) -> None:
        if key != claimed:
            raise ValueError(f"this {kind} is {key!r}, but claims to be {claimed!r}.")
        self._known[kind][key] = entry
        self.entries.append(entry)

    def _record(self, line: dict[str, Any]) -> TravellingRecord:
        required = ("run", "serial", "workload", "target", "cache", "trial", "status")
        fields = _typed(line, _RECORD_FIELDS, required=required)
        serial, revised = fields.pop("serial"), fields.pop("revised")
        record = Record(**fields)
        rows.check_cache(record.cache)
        for kind, known in self._known.items():
            if fields[kind] not in known:
                raise ValueError(f"no earlier line defines its {kind} {fields[kind]!r}.")
        if any(time is not None and time < 0 for time in (record.seconds, record.confirmed_seconds)):
            raise ValueError("its time is negative.")
        _check_trace(record, self._known["workload"][record.workload])
        return TravellingRecord(record, serial, revised)


def _check_trace(record: Record, dag: ComputeDAG) -> None:
    if record.status == "ok":
        schedule_of(record, dag)
    elif record.trace is not None:  # not replayed: that it does not replay may be why it failed
        Trace.from_json(record.trace)


def _typed(line: dict[str, Any], kinds: dict[str, type], *, required: tuple[str, ...]) -> dict[str, Any]:
    if unknown := line.keys() - kinds.keys():
        raise ValueError(f"it has the unknown field {min(unknown)!r}.")
    fields = {name: line.get(name) for name in kinds}
    for name, value in fields.items():
        if value is None and name in required:
            raise ValueError(f"it lacks {name!r}.")
        if value is not None and not _fits(value, kinds[name]):
            raise ValueError(f"{name!r} must be of type {kinds[name].__name__}, not {value!r:.60}.")
        if kinds[name] in (str, int, float):
            fields[name] = rows.stored(value, kinds[name])
    return fields


def _fits(value: Any, kind: type) -> bool:
    if kind is float:
        return math.isfinite(value) if isinstance(value, float) else _fits(value, int)
    if kind is int:
        return type(value) in (int, float) and abs(value) < 2**63 and value == int(value)
    return isinstance(value, kind)
