"""Loop orders for scans and scatters, whose steps run in order while the rest of their loops are free."""

from __future__ import annotations

from ray_msched.ir.index import Index
from ray_msched.schedule import Schedule, StageRef
from ray_msched.schedule.state import Stage
from ray_msched.space.patterns import Pattern, volume
from ray_msched.space.protocols import UsesContext

_CHAINS = (4, 8, 2, 1)  # rows that advance together, to hide each step's latency
_BLOCK_ELEMENTS = (128, 256, 64, 512, 2048)  # of a step, for one thread


class ScheduleSequences(UsesContext):
    """Threads take the free loops. A scan that one stage reads is computed there, a block at a time."""

    def apply(self, sch: Schedule, stage: StageRef) -> list[Schedule]:
        own = sch.get(stage)
        if own.is_transformed or own.storage is not None or not own.definition.is_sequential:
            return [sch]
        if self.context.target.kind != "cpu":
            loops = dict(zip(own.loops, sch.get_loops(stage), strict=True))
            sch.reorder(
                *(
                    loops[each]
                    for each in sorted(loops, key=lambda loop: loop.is_ordered or loop.is_reduction)
                )
            )
        elif own.definition.scattered_axis:
            self._scatter(sch, stage)
        else:
            self._scan(sch, stage)
        return [sch]

    def _scatter(self, sch: Schedule, stage: StageRef) -> None:
        own, loops = sch.get(stage), sch.get_loops(stage)
        last = own.definition.axes[-1]
        is_row = last in own.loops and any(
            read.offset.stride(last) == 1 for read in Pattern(sch.state, own).reads
        )
        vector = [loops.pop(own.loops.index(last))] if is_row else []
        sch.reorder(*loops, *vector)
        if vector:
            sch.vectorize(*vector)

    def _scan(self, sch: Schedule, stage: StageRef) -> None:
        own = sch.get(stage)
        axes = own.definition.axes
        time = next(dim for dim, axis in enumerate(axes) if axis.is_ordered)
        later = [dim for dim in range(time + 1, len(axes)) if axes[dim].extent > 1]
        free = later[:1] or [dim for dim in range(time) if axes[dim].extent > 1][-1:]
        if not free:
            return sch.reorder(*sch.get_loops(stage))
        dim, inner = free[0], volume(axes[free[0] + 1 :])
        sizes = [max(count // inner, 1) for count in _BLOCK_ELEMENTS] if later else _CHAINS
        size = sch.sample_categorical(
            list(dict.fromkeys(min(each, axes[dim].extent) for each in sizes)), decision=0
        )
        if (reader := _sole_reader(sch, own, dim)) is not None:
            loops = sch.get_loops(sch.get_stage(reader[0]))
            blocks, _ = sch.split(loops[reader[1]], [None, size])
            if later and reader[1] == dim:
                sch.reorder(blocks, *loops[time:dim])
            sch.compute_at(stage, blocks)
            loops = sch.get_loops(stage)
            within = loops[dim]
        else:
            loops = sch.get_loops(stage)
            blocks, within = sch.split(loops[dim], [None, size])
            if later:
                sch.reorder(blocks, *loops[time:dim])
        if later:
            return sch.reorder(loops[time], within)
        sch.reorder(*loops[dim + 1 :], within)
        sch.unroll(within)


def _sole_reader(sch: Schedule, scan: Stage, dim: int) -> tuple[Stage, int] | None:
    """The one stage that reads the scan, and its axis that runs along a dimension."""
    readers = sch.state.consumers(scan)
    if len(readers) != 1 or sch.state.is_output(scan):
        return None
    (reader,) = readers
    if reader.is_transformed or reader.storage or reader.definition.is_sequential:
        return None
    indices = {read.indices[dim] for read in reader.definition.reads_of(scan.tensor)}
    return next(
        ((reader, place) for place, axis in enumerate(reader.definition.axes) if indices == {Index.of(axis)}),
        None,
    )
