"""Carries out the notes that ParallelizeVectorizeUnroll left."""

from __future__ import annotations

from math import lcm

from ray_msched.ir.domain import IterDomain
from ray_msched.ir.edges import straightened
from ray_msched.ir.index import ZERO, flatten
from ray_msched.schedule import LoopRef, Schedule
from ray_msched.schedule.definition import Definition
from ray_msched.schedule.state import Box, LoopKind, LoopOrder, Stage
from ray_msched.schedule.tiles import MAX_VECTORS, lanes_of, strip_width
from ray_msched.space import notes
from ray_msched.space.patterns import steps_evenly, volume
from ray_msched.space.protocols import UsesContext

_MOST_STEPS_PER_PASS = 4
_CHANNELS = 4  # an innermost loop this short is a pixel's, and shuffles serve its reads


class RewriteParallelVectorizeUnroll(UsesContext):
    def apply(self, sch: Schedule) -> bool:
        target = self.context.target
        for stage in sch.state.stages:
            wishes, lanes = stage.annotations, lanes_of(stage, target)
            if not wishes or not stage.loops:
                continue
            editor = _Editor(sch, stage, lanes)
            vector = editor.gather_vector_loop() if wishes.pop(notes.VECTORIZE, None) else None
            jobs = int(wishes.pop(notes.PARALLEL, 0))
            if jobs and target.threads > 1 and sch.state.attach_map.loop_of(stage) is None:
                vector = editor.parallelise(jobs, target.threads, vector)
            if vector:
                sch.vectorize(editor.ref(vector))
            if limit := int(wishes.pop(notes.UNROLL, 0)):
                editor.unroll_reduction(limit)
        return True


