"""Postprocs that only reject."""

from __future__ import annotations

from ray_msched.schedule import Schedule
from ray_msched.schedule.primitives.windows import computed_share
from ray_msched.space.patterns import volume


class DisallowDynamicLoop:
    """Rejects loops whose length varies as the kernel runs: tails, and regions clipped at an edge.

    It is not among the defaults, since lowering gives tails code of their own.
    """

    def apply(self, sch: Schedule) -> bool:
        return not any(stage.guards for stage in sch.state.stages)


class LimitRecomputation:
    """Rejects a placement that repeats a stage until it alone outweighs the whole computation."""

    def __init__(self, factor: float = 4) -> None:
        self.factor = factor

    def apply(self, sch: Schedule) -> bool:
        state = sch.state
        limit = self.factor * sum(volume(stage.definition.all_axes) for stage in state.stages)
        # Each tail can nearly double a count of iterations without adding to the work.
        return all(
            volume(state.outer_loops(stage) + stage.loops) * computed_share(state, stage)
            <= limit * 2 ** len(stage.guards)
            for stage in state.stages
            if stage.storage is not None
        )
