"""Rules for reductions whose outputs alone cannot keep a GPU's threads busy."""

from __future__ import annotations

from ray_msched.schedule import IntRef, Schedule, StageRef
from ray_msched.schedule.sampling import divisors
from ray_msched.schedule.state import Stage, State
from ray_msched.schedule.tiles import lanes_of
from ray_msched.space import notes
from ray_msched.space.patterns import Pattern, loop_refs, volume
from ray_msched.space.protocols import UsesContext
from ray_msched.space.rules.row_fusion import sharing_rows
from ray_msched.target import GpuTarget
from ray_msched.target.gpu_kinds import BLOCK_THREADS, WARP

_SHORTEST = 16  # steps of a reduction that is worth sharing among threads
_SHORTEST_PART = 512
_LONGEST_ROW = 1 << 18  # steps that one block may take for each stage of a row


class SplitAcrossBlocks(UsesContext):
    """Forks a long reduction with few outputs into two kernels: partial results, and their total."""

    def apply(self, sch: Schedule, stage: StageRef) -> list[Schedule]:
        own, target = sch.get(stage), self.context.target
        if not own.is_reduction or not _is_free(own) or not isinstance(target, GpuTarget):
            return [sch]
        loop = max(own.definition.reduce_axes, key=lambda axis: axis.extent)
        room = target.multiprocessors * target.resident_threads // volume(own.definition.axes)
        length = volume(own.definition.reduce_axes)
        wanted = min(room, 2 * target.multiprocessors, length // _SHORTEST_PART, loop.extent)
        if wanted < 4 or any(producer.storage for producer in sch.state.producers(own)):
            return [sch]
        even = max(each for each in divisors(loop.extent) if each <= wanted)
        split = sch.copy()
        parts, _ = split.split(loop_refs(split, stage)[loop], [even if 2 * even > wanted else wanted, None])
        split.rfactor(parts)
        return [sch, split]


class CrossThreadReduction(UsesContext):
    """The threads of a block share each reduction, and combine their parts by warp shuffles.

    Stages that share their rows, as in a softmax, become one kernel, and pass results in shared memory.
    """

    def apply(self, sch: Schedule, stage: StageRef) -> list[Schedule]:
        state, last = sch.state, sch.get(stage)
        if not _is_free(last):
            return [sch]
        axes = last.definition.axes
        groups = [(_row_group(state, last, depth), depth) for depth in range(len(axes), 0, -1)]
        group, depth = max(groups, key=lambda option: len(option[0]), default=([], 0))
        reductions = [each for each in (last, *group) if volume(each.definition.reduce_axes) >= _SHORTEST]
        if not reductions:
            return [sch]
        is_coalesced = all(_is_contiguous(state, each) for each in reductions)
        is_light = all(volume(each.definition.axes[depth:]) == 1 for each in group)
        others = [] if is_coalesced and is_light else [sch.copy()]

        length = max(volume(each.definition.reduce_axes) for each in reductions)
        rows, lanes = sch.sample_categorical(
            _shapes(axes[depth - 1].extent if depth else 1, length), decision=0
        )
        sch.annotate(stage, rows, key=notes.THREADS)
        if depth:
            *blocks, inner = sch.get_loops(stage)[:depth]
            outer, _ = sch.split(inner, [None, rows])
            for loop in (*blocks, outer):
                sch.bind(loop, "block")
        self._spread(sch, stage, depth + bool(depth), lanes)
        for member in map(sch.get_stage, group):
            sch.set_scope(member, "shared")
            sch.compute_at(member, outer)
            self._spread(sch, member, depth, lanes)
        return [sch, *others]

    def _spread(self, sch: Schedule, stage: StageRef, row_loops: int, lanes: IntRef) -> None:
        """Threads take a block's rows, and `lanes` of them the reduction, or else the rest of a row."""
        own, loops = sch.get(stage), sch.get_loops(stage)
        if row_loops:
            sch.bind(loops[row_loops - 1], "thread")
        rest = [loop for loop in loops[row_loops:] if sch.get(loop).is_reduction == own.is_reduction]
        if not rest:
            return
        width, innermost = lanes_of(own, self.context.target), own.definition.all_axes[-1].extent
        width = width if innermost % width == 0 and innermost >= width * WARP else 1
        rest[-1], vector = sch.split(rest[-1], [None, width])
        _, threads = sch.split(sch.fuse(*rest) if len(rest) > 1 else rest[0], [None, lanes])
        sch.bind(threads, "thread")
        sch.vectorize(vector)


def _is_free(stage: Stage) -> bool:
    return not stage.is_transformed and stage.storage is None


def _row_group(state: State, last: Stage, depth: int) -> list[Stage]:
    def is_welcome(stage: Stage) -> bool:
        work = volume(stage.definition.all_axes[depth:])
        # Partial results exist to keep many blocks busy, so they never join one row's block.
        return work <= _LONGEST_ROW and not stage.definition.holds_partials

    return sharing_rows(state, last, depth, is_welcome)


def _is_contiguous(state: State, stage: Stage) -> bool:
    pattern = Pattern(state, stage)
    loop = pattern.reduction[-1]
    return loop.extent >= _SHORTEST and {read.offset.stride(loop) for read in pattern.reads} <= {0, 1}


def _shapes(rows: int, length: int) -> list[tuple[int, int]]:
    """Rows for a block, and threads for a row. Some 8 steps for each thread comes first."""
    counts = [1 << n for n in range(2, BLOCK_THREADS.bit_length()) if 1 << n < 2 * length]
    counts.sort(key=lambda lanes: max(8 * lanes / length, length / (8 * lanes)))
    shapes = (
        (min(rows, max(1, total // lanes)), lanes) for lanes in counts[:5] for total in (128, 256, WARP)
    )
    return list(dict.fromkeys(shapes))
