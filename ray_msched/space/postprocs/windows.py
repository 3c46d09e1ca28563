"""Sliding windows, for the stages of a pipeline that were placed where one can be."""

from __future__ import annotations

from ray_msched.schedule import Schedule
from ray_msched.schedule.primitives.windows import can_slide
from ray_msched.space import notes


class RewriteSlidingWindow:
    """It comes after the threads have taken their loops."""

    def apply(self, sch: Schedule) -> bool:
        for stage in sch.state.stages:
            if stage.annotations.pop(notes.SLIDE, None) and can_slide(sch.state, stage):
                sch.slide(sch.get_stage(stage))
        return True
