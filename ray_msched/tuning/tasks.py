"""From the tuning options to the search's tasks."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any

from cost_models import CostModel, CostModelError, MlpModel, make_cost_model
from ray_msched.errors import Error
from ray_msched.ir import ComputeDAG
from ray_msched.runtime import Problem, device_lock
from ray_msched.schedule import Schedule
from ray_msched.search import Evolutionary, OptunaSearch, ReplayFunc, ReplayTrace, SearchStrategy, Task
from ray_msched.space import Rewrite, TuneContext, defaults
from ray_msched.space.presets import postprocs_for
from ray_msched.space.untuned import best_of_each_variant
from ray_msched.target import Target
from ray_msched.tuning.options import Options
from ray_msched.tuning.parts import make_part, make_parts

STRATEGIES = {strategy.name: strategy for strategy in (Evolutionary, ReplayTrace, ReplayFunc, OptunaSearch)}

_LIFE_CYCLE = ("pre_tuning", "generate_measure_candidates", "notify_runner_results", "post_tuning")


def make_tasks(
    options: Options, problems: Sequence[Problem], weights: Sequence[float], targets: list[Target]
) -> list[Task]:
    """One for each workload on each target, with one cost model for all."""
    model, strategies = cost_model_of(options), make_strategies(options, len(problems) * len(targets))
    has_default = options.default_start and searches_default_space(options)
    rewrites = (
        None
        if options.rewrites is None
        else tuple(make_context(options, problems[0].dag, targets[0]).rewrites)
    )
    tasks = [
        Task(
            context=make_context(options, problem.dag, target),
            strategy=strategies.pop(0),
            cost_model=model,
            problem=problem,
            find_first=functools.partial(_defaults, problem.dag, target, options.pretrained, rewrites)
            if has_default
            else None,
            transfers=options.transfer,
            seed=options.seed,
            weight=weight,
            patience=options.patience,
        )
        for problem, weight in zip(problems, weights, strict=True)
        for target in targets
    ]
    for task in [] if searches_default_space(options) and rewrites is None else tasks[: len(targets)]:
        task.context.design_spaces()  # so that a rule's error comes before Ray's start
    return tasks


def searches_default_space(options: Options) -> bool:
    return options.space is None and options.rules is None and options.postprocs is None


def _defaults(
    dag: ComputeDAG, target: Target, pretrained: bool, rewrites: tuple[Rewrite, ...] | None
) -> list[Schedule]:
    with device_lock().shared():
        if rewrites is None:
            return _standard_defaults(dag, target, pretrained)
        return best_of_each_variant(TuneContext(dag, target, rewrites=rewrites), pretrained)


@functools.lru_cache(256)  # an experiment's arms all ask
def _standard_defaults(dag: ComputeDAG, target: Target, pretrained: bool) -> list[Schedule]:
    return best_of_each_variant(TuneContext(dag, target), pretrained)


def make_strategies(options: Options, count: int) -> list[SearchStrategy]:
    """The first is the user's own object, and the others are copies of it."""
    first: SearchStrategy = make_part(options.strategy, "strategy", _LIFE_CYCLE, STRATEGIES)
    return [first, *(copy.deepcopy(first) for _ in range(count - 1))]


def make_context(options: Options, dag: ComputeDAG, target: Target) -> TuneContext:
    postprocs = make_parts(options.postprocs, "postproc", lambda: defaults(target).postprocs)
    if postprocs is None:
        postprocs = postprocs_for(target, options.cache)
    return TuneContext(
        dag,
        target,
        space=_space(options),
        rules=make_parts(options.rules, "rule", lambda: defaults(target).rules),
        mutators=make_parts(options.mutators, "mutator", lambda: defaults(target).mutators),
        postprocs=postprocs,
        rewrites=make_parts(options.rewrites, "rewrite", lambda: defaults(target).rewrites),
        seed=options.seed,
    )


def space_parts(options: Options) -> list[object]:
    """The user's own, which every node must be able to load."""
    parts: list[object] = [] if options.space is None else [_space(options)]
    parts += make_parts(options.rules, "rule") or []
    parts += make_parts(options.mutators, "mutator") or []
    parts += make_parts(options.postprocs, "postproc") or []
    parts += make_parts(options.rewrites, "rewrite") or []
    return parts


def _space(options: Options) -> Any:
    return None if options.space is None else make_part(options.space, "space generator", [])


def cost_model_of(options: Options) -> CostModel:
    is_cold = not options.pretrained and options.cost_model in ("mlp", MlpModel)
    try:
        return make_cost_model(
            options.cost_model, seed=options.seed, **{"pretrained": False} if is_cold else {}
        )
    except CostModelError as error:
        raise Error(str(error)) from error
