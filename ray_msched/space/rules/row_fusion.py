"""Stages that share their outer axes, as in a softmax, run under one loop while a row is in cache."""

from __future__ import annotations

from collections.abc import Callable

from ray_msched.ir.index import Index
from ray_msched.schedule import Schedule, StageRef
from ray_msched.schedule.state import Stage, State
from ray_msched.space.patterns import volume
from ray_msched.space.protocols import UsesContext

_ROWS = (4, 1, 2, 8, 16)
_ROWS_FOR_TILING = (48, 12, 24, 96, 192)  # whole register tiles, and enough of them to repay packing


class RowFusion(UsesContext):
    def apply(self, sch: Schedule, stage: StageRef) -> list[Schedule]:
        state, last = sch.state, sch.get(stage)
        if last.is_transformed or last.storage is not None:
            return [sch]
        axes = last.definition.axes
        depths = [depth for depth in range(len(axes), 0, -1) if axes[depth - 1].extent > 1]
        groups = [(sharing_rows(state, last, depth), depth) for depth in depths]
        group, depth = max(groups, key=lambda option: len(option[0]), default=([], 0))
        if not _gains(state, last, group):
            return [sch]

        analyzer = state.dag.stage_analyzer
        is_tiled = any(
            each.is_reduction
            and each.tensor in state.dag.stages
            and analyzer.needs_multi_level_tiling(each.tensor)
            for each in (last, *group)
        )
        has_few_rows = volume(axes[:depth]) < 4 * self.context.target.threads
        unfused = [sch.copy()] if is_tiled or has_few_rows else []
        sizes = dict.fromkeys(
            min(rows, axes[depth - 1].extent) for rows in (_ROWS_FOR_TILING if is_tiled else _ROWS)
        )
        rows = sch.sample_categorical(list(sizes), decision=0)
        outer, _ = sch.split(sch.get_loops(stage)[depth - 1], [None, rows])
        places = dict.fromkeys(group, outer)
        for member in group:
            ref = sch.get_stage(member)
            sch.compute_at(ref, places[member])
            if places[member] == outer and _goes_by_blocks(state, member, depth):
                tile, blocks = sch.get_loops(ref)[depth - 1 : depth + 1]
                sch.reorder(blocks, tile)
                places |= dict.fromkeys(sharing_rows(state, member, depth + 1), blocks)
        return [*unfused, sch]


def _goes_by_blocks(state: State, stage: Stage, depth: int) -> bool:
    """Whether several reductions feed it for each block of a row, and can be forgotten after that block."""
    is_deeper = not stage.is_reduction and stage.tensor.ndim > depth + 1
    return is_deeper and sum(each.is_reduction for each in sharing_rows(state, stage, depth + 1)) > 1


def sharing_rows(
    state: State, last: Stage, depth: int, is_welcome: Callable[[Stage], bool] = lambda stage: True
) -> list[Stage]:
    """The stages, consumers first, whose row `[i0 .. i_depth)` only the same row of `last` needs."""
    group, constants = {last: None}, state.constant_stages()
    waiting = set(state.producers(last))
    for stage in reversed(state.stages[: state.stages.index(last)]):
        if not waiting:
            break
        if stage not in waiting:
            continue
        waiting.remove(stage)
        is_free = not (stage.is_transformed or stage.storage or state.is_output(stage) or stage in constants)
        if (
            is_free
            and is_welcome(stage)
            and all(each in group and _reads_own_row(each, stage, depth) for each in state.consumers(stage))
        ):
            group[stage] = None
            waiting.update(state.producers(stage))
    return list(group)[1:]


def _reads_own_row(consumer: Stage, producer: Stage, depth: int) -> bool:
    row = tuple(Index.of(axis) for axis in consumer.definition.axes[:depth])
    reads = consumer.definition.reads_of(producer.tensor)
    return len(row) == depth and all(access.indices[:depth] == row for access in reads)


def _gains(state: State, last: Stage, group: list[Stage]) -> bool:
    """Reductions that only feed one elementwise stage are better left to tiling, which fuses in registers."""
    return any(
        state.consumers(stage) != [last] or last.definition.elementwise_positions(stage.tensor) is None
        for stage in group
        if stage.is_reduction
    )
