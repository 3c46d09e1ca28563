"""The tuning options. `tune`, the command line and experiment files all take theirs from this list.

It imports none of the machinery, so that `--help` is quick and a run's clock starts before those imports.
"""

# ruff: noqa: RUF009  (`option` makes a field)
from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import Field, dataclass, field, fields
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from ray_msched.errors import Error

if TYPE_CHECKING:
    from cost_models import CostModel
    from ray_msched.search import Builder, MeasureCallback, Runner, SearchStrategy
    from ray_msched.space import Mutator, Postproc, Rewrite, ScheduleRule, SpaceGenerator
    from ray_msched.space.protocols import ScheduleFunction

DEFAULT_DB = "tuning.db"

_T = TypeVar("_T")

Part: TypeAlias = str | type[_T] | _T
"""A replaceable part: its name or `module:Class`, its class, or an instance."""


def option(default: _T, description: str) -> _T:
    return field(default=default, metadata={"description": description})


@dataclass(frozen=True, kw_only=True)
class Options:
    """The first alternative of each type is the one that a command line or an experiment file gives."""

    trials: int | None = option(None, "New candidates to try; 64 if there is no budget.")
    seconds: float | None = option(
        None, "Wall time, start-up included. The first budget reached ends the run."
    )
    seed: int = option(0, "Seeds the search.")
    db: str | os.PathLike[str] | None = option(DEFAULT_DB, "The SQLite file that gets every trial.")
    threads: int | None = option(None, "Threads that a kernel may use; all cores by default.")
    cost_model: Part[CostModel] = option("mlp", "mlp, xgboost, analytic, random or module:Class.")
    strategy: Part[SearchStrategy] = option(
        "evolutionary", "evolutionary, replay-trace, replay-func, optuna or module:Class."
    )
    address: str | None = option(None, "HOST:PORT or auto joins a Ray cluster; in-process uses no Ray.")
    space: Part[SpaceGenerator | ScheduleFunction] | None = option(
        None, "Your space generator, as module:Class."
    )
    rules: Sequence[Part[ScheduleRule]] | None = option(None, "Schedule rules, as module:Class.")
    mutators: Sequence[Part[Mutator]] | None = option(None, "Mutators, as module:Class.")
    postprocs: Sequence[Part[Postproc]] | None = option(None, "Postprocs, as module:Class.")
    rewrites: Sequence[Part[Rewrite]] | None = option(None, "Rewrites of the DAG, as module:Class.")
    builder: Part[Builder] | None = option(None, "Your builder, as module:Class.")
    runner: Part[Runner] | None = option(None, "Your runner, as module:Class.")
    callbacks: Sequence[Part[MeasureCallback]] | None = option(
        None, "Callbacks for each trial, as module:Class."
    )
    history: bool = option(True, "Whether to use the database's earlier records.")
    pretrained: bool = option(True, "Whether the MLP starts from the shipped weights.")
    transfer: bool = option(True, "Whether to start from similar workloads' records.")
    default_start: bool = option(True, "Whether the first trial is the default schedule.")
    cache: str = option("warm", "warm, or cold for inputs that will not be in cache.")
    deterministic: bool = option(False, "Take results in order, so that a seeded search can be repeated.")
    patience: int | None = option(None, "Stop after this many trials in a row that gain less than 1%.")
    wait_for_nodes: float = option(0.0, "Seconds to wait for a node that offers the target.")
    progress: bool = option(False, "Report on standard error.")

    def __post_init__(self) -> None:
        for name, least in (("trials", 1), ("patience", 1), ("seed", 0)):
            value = getattr(self, name)
            if value is not None or name == "seed":
                object.__setattr__(self, name, whole_number(name, value, least))
        if self.seconds is not None:
            require_positive("seconds", self.seconds)
        if self.wait_for_nodes != 0:
            require_positive("wait_for_nodes", self.wait_for_nodes)
        if self.cache not in ("warm", "cold"):
            raise Error(f"cache must be 'warm' or 'cold', not {self.cache!r}.")
        if not isinstance(self.db, str | os.PathLike | None):
            raise Error(f"db must be a file's path, or None to keep no records, not {self.db!r}.")


OPTIONS: dict[str, Field[Any]] = {each.name: each for each in fields(Options)}


def written_type(name: str) -> Any:
    """What text gives for an option: bool, int, float, str or list[str]."""
    first = str(OPTIONS[name].type).split()[0].partition("[")[0]
    return {"bool": bool, "int": int, "float": float, "Sequence": list[str]}.get(first, str)


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) < 2**63:
        raise Error(f"{name} must be a whole number from {least} up, not {value!r}.")
    return int(value)


def require_positive(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise Error(f"{name} must be a positive number, not {value!r}.")
