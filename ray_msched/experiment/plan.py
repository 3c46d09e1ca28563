"""An experiment file, checked and resolved. Reading one starts nothing and writes nothing."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ray_msched.corpus.recorded import SHIPPED, RecordedSpace, locate, read_spaces
from ray_msched.errors import Error
from ray_msched.experiment.arms import KEYS, PLAIN_OPTIONS, Arm, read_arms
from ray_msched.experiment.shapes import read_shapes
from ray_msched.experiment.source import Source, listed
from ray_msched.ir import ComputeDAG
from ray_msched.ir.bands import bands_of
from ray_msched.operators import workload
from ray_msched.operators.user_file import FILE_SPEC
from ray_msched.pytorch.files import model_file
from ray_msched.search.budget import DEFAULT_TRIALS
from ray_msched.target.resolve import check_target
from ray_msched.tuning.options import OPTIONS, Options, require_positive, whole_number

FORMAT = 1
PARTS = ("space", "rewrites", "rules", "mutators", "postprocs", "builder", "runner")

_KEYS = ("format", "name", "db", "workloads", "targets", "replay", "arms", *KEYS, "drivers", "files")
_NOT_REPLAYED = ("space", "rewrites", "rules", "postprocs", "builder", "runner", "threads", "cache")


@dataclass(frozen=True)
class Plan:
    path: Path
    name: str
    workloads: list[tuple[ComputeDAG, float]]
    targets: list[str]
    arms: list[Arm]
    db: Path
    spaces: list[RecordedSpace]
    """Those to replay, if nothing is to be measured."""
    drivers: int | None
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
        db = location.parent / Path(_text(table.get("db", f"{name}.db"), "db")).expanduser()
    with source.at("files"):
        files = (
            [_text(file, "a file") for file in listed(table["files"], "files")] if "files" in table else []
        )
        if missing := [file for file in files if not os.path.exists(file)]:
            raise Error(f"there is no {missing[0]}. Give its path from the experiment's folder.")
    with source.at("drivers"):
        drivers = whole_number("drivers", table["drivers"], 1) if "drivers" in table else None
    arms = read_arms(source, Options(db=db))
    with source.at("targets"):
        targets = listed(table.get("targets", "cpu:*"), "targets")
        for target, threads in itertools.product(targets, {arm.options.threads for arm in arms}):
            check_target(target, threads)
    spaces = _recorded_spaces(source, arms, files) if "replay" in table else []
    if spaces and "workloads" not in table:
        workloads = [(dag, 1.0) for dag, _ in _merged((space.dag, 1.0) for space in spaces)]
    else:
        workloads = _merged(_in_bands(_workloads(source, files)))
    if spaces:
        with source.at("workloads"):
            spaces = _selected(spaces, workloads, targets if "targets" in table else None)
    trials = DEFAULT_TRIALS * len(workloads)
    arms = [
        arm
        if arm.trials or arm.trials_per_task or arm.options.seconds
        else replace(arm, trials=trials, settings=arm.settings | {"trials": trials})
        for arm in arms
    ]
    settings = {
        "format": FORMAT,
        "workloads": {dag.name: weight for dag, weight in workloads},
        "targets": targets,
        "replay": table.get("replay"),
        "arms": {arm.label: arm.settings for arm in arms},
        "task_scheduler": table.get("task_scheduler", "gradient"),
        **{key: table.get(key, OPTIONS[key].default) for key in PLAIN_OPTIONS},
    }
    return Plan(location, name, workloads, targets, arms, db, spaces, drivers, files, settings)


def _recorded_spaces(source: Source, arms: list[Arm], files: list[str]) -> list[RecordedSpace]:
    """Also adds to `files` those that it reads."""
    for key in _NOT_REPLAYED:
        if any(arm.settings[key] != OPTIONS[key].default for arm in arms):
            with source.at(key):
                raise Error(
                    f"a replay cannot change {key}. Give that to `ray-msched record`, and leave it out here."
                )
    with source.at("replay"):
        folders = [_text(folder, "replay") for folder in listed(source.table["replay"], "replay")]
        files += [folder for folder in folders if locate(folder) != SHIPPED]
        spaces = [space for folder in dict.fromkeys(folders) for space in read_spaces(folder)]
        for (_, target), count in Counter((s.dag.structural_hash, s.target.key) for s in spaces).items():
            if count > 1:
                raise Error(
                    f"one workload has {count} recorded spaces on {target}. Replay each in an experiment of "
                    "its own."
                )
    return spaces


def _selected(
    spaces: list[RecordedSpace], workloads: list[tuple[ComputeDAG, float]], targets: list[str] | None
) -> list[RecordedSpace]:
    chosen = []
    for dag, _ in workloads:
        own = [space for space in spaces if space.dag.structural_hash == dag.structural_hash]
        if not (own := [s for s in own if targets is None or any(map(s.target.matches, targets))]):
            recorded = "".join(f"\n  {space.dag.name} on {space.target}" for space in spaces)
            raise Error(f"no space of {dag.name} is recorded for those targets. There are:{recorded}")
        chosen += own
    return chosen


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
            elif model := model_file(_text(entry.get("workload"), "workload")):
                files.append(model.path)
                rows = model.workloads()
            else:
                rows = [(workload(_text(entry.get("workload"), "workload")), 1.0)]
        for dag, times in rows:
            if match := FILE_SPEC.fullmatch(dag.name):
                files.append(match["path"])
            yield dag, weight * times


def _in_bands(workloads: Iterable[tuple[ComputeDAG, float]]) -> Iterator[tuple[ComputeDAG, float]]:
    for dag, weight in workloads:
        bands = bands_of(dag)
        yield from ((band, weight / len(bands)) for band in bands)


def _merged(workloads: Iterable[tuple[ComputeDAG, float]]) -> list[tuple[ComputeDAG, float]]:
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
