"""Reshaping a stage's loops, and choosing how each one runs."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from ray_msched.errors import IllegalStep
from ray_msched.ir import domain
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.index import Index
from ray_msched.schedule.primitives import checks
from ray_msched.schedule.state import LoopKind, Stage, State

MAX_UNROLL = 512
_MAX_COVERED = 2**48  # indices are 64-bit, and are multiplied by strides


def split(state: State, loop: IterDomain, factors: Sequence[int | None]) -> list[IterDomain]:
    stage = serial_owner(state, loop, "split")
    pieces: list[IterDomain] = []
    rest = loop
    for factor in _inner_factors(loop, factors):
        step = state.uses[rest] = domain.split(rest, factor)
        if rest.extent % factor:
            stage.guards += (Index({rest: -1}, rest.extent - 1),)
        pieces.append(step.inner)
        rest = step.outer
    pieces.append(rest)
    pieces.reverse()
    if len(pieces) > 2:
        for number, piece in enumerate(pieces):
            piece.name = f"{loop.name}{number}"
    _replace(state, stage, [loop], pieces)
    return pieces


def _inner_factors(loop: IterDomain, factors: Sequence[int | None]) -> list[int]:
    """All factors but the outermost, innermost first."""
    known = [factor for factor in factors if factor is not None]
    covered = prod(known)
    if len(factors) < 2 or len(known) < len(factors) - 1 or min(known) < 1 or covered > _MAX_COVERED:
        raise IllegalStep(
            f"cannot split {loop} by {list(factors)}: give two or more factors from 1 up, "
            "of which at most one is None, with a product below 2**48."
        )
    if len(known) == len(factors) and covered < loop.extent:
        raise IllegalStep(
            f"cannot split {loop} by {list(factors)}: they cover only {covered} iterations. "
            "Make one of them None."
        )
    return [-(-loop.extent // covered) if factor is None else factor for factor in factors[:0:-1]]


def fuse(state: State, *loops: IterDomain) -> IterDomain:
    if not loops:
        raise IllegalStep("cannot fuse no loops: give at least one.")
    stage = state.owner(loops[0])
    start = stage.loops.index(loops[0])
    if tuple(stage.loops[start : start + len(loops)]) != loops:
        raise IllegalStep(
            f"cannot fuse {list(loops)}: they are not adjacent loops of one stage, outermost first. "
            f"{stage} has {stage.loops}; reorder them first."
        )
    for loop in loops:
        serial_owner(state, loop, "fuse")
        if loop in state.attach_map and loop is not loops[-1]:
            guest = state.attach_map.stages_at(loop)[0]
            raise IllegalStep(f"cannot fuse {list(loops)}: {guest} is computed between them.")
        if loop is stage.init_loop and loop is not loops[0]:
            raise IllegalStep(f"cannot fuse {list(loops)}: {stage} is initialised between them.")
    fused, steps = loops[0], []
    for loop in loops[1:]:
        steps.append(domain.merge(fused, loop))
        fused = steps[-1].whole
    for step in steps:
        state.uses[step.outer] = state.uses[step.inner] = state.merges[step.whole] = step
    _replace(state, stage, loops, [fused])
    return fused


def reorder(state: State, *loops: IterDomain) -> None:
    if not loops:
        return
    stage = state.owner(loops[0])
    moved = set(loops)
    if len(moved) < len(loops) or not moved.issubset(stage.loops):
        raise IllegalStep(
            f"cannot reorder {list(loops)}: give distinct loops of one stage. {stage} has {stage.loops}."
        )
    checks.require_own_reduction(state, stage, "reorder")
    replacements = iter(loops)
    order = [next(replacements) if loop in moved else loop for loop in stage.loops]
    for position, loop in enumerate(stage.loops):
        if loop in state.attach_map and (
            order[position] is not loop or set(order[:position]) != set(stage.loops[:position])
        ):
            raise IllegalStep(
                f"cannot reorder {list(loops)}: {state.attach_map.stages_at(loop)[0]} is computed under "
                f"{loop}, so no loop may cross that one. Reorder before placing other stages."
            )
        if order[position] is not loop and state.kinds.get(loop) not in (None, LoopKind.UNROLLED):
            raise IllegalStep(f"cannot move {loop}: it is {state.kind(loop)}. Reorder before marking loops.")
    if stage.init_loop and any(loop.is_reduction for loop in order[: order.index(stage.init_loop)]):
        raise IllegalStep(
            f"cannot reorder {list(loops)}: a reduction loop would run the initialisation of {stage} again."
        )
    for loop in (loop for loop in stage.loops if loop.is_ordered):
        overtaking = set(order[: order.index(loop)]) - set(stage.loops[: stage.loops.index(loop)])
        if any(each.is_ordered or stage.mixes_elements for each in overtaking):
            raise IllegalStep(
                f"cannot reorder {list(loops)}: a step of the scan would run before one that it reads."
            )
    stage.loops = order
    stage.is_transformed = True


def parallel(state: State, loop: IterDomain) -> None:
    stage = serial_owner(state, loop, "parallelise")
    checks.require_independent(loop, "parallelise")
    if loop.is_reduction:
        raise IllegalStep(
            f"cannot parallelise {loop}: its iterations update the same elements. Use rfactor on it first."
        )
    if stage.loops[0] is not loop or state.attach_map.loop_of(stage) is not None:
        raise IllegalStep(
            f"cannot parallelise {loop}: threads share only the outermost loop of a nest. "
            "Reorder it to the outside, or fuse it with the loops around it."
        )
    mark(state, stage, loop, LoopKind.PARALLEL)


def vectorize(state: State, loop: IterDomain) -> None:
    stage = serial_owner(state, loop, "vectorise")
    checks.require_independent(loop, "vectorise")
    if loop.is_reduction:
        _require_own_places(stage, loop)
    if stage.loops[-1] is not loop:
        raise IllegalStep(f"cannot vectorise {loop}: it is not the innermost loop of {stage}. Reorder first.")
    if loop in state.attach_map:
        raise IllegalStep(
            f"cannot vectorise {loop}: {state.attach_map.stages_at(loop)[0]} is computed under it."
        )
    mark(state, stage, loop, LoopKind.VECTORIZED)


def _require_own_places(stage: Stage, loop: IterDomain) -> None:
    if stage.definition.scattered_axis:
        raise IllegalStep(
            f"cannot vectorise {loop}: two lanes of a scatter may pick one place. Choose a spatial loop."
        )


def unroll(state: State, loop: IterDomain) -> None:
    stage = serial_owner(state, loop, "unroll")
    if loop.extent > MAX_UNROLL:
        raise IllegalStep(f"cannot unroll {loop}: the limit is {MAX_UNROLL} iterations. Split it first.")
    mark(state, stage, loop, LoopKind.UNROLLED)


def mark(state: State, stage: Stage, loop: IterDomain, kind: LoopKind) -> None:
    state.kinds[loop] = kind
    stage.is_transformed = True


def serial_owner(state: State, loop: IterDomain, action: str) -> Stage:
    if loop in state.kinds and loop in state.owners:
        raise IllegalStep(
            f"cannot {action} {loop}: it is already {state.kinds[loop]}. Mark a loop once, and last."
        )
    return state.owner(loop)


def _replace(state: State, stage: Stage, old: Sequence[IterDomain], new: list[IterDomain]) -> None:
    start = stage.loops.index(old[0])
    stage.loops[start : start + len(old)] = new
    stage.is_transformed = True
    for loop in old:
        del state.owners[loop]
    for loop in new:
        state.owners[loop] = stage
    if old[-1] in state.attach_map:
        state.attach_map.move(old[-1], new[-1])
    if stage.init_loop is old[0]:
        stage.init_loop = new[0]
