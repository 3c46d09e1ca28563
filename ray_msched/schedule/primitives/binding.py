"""Running loops on a GPU's blocks, threads and tensor cores."""

from __future__ import annotations

from ray_msched.errors import IllegalStep
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.dtypes import HALF_FLOATS
from ray_msched.ir.expr import Expr, is_op
from ray_msched.ir.walk import free_domains
from ray_msched.schedule.definition import Definition
from ray_msched.schedule.launch import thread_loops
from ray_msched.schedule.primitives import checks
from ray_msched.schedule.primitives.loops import mark, serial_owner
from ray_msched.schedule.state import BOUND_KINDS, THREAD_KINDS, LoopKind, Stage, State
from ray_msched.target.gpu_kinds import BLOCK_THREADS

MAX_DEPTH = 8
MAX_VIRTUAL_THREADS = 64
# mma.m16n8k16 gives each of 8 × 4 lanes 2 × 2 results.
MMA_STEPS, MMA_LANES, MMA_RESULTS = 16, (8, 4), (2, 2)

_AXES = {str(kind): kind for kind in (*BOUND_KINDS, LoopKind.VTHREAD)}


def bind(state: State, loop: IterDomain, *, axis: str) -> None:
    if axis not in _AXES:
        raise IllegalStep(f"cannot bind {loop} to {axis!r}. Choose from: {', '.join(_AXES)}.")
    stage, kind = serial_owner(state, loop, "bind"), _AXES[axis]
    checks.require_independent(loop, "bind")
    if loop.is_reduction or (
        stage.mixes_elements and any(each.is_ordered for each in stage.loops[: stage.loops.index(loop)])
    ):
        checks.require_unordered(stage, f"bind {loop} of")
    is_root = state.attach_map.loop_of(stage) is None
    if kind is LoopKind.BLOCK and not is_root:
        raise IllegalStep(f"cannot bind {loop} to blocks: {stage} runs inside another stage's kernel.")
    if kind is LoopKind.THREAD and not (is_root or state.is_shared(stage)):
        raise IllegalStep(
            f"cannot bind {loop} to threads: each thread has its own {stage}. "
            "Give it the shared scope before placing it."
        )
    if kind is LoopKind.VTHREAD and loop.extent > MAX_VIRTUAL_THREADS:
        raise IllegalStep(f"cannot bind {loop}: the limit is {MAX_VIRTUAL_THREADS} virtual threads.")
    if kind in THREAD_KINDS:
        for guest in state.stages:
            if state.is_shared(guest) and loop in state.outer_loops(guest):
                raise IllegalStep(
                    f"cannot bind {loop}: the shared stage {guest} was sized for one of its iterations. "
                    "Bind loops before placing shared stages under them."
                )
    if loop.is_reduction:
        _require_reducible(state, stage, loop, kind)
    elif kind is LoopKind.VTHREAD:
        checks.require_own_reduction(state, stage, "give virtual threads to")
    mark(state, stage, loop, kind)


def _require_reducible(state: State, stage: Stage, loop: IterDomain, kind: LoopKind) -> None:
    if kind is not LoopKind.THREAD:
        raise IllegalStep(f"cannot bind {loop} to {kind}s: it is a reduction. Use rfactor on it first.")
    if loop.extent.bit_count() != 1 or loop.extent > BLOCK_THREADS:
        raise IllegalStep(f"cannot reduce across {loop}: split off a power of two, up to {BLOCK_THREADS}.")
    checks.require_own_reduction(state, stage, "bind another reduction loop of")
    first = next(place for place, each in enumerate(stage.loops) if each.is_reduction)
    is_last = all(each.is_reduction for each in stage.loops[first:])
    has_virtual = any(state.kind(each) is LoopKind.VTHREAD for each in stage.loops)
    if not is_last or has_virtual or stage.init_loop is not None:
        raise IllegalStep(
            f"cannot reduce across {loop}: the reduction loops of {stage} must be its innermost, "
            "with no virtual threads and no decompose_reduction."
        )


def pipeline(state: State, loop: IterDomain, depth: int) -> None:
    stage = serial_owner(state, loop, "pipeline")
    if not 1 <= depth <= MAX_DEPTH:
        raise IllegalStep(f"cannot pipeline {loop} {depth} deep: give a depth from 1 to {MAX_DEPTH}.")
    if min(depth, loop.extent) > 1:
        state.depths[loop] = min(depth, loop.extent)
        mark(state, stage, loop, LoopKind.PIPELINED)


def half_factors(definition: Definition) -> tuple[Expr, Expr] | None:
    """The factors of a float32 sum of products of one 16-bit type."""
    value = definition.value
    if definition.combiner != "sum" or not is_op(value, "mul") or value.dtype != "float32":
        return None
    if not all(is_op(factor, "cast") for factor in value.args) or definition.index_sources:
        return None
    first, second = (factor.args[0] for factor in value.args)
    return (first, second) if first.dtype == second.dtype and first.dtype in HALF_FLOATS else None


def tensorize(state: State, loop: IterDomain) -> None:
    """The loops already say which lane holds which result, so this changes only the instructions used."""
    stage = serial_owner(state, loop, "tensorize")
    factors = half_factors(stage.definition)
    if factors is None:
        raise IllegalStep(
            f"cannot tensorize {stage}: it is not a float32 sum of float16 or bfloat16 products."
        )
    tile = stage.loops[stage.loops.index(loop) + 1 :]
    team = stage
    while not (state.attach_map.loop_of(team) is None or state.is_shared(team)):
        team = state.owner(state.outer_loops(team)[-1])
    lanes = thread_loops(state, team)[-2:]
    is_shaped = (
        (loop.is_reduction, loop.extent) == (True, MMA_STEPS)
        and tuple(each.extent for each in lanes + tile[-2:]) == MMA_LANES + MMA_RESULTS
        and set(lanes) <= set(state.loops_through(loop))
        and all(state.kind(each) is LoopKind.UNROLLED for each in tile)
        and not any(each.is_reduction for each in lanes + tile)
    )
    if not is_shaped:
        raise IllegalStep(
            f"cannot tensorize {loop}: it must be a reduction of 16, inside thread loops that end in "
            "8 and 4, and around unrolled spatial loops that end in 2 and 2."
        )
    rows, columns = {lanes[0], tile[-2]}, {lanes[1], tile[-1]}
    point = state.resolved_point(stage)
    first, second = (
        {each for axis in free_domains(factor)[factor] for each in point[axis].domains} for factor in factors
    )
    if (first & columns or second & rows) and (first & rows or second & columns):
        raise IllegalStep(
            f"cannot tensorize {loop}: one factor must not move with {lanes[0]} and {tile[-2]}, "
            f"and the other not with {lanes[1]} and {tile[-1]}."
        )
    mark(state, stage, loop, LoopKind.TENSORIZED)
