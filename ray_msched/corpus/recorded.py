"""A recorded space: a shard that holds every program of a narrowed space, and the grid that they fill."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from ray_msched.corpus.shards import COLUMNS, read_table, write_table
from ray_msched.errors import Error
from ray_msched.ir import ComputeDAG
from ray_msched.schedule import Trace
from ray_msched.schedule.trace import checked_decision
from ray_msched.space.parameters import Grid
from ray_msched.target import Target

FORMAT = 1
SHIPPED = Path(__file__).with_name("spaces")

_MORE_COLUMNS = [
    *((name, pa.string()) for name in ("program", "status", "error")),
    *((name, pa.float32()) for name in ("build_seconds", "run_seconds")),
    ("timings", pa.list_(pa.float32())),
    ("points", pa.list_(pa.int32())),
]


class Recording(NamedTuple):
    """One schedule. Those with one `program` share their measurements."""

    trace: str
    """As JSON."""
    program: str | None
    status: str
    error: str | None
    seconds: float
    """What stands for the truth; infinity for a failure."""
    timings: Sequence[float]
    """Other timings than those behind `seconds`. A search sees only these."""
    build_seconds: float
    run_seconds: float
    points: Sequence[int]


@dataclass(frozen=True, eq=False)
class RecordedSpace:
    dag: ComputeDAG
    target: Target
    design_spaces: list[Trace]
    grid: Grid
    recordings: list[Recording]

    @property
    def optimum_seconds(self) -> float:
        return min(each.seconds for each in self.recordings)

    @property
    def programs(self) -> int:
        return len({each.program or each.trace for each in self.recordings})


def write_space(space: RecordedSpace, path: Path) -> None:
    layout = {
        "format": FORMAT,
        "design_spaces": [trace.as_json() for trace in space.design_spaces],
        "grid": [list(decisions.items()) for decisions in space.grid],
    }
    rows = [
        each._asdict() | {"origin": "grid", "again": each.timings[0] if each.timings else math.inf}
        for each in space.recordings
    ]
    write_table(path, rows, [*COLUMNS, *_MORE_COLUMNS], space.dag, space.target, held_out=True, space=layout)


def read_spaces(source: str | os.PathLike[str]) -> list[RecordedSpace]:
    """From a file or a folder. "shipped" stands for the package's own, unless there is such a folder."""
    path = locate(source)
    spaces = list(map(_read_space, sorted(path.glob("*.parquet")) if path.is_dir() else [path]))
    if not spaces:
        raise Error(f"{source} holds no recorded space.\nFix: ray-msched record SPEC --out {source}")
    return spaces


def locate(source: str | os.PathLike[str]) -> Path:
    path = Path(source).expanduser()
    if not path.exists() and source != "shipped":
        raise Error(
            f"There is no {source}.\nFix: name the folder that `ray-msched record` wrote, or 'shipped'."
        )
    return path if path.exists() else SHIPPED


def _read_space(path: Path) -> RecordedSpace:
    facts, dag, target, rows = read_table(path)
    if (layout := facts.get("space")) is None:
        raise Error(f"{path} is a shard, not a recorded space.\nFix: make one with `ray-msched record`.")
    if layout["format"] != FORMAT:
        raise Error(
            f"{path} is a recorded space of format {layout['format']}. Upgrade ray-msched to read it."
        )
    return RecordedSpace(
        dag,
        target,
        list(map(Trace.from_json, layout["design_spaces"])),
        [{at: list(map(checked_decision, values)) for at, values in each} for each in layout["grid"]],
        [Recording(*(row[name] for name in Recording._fields)) for row in rows],
    )


def trace_text(trace: Trace) -> str:
    return json.dumps(trace.as_json(), separators=(",", ":"))
