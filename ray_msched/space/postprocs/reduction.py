"""Where a reduction is initialised."""

from __future__ import annotations

from ray_msched.schedule import Schedule
from ray_msched.schedule.tiles import accumulator_start, lanes_of
from ray_msched.space.protocols import UsesContext


class RewriteReductionBlock(UsesContext):
    """Hoists initialisation above the first reduction loop, unless it is free to do in registers.

    A reduction that skips steps gets it too, since it can then skip loading its accumulators.
    """

    def apply(self, sch: Schedule) -> bool:
        for stage in sch.state.stages:
            if not stage.is_reduction or stage.init_loop is not None or stage.definition.scattered_axis:
                continue
            lanes = lanes_of(stage, self.context.target)
            first = next(position for position, loop in enumerate(stage.loops) if loop.is_reduction)
            start = accumulator_start(stage.loops, sch.state.kinds, lanes)
            if start is None or (start > first and stage.definition.guarded_term[0]):
                ref = sch.get_stage(stage)
                sch.decompose_reduction(ref, sch.get_loops(ref)[first])
        return True
