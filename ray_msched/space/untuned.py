"""A good schedule with no measurement: a short search, ranked by the roofline estimate alone."""

from __future__ import annotations

from cost_models import make_cost_model
from ray_msched.ir.dag import ComputeDAG
from ray_msched.schedule import Schedule
from ray_msched.space.context import TuneContext
from ray_msched.space.features import store_features
from ray_msched.target import Target

_STEPS_REPLAYED = 15_000  # the budget: a long DAG gets fewer candidates


def default_schedule(dag: ComputeDAG, target: Target) -> Schedule:
    """Always the same one for a workload and a target."""
    context, model = TuneContext(dag, target), make_cost_model("analytic")
    spaces = context.design_spaces()
    candidates = min(300, _STEPS_REPLAYED // max(1, len(spaces[0].instructions)))
    best, best_score = Schedule(dag), -float("inf")

    def consider(sch: Schedule | None) -> None:
        nonlocal best, best_score
        if sch is not None and (score := model.predict([store_features(sch.state, target)])[0]) > best_score:
            best, best_score = sch, score

    for space in spaces:
        consider(context.realize(space))
    if any(space.decisions for space in spaces):
        for _ in range(candidates // 2):
            consider(context.sample())
        for _ in range(candidates // 2):
            mutated = context.mutate(best.trace)
            consider(mutated and mutated[0])
    return best
