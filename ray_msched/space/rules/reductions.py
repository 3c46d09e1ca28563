"""Rules for reductions whose outputs alone cannot keep the threads or the vector lanes busy."""

from __future__ import annotations

from ray_msched.ir.domain import IterDomain
from ray_msched.schedule import Schedule, StageRef
from ray_msched.schedule.tiles import lanes_of
from ray_msched.space import notes
from ray_msched.space.patterns import Pattern, fuse_epilogue, loop_refs, straighten, volume
from ray_msched.space.protocols import UsesContext

_MOST_SHARING = 4


class AddRFactor(UsesContext):
    """Forks a long reduction with few outputs into partial results: by blocks, and interleaved."""

    def __init__(self, max_outputs_per_thread: int = 64, min_length: int = 1024) -> None:
        self.max_outputs_per_thread = max_outputs_per_thread
        self.min_length = min_length

    def apply(self, sch: Schedule, stage: StageRef) -> list[Schedule]:
        own, target = sch.get(stage), self.context.target
        outputs, length = volume(own.definition.axes), volume(own.definition.reduce_axes)
        is_narrow = outputs <= self.max_outputs_per_thread * target.threads and length >= self.min_length
        is_free = not (own.is_transformed or own.storage or any(p.storage for p in sch.state.producers(own)))
        if not (is_narrow and is_free):
            return [sch]
        forks = [sch]
        if target.threads > 1:
            forks.append(self._by_blocks(sch.copy(), stage, target.threads))
        lanes = lanes_of(own, target)
        if outputs < lanes:
            forks.append(self._interleaved(sch.copy(), stage, lanes))
        return forks

    def _by_blocks(self, sch: Schedule, stage: StageRef, threads: int) -> Schedule:
        loop = max(straighten(sch, stage).reduction, key=lambda loop: min(loop.extent, 16 * threads))
        blocks = sch.sample_categorical([threads, 4 * threads], [3, 1], decision=0)
        outer, _ = sch.split(loop_refs(sch, stage)[loop], [blocks, None])
        partial = sch.rfactor(outer)
        spatial = sch.get_loops(partial)[: len(sch.get(partial).definition.axes)]
        sch.reorder(spatial[-1], *spatial[:-1])
        return sch

    def _interleaved(self, sch: Schedule, stage: StageRef, lanes: int) -> Schedule:
        loop = straighten(sch, stage).reduction[-1]
        _, inner = sch.split(loop_refs(sch, stage)[loop], [None, min(loop.extent, 4 * lanes)])
        sch.rfactor(inner)
        return sch


class VectorizeReduction(UsesContext):
    """Runs vectors along a reduction that is contiguous in memory, with several accumulators."""

    def apply(self, sch: Schedule, stage: StageRef) -> list[Schedule]:
        own = sch.get(stage)
        if not own.is_reduction or notes.SLIDE in own.annotations:
            return [sch]
        pattern = Pattern(sch.state, own)
        is_packed = not pattern.is_marked and (period := pattern.period()) and period[0].is_reduction
        if not is_packed and _contiguous_reduction(pattern) is None:
            return [sch]
        along = sch.copy()
        pattern = straighten(along, stage)
        loop = _contiguous_reduction(pattern)
        if loop is None or loop.extent < 4:
            return [sch]
        self._schedule(along, stage, pattern, loop)
        # With reuse, or a short reduction, running vectors across the outputs may be better.
        lanes = lanes_of(own, self.context.target)
        is_reused = any(pattern.is_reused_along(read) and read.moves_with(loop) for read in pattern.reads)
        if pattern.spatial and (is_reused or loop.extent < 2 * lanes):
            return [sch, along]
        return [along]

    def _schedule(self, sch: Schedule, stage: StageRef, pattern: Pattern, loop: IterDomain) -> None:
        target = self.context.target
        lanes = lanes_of(sch.get(stage), target)
        shared = {
            each for read in pattern.reads if read.moves_with(loop) for each in pattern.is_reused_along(read)
        }
        rows = [each for each in pattern.spatial if each in shared][-2:]
        shapes: dict[int, list[tuple[int, ...]]] = {
            0: [(4,), (8,), (2,), (1,)],
            1: [(4, 2), (8, 1), (4, 1), (2, 4), (1, 4)],
            2: [(3, 4, 1), (2, 4, 1), (1, 4, 2)],
        }
        tiles = dict.fromkeys(
            (
                *(min(size, row.extent) for size, row in zip(sizes, rows, strict=True)),
                min(vectors * lanes, loop.extent),
            )
            for *sizes, vectors in shapes[len(rows)]
        )
        refs = loop_refs(sch, stage)
        inner = []
        for each, size in zip([*rows, loop], sch.sample_categorical(list(tiles), decision=0), strict=True):
            refs[each], piece = sch.split(refs[each], [None, size])
            inner.append(piece)
        outer = [
            refs[each] for each in (*(u for u in pattern.unit_loops if not u.is_reduction), *pattern.spatial)
        ]
        if len(rows) > 1:
            outer[-len(pattern.spatial) :] = sch.sample_order(outer[-len(pattern.spatial) :])
        others = [
            refs[each]
            for each in (*pattern.unit_loops, *pattern.reduction)
            if each.is_reduction and each is not loop
        ]
        is_short = volume(later := pattern.reduction[pattern.reduction.index(loop) + 1 :]) <= _MOST_SHARING
        phases = [refs[each] for each in later if is_short]
        sch.reorder(*outer, *(each for each in others if each not in phases), refs[loop], *phases, *inner)
        for piece in (*phases, *inner[:-1]):
            sch.unroll(piece)
        sch.vectorize(inner[-1])
        if rows:
            fuse_epilogue(sch, stage, outer[-1])


def _contiguous_reduction(pattern: Pattern) -> IterDomain | None:
    """A reduction loop along which every read that moves goes to the next element.

    Where several steps share an element, as two nibbles do a byte, the other reads may skip as many.
    """
    steps = pattern.reduction if not pattern.is_marked else []
    for place, loop in reversed(list(enumerate(steps))):
        strides, inside = {read.offset.stride(loop) for read in pattern.reads}, volume(steps[place + 1 :])
        is_phase = (
            place > 0
            and loop.extent <= _MOST_SHARING
            and any(
                read.offset.stride(steps[place - 1]) == 1 and not read.moves_with(loop)
                for read in pattern.reads
            )
        )
        if not is_phase and strides <= {0, 1, inside if 1 in strides and inside <= _MOST_SHARING else 0}:
            return loop
    return None
