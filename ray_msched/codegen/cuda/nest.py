"""What a GPU adds to a stage's loops: stages that a block fills together, and reductions across threads."""

from __future__ import annotations

from math import prod

from ray_msched.codegen.buffers import Buffers
from ray_msched.codegen.cuda.grid import Grid
from ray_msched.codegen.nest import NestBuilder
from ray_msched.codegen.statements import Allocate, Block, Store, Together, guarded
from ray_msched.codegen.values import Buffer, Literal, Load, ValueBuilder
from ray_msched.ir.index import ZERO, Index
from ray_msched.schedule.launch import MAX_ACCUMULATORS, reducing_threads, thread_loops
from ray_msched.schedule.state import Scope, Stage
from ray_msched.target.gpu_kinds import WARP


class GpuNestBuilder(NestBuilder):
    most_accumulators = MAX_ACCUMULATORS
    cuts_long_sums = False  # blocks and threads cut them already, and most GPUs are slow in float64

    def __init__(self, buffers: Buffers, stage: Stage, grid: Grid) -> None:
        super().__init__(buffers, stage, grid.target)
        self.grid = grid

    def build_for_block(self) -> Block:
        """The nest, on as many of the block's threads as its thread loops use."""
        busy = prod(loop.extent for loop in thread_loops(self.state, self.stage))
        is_busy = (-Index.of(self.grid.thread) + (busy - 1),) if busy < self.grid.thread.extent else ()
        return guarded(is_busy, self.build())

    def _guest(self, stage: Stage) -> Block:
        guest = GpuNestBuilder(self.buffers, stage, self.grid)
        if self.state.is_shared(stage):
            return (Together(guest.build_for_block(), guest.buffer),)
        return guest.build()

    def _open_and_close(self, start: int, total: Load, first: tuple[Literal]) -> tuple[Block, Block]:
        group = reducing_threads(self.state, self.stage)
        if group == 1:
            return super()._open_and_close(start, total, first)
        thread = Index.of(self.grid.thread)
        own = Load(Buffer("sum", total.dtype, 1, Scope.REGISTER), ZERO)
        fold = Store(own.buffer, ZERO, (total,), self.stage.definition.combiner)
        exchange = self._butterfly(own, min(group, WARP))
        if (warps := group // WARP) > 1:
            sums = Buffer("sums", total.dtype, WARP, Scope.SHARED)
            give = guarded((-(thread % WARP),), (Store(sums, thread // WARP, (own,)),))
            take = Store(own.buffer, ZERO, (Load(sums, thread // group * warps + thread % warps),))
            exchange += (Allocate((sums,), (Together(give, sums), take)), *self._butterfly(own, warps))
        closing = (
            Store(own.buffer, ZERO, first),
            *self._over(start, fold, with_lanes=True),
            Together(exchange),
            *guarded((-(thread % group),), (Store(self.buffer, self.index, (own,)),)),
        )
        reset = self._over(start, Store(total.buffer, total.index, first), with_lanes=True)
        return reset, (Allocate((own.buffer,), closing),)

    def _butterfly(self, own: Load, lanes: int) -> Block:
        """After it, each of that many neighbouring lanes has all their values combined."""
        steps = []
        for level in range(1, lanes.bit_length()):
            builder = ValueBuilder()
            value = builder.add(own)
            sent = builder.apply("cast", value, dtype="int32") if own.dtype == "bool" else value
            mask = builder.add(Literal(lanes >> level, "int32"))
            other = builder.apply("shuffle", sent, mask, dtype=builder.nodes[sent].dtype)
            other = builder.apply("cast", other, dtype=own.dtype)
            steps.append(Store(own.buffer, ZERO, builder.finish(other), self.stage.definition.combiner))
        return tuple(steps)
