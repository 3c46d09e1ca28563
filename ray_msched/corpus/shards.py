"""A shard: one workload's candidates on one target, as traces and times in a Parquet file."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ray_msched.database import Database
from ray_msched.errors import Error
from ray_msched.ir import ComputeDAG
from ray_msched.target import Target

FORMAT = 1
SHIPPED = Path(__file__).with_name("data")

_KEY = b"ray_msched"
COLUMNS = [
    ("trace", pa.string()),
    ("origin", pa.string()),
    ("seconds", pa.float64()),
    ("again", pa.float64()),
]


class Sample(NamedTuple):
    trace: Any
    """`Trace.as_json()`."""
    origin: str
    seconds: float
    """Infinity for a failure."""
    again: float | None = None
    """A second timing, from a later pass over the shard."""


@dataclass(frozen=True)
class Shard:
    """Its times compare with each other, and with no other shard's."""

    dag: ComputeDAG
    target: Target
    samples: Sequence[Sample]
    is_held_out: bool = False


def write_shard(shard: Shard, path: Path) -> None:
    rows = [
        each._asdict() | {"trace": json.dumps(each.trace, separators=(",", ":"))} for each in shard.samples
    ]
    write_table(path, rows, COLUMNS, shard.dag, shard.target, held_out=shard.is_held_out)


def write_table(
    path: Path,
    rows: list[dict[str, Any]],
    columns: Sequence[Any],
    dag: ComputeDAG,
    target: Target,
    **more: Any,
) -> None:
    facts = {"format": FORMAT, "dag": dag.as_json(), "target": target.as_json(), **more}
    table = pa.Table.from_pylist(rows, pa.schema(columns).with_metadata({_KEY: json.dumps(facts)}))
    partial = path.with_suffix(".partial")
    pq.write_table(table, partial, compression="zstd", compression_level=19, write_statistics=False)
    partial.replace(path)


def read_table(path: Path) -> tuple[dict[str, Any], ComputeDAG, Target, list[dict[str, Any]]]:
    try:
        with pq.ParquetFile(path) as file:
            facts, rows = json.loads(file.schema_arrow.metadata[_KEY]), file.read().to_pylist()
        if facts["format"] != FORMAT:
            raise Error(f"{path} is a shard of format {facts['format']}. Upgrade ray-msched to read it.")
        return facts, ComputeDAG.from_json(facts["dag"]), Target.from_json(facts["target"]), rows
    except (OSError, LookupError, TypeError, ValueError) as error:
        raise _unreadable(path, error) from None


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"Cannot make the folder {folder}: {error.strerror}. Choose another.") from None


def read_shards(sources: Sequence[str | os.PathLike[str]]) -> list[Shard]:
    """Each source is a shard, a folder of them, or a tuning database."""
    shards: list[Shard] = []
    for source in (Path(each).expanduser() for each in sources):
        if source.is_dir():
            shards += map(_read_shard, sorted(source.glob("*.parquet")))
        else:
            shards += [_read_shard(source)] if source.suffix == ".parquet" else _from_database(source)
    return shards


def _read_shard(path: Path) -> Shard:
    facts, dag, target, rows = read_table(path)
    try:
        samples = [
            Sample(json.loads(row["trace"]), row["origin"], row["seconds"], row["again"]) for row in rows
        ]
        return Shard(dag, target, samples, facts["held_out"])
    except (LookupError, TypeError, ValueError) as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: Exception) -> Error:
    return Error(f"Cannot read {path} as a shard: {error!r}. `ray-msched model collect` writes them.")


def _from_database(path: Path) -> Iterator[Shard]:
    """A shard for each run of each task, since another day's times do not compare."""
    with Database(path, readonly=True) as database:
        for dag in database.workloads():
            for target in database.targets(dag):
                runs: dict[str, list[Sample]] = {}
                for record in (each for each in database.records(dag, target) if not each.blames_machine):
                    sample = Sample(record.trace, record.origin or "", record.seconds or math.inf)
                    runs.setdefault(record.run, []).append(sample)
                yield from (Shard(dag, target, samples) for samples in runs.values())
