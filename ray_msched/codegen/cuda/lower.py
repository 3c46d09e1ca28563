"""Lowering for a GPU: each stage at the root becomes a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ray_msched.codegen.buffers import Buffers
from ray_msched.codegen.cuda.grid import Grid
from ray_msched.codegen.cuda.nest import GpuNestBuilder
from ray_msched.codegen.cuda.passes.barriers import insert_barriers
from ray_msched.codegen.cuda.passes.guards import sink_guards
from ray_msched.codegen.cuda.passes.pipelines import fetch_ahead
from ray_msched.codegen.cuda.passes.tensor_cores import use_tensor_cores
from ray_msched.codegen.cuda.passes.vectors import move_vectors
from ray_msched.codegen.cuda.passes.virtual import interleave_virtual_threads
from ray_msched.codegen.lower import Lowered, Nest
from ray_msched.codegen.verify import run_passes
from ray_msched.errors import Error
from ray_msched.schedule import Schedule
from ray_msched.schedule.launch import demands
from ray_msched.schedule.state import LoopKind, Scope
from ray_msched.target import GpuTarget
from ray_msched.target.gpu_kinds import BLOCK_THREADS

PASSES = (
    sink_guards,  # first, since no later pass may find a barrier under a test that differs between threads
    interleave_virtual_threads,
    fetch_ahead,  # it moves stores, so it comes before those that turn stores into intrinsics
    use_tensor_cores,
    move_vectors,
    insert_barriers,
)

_MAX_BLOCKS = 2**31 - 1


@dataclass(frozen=True)
class GpuNest(Nest):
    grid: Grid


def lower_for_gpu(sch: Schedule, target: GpuTarget, earlier_errors: Sequence[str] = ()) -> Lowered:
    state = sch.state
    if LoopKind.SLIDING in state.kinds.values():
        raise Error("A GPU has no sliding windows. Leave out slide, and give the stage the shared scope.")
    buffers, constants, needs = Buffers(state, earlier_errors), state.constant_stages(), demands(state)
    for stage in state.stages:
        attached = Scope.SHARED if state.is_shared(stage) else Scope.REGISTER
        buffers.of[stage.tensor] = replace(
            buffers.of[stage.tensor], scope=Scope.GLOBAL if stage in needs else attached
        )
    nests = []
    for stage in filter(needs.__contains__, state.stages):
        demand = needs[stage]
        if demand.threads > BLOCK_THREADS or demand.blocks > _MAX_BLOCKS:
            raise Error(
                f"{stage} needs {demand.blocks} blocks of {demand.threads} threads, and the limits are "
                f"{_MAX_BLOCKS} and {BLOCK_THREADS}. Bind shorter loops."
            )
        grid = Grid(state, stage, demand, target)
        around = replace(buffers.around(stage), loops=(grid.block, grid.thread), bound=grid.digits)
        body = run_passes(GpuNestBuilder(buffers, stage, grid).build_for_block(), PASSES, grid, around)
        nests.append(GpuNest(body, buffers.of[stage.tensor], stage in constants, grid))
    arguments = tuple(buffers.of[tensor] for tensor in (*state.dag.inputs, *state.dag.results))
    return Lowered(arguments, tuple(nests), tuple(buffers.index_errors), state.dag.sizes)
