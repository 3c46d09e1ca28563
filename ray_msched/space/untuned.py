"""A good schedule with no measurement: a short search, ranked by the shipped cost model."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable

from cost_models import MlpModel
from ray_msched.ir.dag import ComputeDAG
from ray_msched.schedule import Schedule, Trace
from ray_msched.space.context import TuneContext
from ray_msched.space.features import store_features
from ray_msched.target import Target

_STEPS_REPLAYED = 15_000  # the budget: a long DAG gets fewer candidates
_MUTANTS_PER_ROUND = 6

_model = functools.cache(MlpModel)


def default_schedule(dag: ComputeDAG, target: Target, pretrained: bool = True) -> Schedule:
    """Always the same one for a workload and a target. If not `pretrained`, the analytic estimate ranks."""
    return best_of_each_variant(TuneContext(dag, target), pretrained)[0]


def best_of_each_variant(context: TuneContext, pretrained: bool = True, effort: float = 1) -> list[Schedule]:
    """The most promising first. `effort` scales the number of candidates."""
    spaces = defaultdict(list)
    for space in context.design_spaces():
        spaces[space.variant].append(space)
    found = [
        _best(context, own, _model(pretrained=pretrained), _STEPS_REPLAYED // min(len(spaces), 2), effort)
        for own in spaces.values()
    ]
    return [sch for _, sch in sorted(found, key=lambda pair: -pair[0])]


def _best(
    context: TuneContext, spaces: list[Trace], model: MlpModel, steps: int, effort: float
) -> tuple[float, Schedule]:
    candidates = int(effort * min(300, steps // max(1, len(spaces[0].instructions))))
    best, best_score = Schedule(context.dag), -math.inf

    def consider(attempts: Iterable[Schedule | None]) -> None:
        nonlocal best, best_score
        valid = list(filter(None, attempts))
        scores = model.predict([store_features(sch.state, context.target) for sch in valid])
        for sch, score in zip(valid, scores.round(4), strict=True):  # a batch's last bits depend on its size
            if score > best_score:
                best, best_score = sch, score

    consider(map(context.realize, spaces))
    if any(space.decisions for space in spaces):
        consider(context.sample(spaces) for _ in range(candidates // 2))
        for _ in range(candidates // 2 // _MUTANTS_PER_ROUND):
            mutants = [context.mutate(best.trace) for _ in range(_MUTANTS_PER_ROUND)]
            consider(each and each[0] for each in mutants)
    return best_score, best
