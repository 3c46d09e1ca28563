"""Leaves the place of each remaining intermediate stage to the search."""

from __future__ import annotations

from ray_msched.schedule import Schedule, StageRef
from ray_msched.schedule.primitives.placement import Location
from ray_msched.space import notes


class RandomComputeLocation:
    """Samples inline, the root or a consumer's loop for each stage that no other rule has placed."""

    def apply(self, sch: Schedule, stage: StageRef) -> list[Schedule]:
        own, state = sch.get(stage), sch.state
        is_placed = own.is_transformed or own.storage is not None or notes.PACK in own.annotations
        if not (is_placed or state.is_output(own) or own in state.constant_stages()):
            sch.compute_at(stage, sch.sample_compute_location(stage, decision=int(Location.ROOT)))
        return [sch]
