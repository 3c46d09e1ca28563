"""An experiment file, checked and resolved. Reading one starts nothing and writes nothing."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ray_msched.errors import Error
from ray_msched.experiment.arms import BUDGETS, Arm, read_arms
from ray_msched.experiment.shapes import read_shapes
from ray_msched.experiment.source import Source, listed
from ray_msched.ir import ComputeDAG
from ray_msched.operators import workload
from ray_msched.operators.user_file import FILE_SPEC
from ray_msched.search import TaskScheduler
from ray_msched.search.budget import DEFAULT_TRIALS
from ray_msched.target.resolve import check_target
from ray_msched.tuning.options import OPTIONS, Options, require_positive, written_type
from ray_msched.tuning.parts import make_part, make_parts
from ray_msched.tuning.session import TASK_SCHEDULERS

FORMAT = 1
PARTS = ("space", "rules", "mutators", "postprocs", "builder", "runner")

_OF_AN_ARM = ("strategy", "cost_model", "pretrained", "seed", *BUDGETS)
_OF_THE_RUN = ("db", "address", "history", "progress")
_COMMON = [name for name in OPTIONS if name not in (*_OF_AN_ARM, *_OF_THE_RUN)]
_KEYS = (
    *("format", "name", "db", "workloads", "targets", "strategies", "cost_models", "seeds", *BUDGETS),
    *("task_scheduler", *_COMMON, "files"),
)
_METHODS = {"space": [], "builder": ["build"], "runner": ["run"]}


@dataclass(frozen=True)
class Plan:
    path: Path
    name: str
    workloads: list[tuple[ComputeDAG, float]]
    targets: list[str]
    arms: list[Arm]
    task_scheduler: TaskScheduler
    options: Options
    """What the arms have in common."""
    files: list[str]
    """Those that the experiment reads, as it names them."""
    settings: dict[str, Any]
    """All of the above as plain data, with the defaults filled in."""


def read_plan(path: str | os.PathLike[str]) -> Plan:
    """Paths in the file start from its folder, which also joins the module search path."""
    source = Source(Path(path).expanduser())
    location = source.path.absolute()
    if str(location.parent) not in sys.path:
        sys.path.insert(0, str(location.parent))
    with contextlib.chdir(location.parent):
        return _resolve(source, location)


def _resolve(source: Source, location: Path) -> Plan:
    table = source.table
    with source.at("format"):
        if type(table.get("format", FORMAT)) is not int:
            raise Error(f"format is a whole number. Write format = {FORMAT}.")
        if table.get("format", FORMAT) != FORMAT:
            raise Error(
                f"it has format {table['format']}, and this release reads {FORMAT}. Upgrade ray-msched."
            )
        source.require_known(table, _KEYS)
        if "format" not in table:
            raise Error(f"it states no format. Begin it with format = {FORMAT}.")
    with source.at("name"):
        name = _text(table.get("name", location.stem), "name")
        if not re.fullmatch(r"[^./\0][^/\0]*", name):
            raise Error(f"{name!r} cannot name a folder of results. Use no slash, and no leading dot.")
    with source.at("db"):
        options = Options(db=location.parent / Path(_text(table.get("db", f"{name}.db"), "db")).expanduser())
    options = _common_options(source, options)
    with source.at("files"):
        files = (
            [_text(file, "a file") for file in listed(table["files"], "files")] if "files" in table else []
        )
        if missing := [file for file in files if not os.path.exists(file)]:
            raise Error(f"there is no {missing[0]}. Give its path from the experiment's folder.")
    workloads = _merged(_workloads(source, files))
    with source.at("targets"):
        targets = listed(table.get("targets", "cpu:*"), "targets")
        for target in targets:
            check_target(target, options.threads)
    with source.at("task_scheduler"):
        scheduler = table.get("task_scheduler", "gradient")
        made: TaskScheduler = make_part(scheduler, "task scheduler", ["next_task"], TASK_SCHEDULERS)
    arms = read_arms(source, options)
    if not table.keys() & {"trials", "trials_per_task", "seconds"}:
        trials = DEFAULT_TRIALS * len(workloads)
        arms = [replace(arm, trials=trials, settings=arm.settings | {"trials": trials}) for arm in arms]
    settings = {
        "format": FORMAT,
        "workloads": {dag.name: weight for dag, weight in workloads},
        "targets": targets,
        "arms": {arm.label: arm.settings for arm in arms},
        "task_scheduler": scheduler,
        **{key: table.get(key, OPTIONS[key].default) for key in _COMMON},
    }
    return Plan(location, name, workloads, targets, arms, made, options, files, settings)


def _common_options(source: Source, options: Options) -> Options:
    for key in filter(_COMMON.__contains__, source.table):
        value = source.table[key]
        with source.at(key):
            if key == "threads":
                check_target(None, value)
            elif written_type(key) is bool and not isinstance(value, bool):
                raise Error(f"{key} is true or false, not {value!r}.")
            elif key in _METHODS:
                value = make_part(_text(value, key), key, _METHODS[key])
            elif written_type(key) == list[str]:
                specs = [_text(spec, key) for spec in (value if isinstance(value, list) else [value])]
                value = make_parts(specs, key[:-1], lambda: [] if key == "callbacks" else ["default"])  # noqa: B023
            options = replace(options, **{key: value})
    return options


def _workloads(source: Source, files: list[str]) -> Iterator[tuple[ComputeDAG, float]]:
    """Also adds to `files` those that it reads."""
    with source.at("workloads"):
        if "workloads" not in source.table:
            raise Error('it has no workloads. Add a line such as workloads = ["C2D", "shapes.csv"].')
        entries = listed(source.table["workloads"], "workloads")
    for entry in entries:
        if not isinstance(entry, dict):
            entry = {"csv" if str(entry).lower().endswith((".csv", ".tsv")) else "workload": entry}
        source.require_known(entry, ("workload", "weight", "csv"), "workloads")
        with source.at("workloads", str(entry.get("csv", entry.get("workload")))):
            weight = entry.get("weight", 1)
            require_positive("weight", weight)
            if "csv" in entry:
                files.append(_text(entry["csv"], "csv"))
                default = _text(entry["workload"], "workload") if "workload" in entry else None
                rows = list(read_shapes(Path(entry["csv"]).expanduser(), default))
            else:
                rows = [(workload(_text(entry.get("workload"), "workload")), 1.0)]
        for dag, times in rows:
            if match := FILE_SPEC.fullmatch(dag.name):
                files.append(match["path"])
            yield dag, weight * times


def _merged(workloads: Iterator[tuple[ComputeDAG, float]]) -> list[tuple[ComputeDAG, float]]:
    """A network repeats its layers: each is tuned once, with the weights added."""
    merged: dict[str, tuple[ComputeDAG, float]] = {}
    for dag, weight in workloads:
        first, before = merged.get(dag.structural_hash, (dag, 0.0))
        merged[dag.structural_hash] = first, before + weight
    return list(merged.values())


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise Error(f"{what} must be text in quotes, not {value!r}.")
    return value
