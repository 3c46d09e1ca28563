"""Notes on threads, vectors and unrolling, which a postproc carries out once every stage has its place."""

from __future__ import annotations

from collections.abc import Sequence

from ray_msched.schedule import Schedule, StageRef
from ray_msched.space import notes
from ray_msched.space.patterns import is_minor, volume
from ray_msched.space.protocols import UsesContext

_NEVER_WORTH_THREADS = 1 << 11
_ALWAYS_WORTH_THREADS = 1 << 21


class ParallelizeVectorizeUnroll(UsesContext):
    def __init__(
        self, jobs_per_thread: Sequence[int] = (16, 1), unroll_limits: Sequence[int] = (28, 0, 48, 144)
    ) -> None:
        self.jobs_per_thread = tuple(jobs_per_thread)
        self.unroll_limits = tuple(unroll_limits)

    def apply(self, sch: Schedule, stage: StageRef) -> list[Schedule]:
        own = sch.get(stage)
        # The outer loops of an epilogue, or of a row fusion, carry the work of the stages under them.
        work = max(volume(each.definition.all_axes) for each in (own, *sch.state.producers(own)))
        is_root = own.storage is None or notes.PACK in own.annotations
        if self.context.target.threads > 1 and is_root and work > _NEVER_WORTH_THREADS:
            jobs = self.jobs_per_thread + (0,) * (work < _ALWAYS_WORTH_THREADS)
            self._note(sch, stage, notes.PARALLEL, jobs[:1] if notes.PACK in own.annotations else jobs)
        if not own.is_reduction:
            sch.annotate(stage, 1, key=notes.VECTORIZE)
        elif not is_minor(sch.state, own):
            self._note(sch, stage, notes.UNROLL, self.unroll_limits)
        return [sch]

    def _note(self, sch: Schedule, stage: StageRef, key: str, options: tuple[int, ...]) -> None:
        if options:
            value = options[0] if len(options) == 1 else sch.sample_categorical(options, decision=0)
            sch.annotate(stage, value, key=key)