class _Editor:
    """Takes steps on one stage's loops, asking for handles only if there turns out to be a step to take."""

    def __init__(self, sch: Schedule, stage: Stage, lanes: int) -> None:
        self.sch, self.state, self.stage, self.lanes = sch, sch.state, stage, lanes
        self._refs: dict[IterDomain, LoopRef] = {}
        self._is_uneven = False

    def ref(self, loop: IterDomain) -> LoopRef:
        if not self._refs:
            refs = self.sch.get_loops(self.sch.get_stage(self.stage))
            self._refs = dict(zip(self.stage.loops, refs, strict=True))
        return self._refs[loop]

    def _adopt(self, ref: LoopRef) -> IterDomain:
        loop = self.sch.get(ref)
        self._refs[loop] = ref
        return loop

    def _fuse(self, loops: list[IterDomain]) -> IterDomain:
        return loops[0] if len(loops) == 1 else self._adopt(self.sch.fuse(*map(self.ref, loops)))

    def gather_vector_loop(self) -> IterDomain | None:
        """The innermost loop with work in it, made longer by the contiguous loops around it."""
        free: list[IterDomain] = []
        for loop in reversed(self.stage.loops):
            if (
                loop in self.state.kinds
                or loop in self.state.attach_map
                or loop.is_reduction
                or loop.is_ordered
            ):
                break
            free.insert(0, loop)
        long = [position for position, loop in enumerate(free) if loop.extent > 1]
        if not long:
            return None
        first = long.pop()
        if not self.stage.is_transformed:
            skipped = len(self.stage.loops) - len(free)
            while long and self._gains_from_fusing(skipped + long[-1], skipped + first):
                first = long.pop()
        pixel, loop = free[-1].extent, self._fuse(free[first:])
        if self._is_uneven and loop.extent > MAX_VECTORS * self.lanes:
            # With whole pixels in each pass, every lane's place in its pixel is a constant.
            _, loop = map(self._adopt, self.sch.split(self.ref(loop), [None, lcm(pixel, self.lanes)]))
        return loop

    def _gains_from_fusing(self, outer: int, inner: int) -> bool:
        stage, writers = self.stage, self.state.writers
        if any(axis.varies for axis in stage.definition.axes[inner:]):
            return False
        length = volume(stage.loops[inner:])
        has_tests = any(op.op == "where" for op in stage.definition.operations)
        if length >= 32 * self.lanes or (
            length % self.lanes == 0 and (has_tests or length >= 4 * self.lanes)
        ):
            return False
        if notes.SLIDE in stage.annotations and stage.point[outer].domains - {stage.loops[outer]}:
            return False
        layouts = [
            writers[tensor].storage if tensor in writers else None for tensor in stage.definition.sources
        ]
        if any(isinstance(layout, LoopOrder) for layout in layouts):
            return False
        shapes = tuple(layout.shape if isinstance(layout, Box) else None for layout in layouts)
        extent = volume(stage.loops[outer + 1 : inner + 1])

        def is_contiguous(definition: Definition) -> bool:
            stored = dict(zip(definition.sources, shapes, strict=True))
            offsets = (
                flatten(
                    [straightened(index or ZERO)[0] for index in indices], stored[tensor] or tensor.capacity
                )
                for tensor, indices in definition.reads
            )
            return all(
                steps_evenly(each, definition.axes[outer], definition.axes[inner], extent) for each in offsets
            )

        if stage.definition.remember(("contiguous", shapes, outer, inner, extent), is_contiguous):
            return True
        is_short = length <= min(_CHANNELS, self.lanes // 2) and stage.loops[outer].extent >= self.lanes
        self._is_uneven |= is_short
        return is_short

    def parallelise(self, jobs: int, threads: int, vector: IterDomain | None) -> IterDomain | None:
        """Fuse outer loops until there are enough jobs. Returns the loop that is left for vectors."""
        outer: list[IterDomain] = []
        count = 1
        for loop in self.stage.loops:
            if (
                loop.is_reduction
                or loop.is_ordered
                or loop in self.state.kinds
                or (outer and loop is self.stage.init_loop)
            ):
                break
            if count > 1 and any(
                notes.SLIDE in each.annotations for each in self.state.attach_map.stages_at(loop)
            ):
                break
            if loop is vector:
                if count < 4 * threads and loop.extent >= 16 * self.lanes * threads:
                    # Whole cache lines, so that no two threads write to one.
                    size = -(-loop.extent // (threads * 4 * self.lanes)) * 4 * self.lanes
                    loop, vector = map(self._adopt, self.sch.split(self.ref(loop), [None, size]))
                    outer.append(loop)
                    count *= loop.extent
                break
            outer.append(loop)
            count *= loop.extent
            if count >= jobs * threads or loop in self.state.attach_map:
                break
        if count > 1:
            self.sch.parallel(self.ref(self._fuse(outer)))
        return vector

    def unroll_reduction(self, limit: int) -> None:
        """Unroll reduction loops from the inside out, while the statements stay within the limit."""
        statements = 1
        for loop in reversed(self.stage.loops):
            kind = self.state.kind(loop)
            if kind is LoopKind.VECTORIZED:
                if strip_width(loop, self.lanes) < loop.extent:
                    return
                statements *= -(-loop.extent // self.lanes)
            elif loop.extent > 1:
                statements *= loop.extent
                if kind is LoopKind.UNROLLED:
                    continue
                if not loop.is_reduction or loop in self.state.attach_map:
                    return
                if statements > limit:
                    return self._unroll_partly(loop, limit * loop.extent // statements)
                self.sch.unroll(self.ref(loop))

    def _unroll_partly(self, loop: IterDomain, room: int) -> None:
        """A few steps per pass take the loop's own instructions off the critical path."""
        factors = range(min(room, _MOST_STEPS_PER_PASS), 1, -1)
        if factors and loop.extent >= 4 * factors[0]:
            factor = next((each for each in factors if loop.extent % each == 0), factors[0])
            self.sch.unroll(self.sch.split(self.ref(loop), [None, factor])[1])
