"""Inlining where it is a gain for certain. RandomComputeLocation tries the doubtful cases."""

from __future__ import annotations

from contextlib import suppress
from math import prod

from ray_msched.errors import IllegalStep
from ray_msched.ir.dtypes import itemsize
from ray_msched.ir.tensor import Tensor
from ray_msched.schedule import Schedule, StageRef
from ray_msched.schedule.state import Stage, State
from ray_msched.space.costs import is_costly
from ray_msched.space.patterns import volume

_REUSE_WORTH_EXPANDING = 8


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
        state, own = sch.state, sch.get(stage)
        expands = _expands_constants(state, own)
        # Unpacking weights once makes them larger, which is worth trying only if each is used many times.
        kept = [sch.copy()] if expands and _reuse(state, own) >= _REUSE_WORTH_EXPANDING else []
        if expands or self._pays(state, own):
            with suppress(IllegalStep):
                sch.compute_inline(stage)
        return [*kept, sch] if own.is_inlined else [sch]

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
        is_cheap = (
            stage.tensor in state.dag.stages
            and state.dag.stage_analyzer.is_strictly_inlineable(stage.tensor)
            and not any(is_costly(op) for op in definition.operations)
        )
        return _reuse(state, stage) <= (self.max_reuse if is_cheap else self.max_costly_reuse)


def _reuse(state: State, stage: Stage) -> float:
    readers = [each.definition for each in state.consumers(stage)]
    return sum(volume(each.all_axes) * len(each.reads_of(stage.tensor)) for each in readers) / volume(
        stage.definition.axes
    )


def _expands_constants(state: State, stage: Stage) -> bool:
    """Whether it widens narrow constant inputs for a stage that runs in every call."""
    constants = state.constant_stages()
    if stage not in constants or stage.is_reduction or constants.issuperset(state.consumers(stage)):
        return False
    inputs, pending = set(), [stage]
    while pending:
        inputs |= {each for each in pending[-1].definition.sources if each not in state.writers}
        pending += state.producers(pending.pop())
    is_narrow = any(itemsize(each.dtype) < 4 for each in inputs)
    return is_narrow and _bytes(stage.tensor) > 1.25 * sum(map(_bytes, inputs))


def _bytes(tensor: Tensor) -> int:
    return prod(tensor.capacity) * itemsize(tensor.dtype)
