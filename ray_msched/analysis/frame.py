"""Databases as pandas frames."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterable
from typing import Any

import pandas as pd
import pyarrow as pa

from ray_msched.database import Database, DatabaseError, table
from ray_msched.database.record import REPLAYED
from ray_msched.errors import Error
from ray_msched.schedule import Trace

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_UTC = "datetime64[us, UTC]"
DTYPES = {
    "run": "category",
    "workload": "category",
    "target": "category",
    "node": "category",
    "trial": "int64",
    "program": "string",
    "status": "category",
    "error": "string",
    "seconds": "float64",
    "gflops": "float64",
    "predicted": "float64",
    "elapsed": "float64",
    "cost_model": "category",
    "strategy": "category",
    "seed": "Int64",
    "origin": "category",
    "experiment": "category",
    "arm": "category",
    "cache": "category",
    "confirmed_seconds": "float64",
    "standing": "float64",
    "audit_seconds": "float64",
    "chosen": "bool",
    "optimum_seconds": "float64",
    "replayed": "bool",
    "variant": "category",
    "by_size": "string",
    "search_seconds": "float64",
    "model_seconds": "float64",
    "build_seconds": "float64",
    "run_seconds": "float64",
    "started": _UTC,
    "flops": "float64",
    "bytes": "float64",
    "workload_hash": "category",
    "database": "category",
    "id": "int64",
}
_ARROW_TYPES = {int: pa.int64(), float: pa.float64(), str: pa.dictionary(pa.int32(), pa.string())}
_TEXT = pa.large_string()


def load(paths: Paths = "tuning.db") -> pd.DataFrame:
    """One row per trial, from one database or several. A trial that is in several appears once."""
    parts = [_read(path) for path in as_paths(paths)]
    frame = pd.concat([part for part in parts if len(part)] or parts, ignore_index=True)
    if len(parts) > 1:
        # As in a merge, a rejection stands, and otherwise the copy that was revised last.
        ranked = frame.assign(failed=frame["status"] != "ok")
        ranked = ranked.sort_values(["failed", "revised"], ascending=False, kind="stable")
        frame = frame[~ranked.duplicated(["run", "serial"]).sort_index()].reset_index(drop=True)
    frame.loc[frame["standing"].isna(), ["seconds", "confirmed_seconds", "audit_seconds"]] = float("nan")
    frame["variant"] = frame["variant"].astype("string").fillna("original")
    frame["chosen"], frame["replayed"] = frame["chosen"].notna(), frame["cache"] == REPLAYED
    frame["gflops"] = frame["flops"] / frame["seconds"] / 1e9
    frame["started"] = _timestamps(frame["started"])
    frame["workload"] = _labels(frame)
    frame = frame[list(DTYPES)].astype(DTYPES)
    for name, column in frame.select_dtypes("category").items():  # so that they sort as text does
        frame[name] = column.cat.set_categories(sorted(column.dropna().unique()))
    return frame


def load_runs(paths: Paths = "tuning.db") -> pd.DataFrame:
    """One row per run, with a column for each of its `settings.`, `versions.` and `summary.` entries."""
    runs: dict[str, dict[str, Any]] = {}
    for path in as_paths(paths):
        with Database(path, readonly=True) as database:
            for run in database.runs():
                if run.id not in runs or run.ended is not None:
                    runs[run.id] = dataclasses.asdict(run) | {"summary": run.summary or {}}
    frame = pd.json_normalize(list(runs.values())).rename(columns={"id": "run"})
    frame = frame.reindex(
        columns=list(dict.fromkeys(["run", "experiment", "started", "ended", *frame.columns]))
    )
    return frame.assign(started=_timestamps(frame["started"]), ended=_timestamps(frame["ended"]))


def with_decisions(frame: pd.DataFrame) -> pd.DataFrame:
    """`frame` with a `decision.NAME` column per decision in its traces; tuples get `NAME.0`, `NAME.1`, ..."""
    decisions: list[dict[str, Any]] = [{} for _ in range(len(frame))]
    ids = frame["id"].tolist()
    for path, positions in frame.groupby("database", observed=True).indices.items():
        with Database(str(path), readonly=True) as database:
            for position in map(int, positions):
                if (trace := database.record(ids[position]).trace) is not None:
                    decisions[position] = decision_columns(Trace.from_json(trace))
    columns = pd.DataFrame(decisions, index=frame.index).convert_dtypes()
    return pd.concat([frame.drop(columns=columns.columns, errors="ignore"), columns], axis=1)


def as_paths(paths: Paths) -> list[str | os.PathLike[str]]:
    found = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not found:
        raise Error("No database was named.\nFix: give a path, or a list of paths.")
    return found


def decision_columns(trace: Trace) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for name, value in trace.named_decisions().items():
        parts = (
            {f".{place}": item for place, item in enumerate(value)}
            if isinstance(value, tuple)
            else {"": value}
        )
        columns |= {f"decision.{name}{suffix}": item for suffix, item in parts.items()}
    return columns


def _read(path: str | os.PathLike[str]) -> pd.DataFrame:
    with Database(path, readonly=True) as database:
        try:
            records = _as_frame(table.record_rows(database), table.RECORD_COLUMNS)
            combinations = records.pop("labels").cat
            labels = _as_frame(
                [[tuple(json.loads(text)) for text in combinations.categories]], table.LABEL_COLUMNS
            )
            runs = _as_frame([table.run_rows(database)], table.RUN_COLUMNS)
            tasks = _as_frame([table.task_rows(database)], table.TASK_COLUMNS)
        except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
            raise DatabaseError(f"{path} is damaged ({error}).\nFix: restore a copy.") from error
    labels = labels.join(tasks.set_index("number"), on="task").drop(columns="task")
    labels = labels.rename(columns={"run": "number"}).join(runs.set_index("number"), on="number")
    for name, column in labels.drop(columns="number").items():
        records[name] = column.array.take(combinations.codes.to_numpy())
    records["database"] = pd.Series(str(database.path.absolute()), index=records.index, dtype="category")
    return records


def _as_frame(chunks: Iterable[table.Rows], columns: dict[str, type]) -> pd.DataFrame:
    """Arrow turns tuples into typed columns several times faster than pandas does."""
    row = pa.struct(
        {
            name: _TEXT if DTYPES.get(name) == "string" else _ARROW_TYPES[kind]
            for name, kind in columns.items()
        }
    )
    batches = [pa.RecordBatch.from_struct_array(pa.array(chunk, row)) for chunk in chunks]
    nullable = {pa.int64(): pd.Int64Dtype(), _TEXT: pd.StringDtype()}
    return pa.Table.from_batches(batches, pa.schema(row)).to_pandas(types_mapper=nullable.get)


def _timestamps(epoch_seconds: pd.Series) -> pd.Series:
    microseconds = (epoch_seconds.to_numpy(dtype=float) * 1e6).astype("datetime64[us]")
    return pd.Series(microseconds, index=epoch_seconds.index).dt.tz_localize("UTC")


def _labels(frame: pd.DataFrame) -> pd.Series:
    """One label per structure: its first name, with the start of its hash if another has that name too."""
    first = frame.drop_duplicates("workload_hash")
    labels = {
        structure: f"{name} [{structure[:8]}]" if is_shared else name
        for structure, name, is_shared in zip(
            first["workload_hash"], first["workload"], first["workload"].duplicated(keep=False), strict=True
        )
    }
    return frame["workload_hash"].astype("category").map(labels)
