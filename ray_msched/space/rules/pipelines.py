"""Stages that read each other through windows run strip by strip, while their rows are in cache."""

from __future__ import annotations

from contextlib import suppress

from ray_msched.errors import IllegalStep
from ray_msched.ir.edges import straightened
from ray_msched.ir.index import Division
from ray_msched.schedule import LoopRef, Schedule, StageRef
from ray_msched.schedule.sampling import compute_locations
from ray_msched.schedule.state import Stage, State
from ray_msched.space import notes
from ray_msched.space.features.summary import linear_terms
from ray_msched.space.patterns import volume
from ray_msched.space.protocols import UsesContext

_LEAST_ROWS, _LEAST_ROW_LENGTH = 16, 32
_STRIPS_PER_THREAD = (8, 4, 16, 2)
_LONGEST_ROW = 8192  # elements; beyond it, narrower tiles are offered too
_SMALL_WINDOW = 64
_CHANNELS = 4


class ExtractEdges:
    """A clamp, reflection or wrap that would defeat tiling moves into a stage that extends the tensor.

    That is one inside a reduction, and a wrap of a computed tensor, whose far end is not in cache.
    """

    def apply(self, sch: Schedule, stage: StageRef) -> list[Schedule]:
        state, own = sch.state, sch.get(stage)
        for position, source in enumerate(own.definition.sources):
            indices = [index for read in own.definition.reads_of(source) for index in read.indices if index]
            edges = [index for index in indices if straightened(index)[1]]
            wraps = any(isinstance(atom, Division) for index in edges for atom in index.terms)
            if any(loop.is_reduction for index in edges for loop in index.domains) or (
                wraps and source in state.writers
            ):
                with suppress(IllegalStep):
                    copy = sch.cache_edges(stage, position)
                    if (
                        wraps
                        and (producer := state.writers.get(source))
                        and state.consumers(producer) == [sch.get(copy)]
                    ):
                        sch.compute_inline(sch.get_stage(producer))
        return [sch]


class PipelineFusion(UsesContext):
    """Cuts the last stage into strips of rows. Each stage before it is then inlined, computed for a whole
    strip with some overlap, or computed row by row in a sliding window.
    """

    def apply(self, sch: Schedule, stage: StageRef) -> list[Schedule]:
        state, last = sch.state, sch.get(stage)
        if last.is_transformed or last.storage is not None or not _is_local(state, last):
            return [sch]
        group, axes = _feeding(state, last), last.definition.axes
        windowed = {dim for each in (last, *group) for dim in _window_dims(state, each, group)}
        row = next(
            (dim for dim in sorted(windowed) if dim < len(axes) - 1 and axes[dim].extent >= _LEAST_ROWS), None
        )
        if row is None or volume(axes[row + 1 :]) < _LEAST_ROW_LENGTH:
            return [sch]
        unfused = [sch.copy()] if any(each.is_reduction for each in (last, *group)) else []
        rows = self._cut(sch, stage, row)
        for member in group:
            ref = sch.get_stage(member)
            places = {loop: depth for depth, loop in compute_locations(state, member).items()}
            sch.compute_at(ref, sch.sample_compute_location(ref, decision=places.get(sch.get(rows), -1)))
            if not member.is_inlined:
                sch.annotate(ref, 1, key=notes.SLIDE)
        return [sch, *unfused]

    def _cut(self, sch: Schedule, stage: StageRef, row: int) -> LoopRef:
        axes, loops = sch.get(stage).definition.axes, sch.get_loops(stage)
        jobs = [-(-count * self.context.target.threads // volume(axes[:row])) for count in _STRIPS_PER_THREAD]
        heights = dict.fromkeys(max(-(-axes[row].extent // count), _LEAST_ROWS) for count in jobs)
        strips, rows = sch.split(loops[row], [None, sch.sample_categorical(list(heights), decision=0)])
        columns = loops[row + 1]
        if row + 2 < len(axes) and axes[-1].extent <= _CHANNELS:
            columns = sch.fuse(*loops[row + 1 : len(axes)])
        if (parts := -(-volume(axes[row + 1 :]) // _LONGEST_ROW)) > 1:
            whole = sch.get(columns).extent
            widths = dict.fromkeys(
                min(-(-whole // (192 * count)) * 192, whole) for count in (1, parts, 2 * parts)
            )
            tiles, _ = sch.split(columns, [None, sch.sample_categorical(list(widths), decision=0)])
            sch.reorder(strips, tiles, rows)
        sch.annotate(stage, 1, key=notes.SLIDE)
        return rows


def _is_local(state: State, stage: Stage) -> bool:
    """Each element needs only a few others, and no operand is shared as a product's are."""
    definition = stage.definition
    if not stage.is_reduction:
        return True
    reads = [[index for index in read.indices if index] for read in definition.reads]
    spatial = [{loop for index in read for loop in index.domains if not loop.is_reduction} for read in reads]
    return volume(definition.reduce_axes) <= _SMALL_WINDOW and all(
        volume(list(used)) in (1, volume(definition.axes)) or volume(list(used)) <= 4 for used in spatial
    )


def _feeding(state: State, last: Stage) -> list[Stage]:
    """The free stages, consumers first, that only `last` and each other read."""
    group, constants = [last], state.constant_stages()
    for stage in reversed(state.stages[: state.stages.index(last)]):
        is_free = not (stage.is_transformed or stage.storage or state.is_output(stage) or stage in constants)
        consumers = state.consumers(stage)
        if (
            is_free
            and consumers
            and all(each in group for each in consumers)
            and _is_local(state, stage)
            and stage.tensor.ndim > 1
        ):
            group.append(stage)
    return group[1:]


def _window_dims(state: State, stage: Stage, group: list[Stage]) -> set[int]:
    """Its axes along which neighbouring elements read some of the same elements of the group."""
    found = set()
    for source in (each for each in state.producers(stage) if each in group):
        for column in zip(*(read.indices for read in stage.definition.reads_of(source.tensor)), strict=True):
            terms = [term for index in column if index for term in linear_terms(index)]
            overlaps = len(set(column)) > 1 or any(
                axis.is_reduction or divisor > 1 for axis, _, divisor in terms
            )
            axes = stage.definition.axes
            found |= {axes.index(axis) for axis, _, _ in terms if overlaps and axis in axes}
    return found
