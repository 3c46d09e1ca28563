"""What to tune, with what budget, and how it is going."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from cost_models import CostModel
from ray_msched.ir import ComputeDAG
from ray_msched.runtime import Problem
from ray_msched.schedule import Schedule
from ray_msched.search.strategy import SearchStrategy
from ray_msched.space import TuneContext
from ray_msched.target import Target


@dataclass(frozen=True, kw_only=True)
class Task:
    """One workload on one target. Tasks may share a cost model, but not a strategy."""

    context: TuneContext
    strategy: SearchStrategy
    cost_model: CostModel
    problem: Problem | None = None
    """The inputs to check and time with; seeded random ones by default."""
    first: tuple[Schedule, ...] = ()
    """Schedules worth measuring before any search."""
    find_first: Callable[[], Sequence[Schedule]] | None = None
    """Gives more of them. It is called only when the task starts, since it may take a search of its own."""
    transfers: bool = True
    """Whether a task with no records starts from those of similar workloads."""
    seed: int = 0
    weight: float = 1.0
    arm: str | None = None
    """A task with a label learns only from records with that label."""
    trials: int | None = None
    """Its own limit, within the run's."""
    patience: int | None = None
    """It ends after this many trials in a row that gain less than 1%."""

    @property
    def learns(self) -> bool:
        return getattr(self.strategy, "uses_cost_model", True)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """One run's budget, shared by its tasks, and how it searches."""

    trials: int | None = None
    arm_trials: Mapping[str | None, int] = field(default_factory=dict)
    """By an arm's label, the trials that its tasks share on each target."""
    seconds: float | None = None
    started: float = field(default_factory=time.monotonic)
    """When `seconds` began to count, on `time.monotonic`."""
    reserve: float = 0.0
    """The part of `seconds` that the caller needs afterwards."""
    spent: float = 0.0
    """The part of `seconds` that earlier runs of the experiment took."""
    cache: str = "warm"
    history: bool = True
    deterministic: bool = False
    wait_for_nodes: float = 0.0
    """How long a task waits when no node offers its target."""
    experiment: str | None = None
    """Stored with the run. Tasks learn only from this experiment's records, which count towards budgets."""
    audits: bool = True
    """Whether the run ends by timing what each search chose once more, for comparisons."""
    audited_apart: frozenset[str] = frozenset()
    """The experiment's arms that another builder or runner measures."""
    drivers: int | None = None
    """How many processes share an experiment's arms on a cluster; by default, as its size needs."""

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    @property
    def seconds_left(self) -> float:
        return math.inf if self.seconds is None else self.seconds - self.spent - self.reserve - self.elapsed


@dataclass(eq=False)
class TaskStatus:
    """What task schedulers and callbacks see of a task."""

    dag: ComputeDAG
    target: Target
    weight: float = 1.0
    arm: str | None = None
    trials: int = 0
    failed: int = 0
    in_flight: int = 0
    best_seconds: float = math.inf
    curve: list[float] = field(default_factory=list)
    """`best_seconds` after each trial."""
    ended: str | None = None
    """Why it takes no more trials, if it ended before the run's budget did."""

    is_stranded: bool = False
    """It ended because its target lost its last node."""

    def stop(self, reason: str) -> None:
        """Start no more trials. Those in flight are still recorded."""
        self.ended = self.ended or reason
