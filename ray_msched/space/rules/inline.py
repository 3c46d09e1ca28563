"""Inlining where it is a gain for certain. RandomComputeLocation tries the doubtful cases."""

from __future__ import annotations

from contextlib import suppress

from ray_msched.errors import IllegalStep
from ray_msched.schedule import Schedule, StageRef
from ray_msched.schedule.state import Stage, State
from ray_msched.space.costs import is_costly
from ray_msched.space.patterns import volume


class InlineConstantScalars:
    """Inlines stages that read nothing and are the same everywhere."""

    def apply(self, sch: Schedule, stage: StageRef) -> list[Schedule]:
        definition = sch.get(stage).definition
        if not definition.sources and volume(definition.all_axes) == 1:
            with suppress(IllegalStep):
                sch.compute_inline(stage)
        return [sch]


class AutoInline:
    """Inlines views, cheap stages read up to `max_reuse` times, and others up to `max_costly_reuse`."""

    def __init__(self, max_reuse: float = 3, max_nodes: int = 300, max_costly_reuse: float = 1) -> None:
        self.max_reuse = max_reuse
        self.max_costly_reuse = max_costly_reuse
        self.max_nodes = max_nodes

    def apply(self, sch: Schedule, stage: StageRef) -> list[Schedule]:
        if self._pays(sch.state, sch.get(stage)):
            with suppress(IllegalStep):
                sch.compute_inline(stage)
        return [sch]

    def _pays(self, state: State, stage: Stage) -> bool:
        definition, consumers = stage.definition, state.consumers(stage)
        if stage.is_transformed or any(consumer.is_transformed for consumer in consumers):
            return False
        reads = [(each.definition, len(each.definition.reads_of(stage.tensor))) for each in consumers]
        if any(reader.size + count * definition.size > self.max_nodes for reader, count in reads):
            return False
        if not definition.operations:
            return True
        constants = state.constant_stages()
        if stage in constants and not constants.issuperset(consumers):
            return False  # it can be computed once, ahead of all calls
        reuse = sum(volume(reader.all_axes) * count for reader, count in reads) / volume(definition.axes)
        is_cheap = (
            stage.tensor in state.dag.stages
            and state.dag.stage_analyzer.is_strictly_inlineable(stage.tensor)
            and not any(is_costly(op) for op in definition.operations)
        )
        return reuse <= (self.max_reuse if is_cheap else self.max_costly_reuse)
