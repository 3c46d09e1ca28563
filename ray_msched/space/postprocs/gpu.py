"""The postprocs for a GPU."""

from __future__ import annotations

from contextlib import suppress
from itertools import takewhile
from math import gcd

from ray_msched.errors import IllegalStep
from ray_msched.ir import dtypes
from ray_msched.schedule import Schedule
from ray_msched.schedule.launch import MAX_ACCUMULATORS, Demand, demands, virtual_threads
from ray_msched.schedule.primitives.binding import MMA_STEPS
from ray_msched.schedule.state import Stage, State
from ray_msched.space import notes
from ray_msched.space.features.gpu import registers_of
from ray_msched.space.patterns import Pattern, loop_refs, volume
from ray_msched.space.protocols import UsesContext
from ray_msched.space.rules.gpu.binding import bind_loops
from ray_msched.target import GpuTarget
from ray_msched.target.gpu_kinds import BLOCK_THREADS, REGISTERS

_MOST_UNROLLED_FETCHES = 16


class RewriteCooperativeFetch(UsesContext):
    """Spreads each shared copy over all the threads of its block, in the widest vectors that stay aligned."""

    def apply(self, sch: Schedule) -> bool:
        for demand in demands(sch.state).values():
            for stage in demand.stages:
                if stage.annotations.pop(notes.FETCH, None) and stage.loops and sch.state.is_shared(stage):
                    self._spread(sch, stage, demand.threads)
        return True

    def _spread(self, sch: Schedule, stage: Stage, threads: int) -> None:
        last = stage.loops[-1]
        width = gcd(self.context.target.vector_bytes // dtypes.itemsize(stage.tensor.dtype), last.extent)
        for read in Pattern(sch.state, stage).reads:
            if read.offset.stride(last) == 1:
                others = (scale for atom, scale in read.offset.terms.items() if atom is not last)
                width = gcd(width, read.offset.constant, *others)
        loops = sch.get_loops(sch.get_stage(stage))
        loops[-1], vector = sch.split(loops[-1], [None, width])
        rounds, lanes = sch.split(sch.fuse(*loops) if len(loops) > 1 else loops[0], [None, threads])
        sch.bind(lanes, "thread")
        sch.vectorize(vector)
        if sch.get(rounds).extent <= _MOST_UNROLLED_FETCHES:
            sch.unroll(rounds)


class RewriteTensorize:
    """Puts the stages that were tiled for tensor cores on them."""

    def apply(self, sch: Schedule) -> bool:
        for stage in sch.state.stages:
            if stage.annotations.pop(notes.TENSORIZE, None):
                steps = [loop for loop in stage.loops if loop.is_reduction and loop.extent == MMA_STEPS]
                try:
                    sch.tensorize(loop_refs(sch, sch.get_stage(stage))[steps[-1]])
                except (IllegalStep, IndexError):  # another rule has changed the stage since
                    return False
        return True


class RewriteUnboundBlock:
    """Binds the outer spatial loops of each kernel that would otherwise run on one thread."""

    def __init__(self, threads: int = 256) -> None:
        self.threads = threads

    def apply(self, sch: Schedule) -> bool:
        state = sch.state
        for root, demand in demands(state).items():
            free = list(
                takewhile(
                    lambda loop: not (loop.is_reduction or loop.is_ordered or loop in state.kinds), root.loops
                )
            )
            hosts = [place for place, loop in enumerate(free) if loop in state.attach_map]
            free = free[: hosts[0] + 1] if hosts else free
            if demand.blocks * demand.threads == 1 and volume(free) > 1:
                refs = loop_refs(sch, sch.get_stage(root))
                with suppress(IllegalStep):  # a shared stage was sized for these loops as they are
                    bind_loops(sch, [refs[loop] for loop in free], min(self.threads, volume(free)))
        return True


class VerifyGPUCode(UsesContext):
    """Rejects what the target cannot launch, or could not keep in registers."""

    def __init__(self, max_virtual_threads: int = 16) -> None:
        self.max_virtual_threads = max_virtual_threads

    def apply(self, sch: Schedule) -> bool:
        return all(self._fits(sch.state, demand) for demand in demands(sch.state).values())

    def _fits(self, state: State, demand: Demand) -> bool:
        target = self.context.target
        assert isinstance(target, GpuTarget)
        nests = (state.outer_loops(stage) + stage.loops for stage in demand.stages)
        return (
            demand.threads <= BLOCK_THREADS
            and demand.blocks < 2**31
            and demand.shared_bytes <= target.shared_bytes
            and demand.private_bytes <= 4 * MAX_ACCUMULATORS
            and registers_of(state, demand) <= min(target.vector_registers, REGISTERS // demand.threads)
            and all(virtual_threads(state, loops) <= self.max_virtual_threads for loops in nests)
        )
