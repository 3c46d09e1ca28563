"""The options of `tune`, checked and turned into tasks."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from cost_models import CostModel, CostModelError, MlpModel, make_cost_model
from ray_msched.errors import Error
from ray_msched.ir import ComputeDAG
from ray_msched.runtime import Problem
from ray_msched.search import Evolutionary, ReplayFunc, ReplayTrace, SearchStrategy, Task
from ray_msched.space import TuneContext, default_schedule, defaults
from ray_msched.target import Target
from ray_msched.tuning.kernels import DEFAULT_DB
from ray_msched.tuning.parts import make_part, make_parts

STRATEGIES = {strategy.name: strategy for strategy in (Evolutionary, ReplayTrace, ReplayFunc)}

_LIFE_CYCLE = ("pre_tuning", "generate_measure_candidates", "notify_runner_results", "post_tuning")


@dataclass(frozen=True, kw_only=True)
class Options:
    """`tune` describes each."""

    trials: int | None = None
    seconds: float | None = None
    seed: int = 0
    db: str | os.PathLike[str] | None = DEFAULT_DB
    threads: int | None = None
    cost_model: Any = "mlp"
    strategy: Any = "evolutionary"
    address: str | None = None
    space: Any = None
    rules: Sequence[Any] | None = None
    mutators: Sequence[Any] | None = None
    postprocs: Sequence[Any] | None = None
    builder: Any = None
    runner: Any = None
    callbacks: Sequence[Any] | None = None
    history: bool = True
    pretrained: bool = True
    transfer: bool = True
    cache: str = "warm"
    deterministic: bool = False
    patience: int | None = None
    wait_for_nodes: float = 0.0
    progress: bool = False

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

    def make_cost_model(self) -> CostModel:
        cold = {"pretrained": False} if not self.pretrained and self.cost_model in ("mlp", MlpModel) else {}
        try:
            return make_cost_model(self.cost_model, seed=self.seed, **cold)
        except CostModelError as error:
            raise Error(str(error)) from error

    def make_strategies(self, count: int) -> list[SearchStrategy]:
        """The first is the user's own object, and the others are copies of it."""
        first = make_part(self.strategy, "strategy", _LIFE_CYCLE, STRATEGIES)
        return [first, *(copy.deepcopy(first) for _ in range(count - 1))]

    def space_parts(self) -> list[Any]:
        """The user's own, which every node must be able to load."""
        space = [] if self.space is None else [make_part(self.space, "space generator", [])]
        lists = (("rule", self.rules), ("mutator", self.mutators), ("postproc", self.postprocs))
        return space + [part for what, specs in lists for part in make_parts(specs, what) or []]

    def make_context(self, dag: ComputeDAG, target: Target) -> TuneContext:
        return TuneContext(
            dag,
            target,
            space=None if self.space is None else make_part(self.space, "space generator", []),
            rules=make_parts(self.rules, "rule", lambda: defaults(target).rules),
            mutators=make_parts(self.mutators, "mutator", lambda: defaults(target).mutators),
            postprocs=make_parts(self.postprocs, "postproc", lambda: defaults(target).postprocs),
            seed=self.seed,
        )

    def make_tasks(
        self, problems: Sequence[Problem], weights: Sequence[float], targets: list[Target]
    ) -> list[Task]:
        """One for each workload on each target, with one cost model for all."""
        model, strategies = self.make_cost_model(), self.make_strategies(len(problems) * len(targets))
        is_default_space = self.space is None and self.rules is None and self.postprocs is None
        has_default = is_default_space and not isinstance(strategies[0], ReplayTrace)  # which would ignore it
        tasks = [
            Task(
                context=self.make_context(problem.dag, target),
                strategy=strategies.pop(0),
                cost_model=model,
                problem=problem,
                first=(default_schedule(problem.dag, target, self.pretrained),) if has_default else (),
                transfers=self.transfer,
                seed=self.seed,
                weight=weight,
                patience=self.patience,
            )
            for problem, weight in zip(problems, weights, strict=True)
            for target in targets
        ]
        for task in [] if is_default_space else tasks:
            task.context.design_spaces()  # so that a rule's error comes before Ray's start
        return tasks


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) < 2**63:
        raise Error(f"{name} must be a whole number from {least} up, not {value!r}.")
    return int(value)


def require_positive(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise Error(f"{name} must be a positive number, not {value!r}.")
