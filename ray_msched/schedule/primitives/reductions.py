"""Taking a reduction apart: its partial results, and its initialisation."""

from __future__ import annotations

from ray_msched.errors import IllegalStep
from ray_msched.ir.affine import from_index
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.expr import Axis, Const, Op, Read
from ray_msched.ir.index import Index
from ray_msched.ir.normal_form import identity
from ray_msched.ir.tensor import Tensor
from ray_msched.schedule.definition import Definition
from ray_msched.schedule.primitives import checks
from ray_msched.schedule.region import bounds_guards
from ray_msched.schedule.state import Stage, State


def rfactor(state: State, loop: IterDomain) -> Stage:
    """A new stage keeps one partial result per iteration of `loop`; the old one combines them."""
    stage = state.owner(loop)
    old = stage.definition
    if not loop.is_reduction or old.combiner is None:
        raise IllegalStep(f"cannot rfactor {loop}: it is not a reduction loop.")
    checks.require_movable(state, stage, "rfactor")
    checks.require_unordered(stage, "rfactor")
    if stage.init_loop is not None:
        raise IllegalStep(f"cannot rfactor {stage}: do so before decompose_reduction.")

    axes = tuple(IterDomain(axis.length, axis.name) for axis in (*old.axes, loop))
    axes[-1].rfactor_product = True
    others = [each for each in stage.loops if each.is_reduction and each is not loop]
    reduce_axes = tuple(IterDomain(each.extent, each.name, is_reduction=True) for each in others)
    renamed = dict(zip([loop, *others], map(Index.of, [axes[-1], *reduce_axes]), strict=True))
    point = {axis: index.substitute(renamed) for axis, index in state.resolved_point(stage).items()}
    point.update(zip(old.axes, map(Index.of, axes), strict=False))
    value = old.value_at(point, axes + reduce_axes)

    variables = {axis: Axis(axis) for axis in axes + reduce_axes}
    guards = [state.resolve(guard) for guard in stage.guards]
    for guard in guards:
        if not guard.domains.isdisjoint(renamed):
            test = Op("ge", (from_index(guard.substitute(renamed), variables), Const(0, "int64")), "bool")
            value = Op("where", (test, value, identity(old.combiner, value.dtype)), value.dtype)

    partials = Tensor(f"{stage.name}_partial", tuple(axis.length for axis in axes), old.tensor.dtype)
    partial = Definition(partials, axes, value, old.combiner if reduce_axes else None, reduce_axes)
    total = Read(partials, tuple(Axis(axis) for axis in (*old.axes, loop)))
    state.redefine(stage, Definition(old.tensor, old.axes, total, old.combiner, (loop,)))
    state.set_loops(stage, [each for each in stage.loops if each not in others])
    stage.point = (*stage.point[: len(old.axes)], Index.of(loop))
    stage.guards = tuple(guard for guard in guards if guard.domains.isdisjoint(renamed))
    stage.guards += bounds_guards(stage.point[-1:], (loop.length,))
    # If only reduction loops were touched, the stage is as good as new and may still be moved.
    stage.is_transformed = stage.loops != [*old.axes, loop] or any(
        each in state.kinds for each in stage.loops
    )
    stage.is_transformed |= stage.storage is not None
    return state.add_stage(partial, partials.name, state.stages.index(stage))


def decompose_reduction(state: State, stage: Stage, loop: IterDomain) -> None:
    """Initialise in a nest of its own before `loop`, rather than in the first step of the reduction."""
    if not stage.is_reduction:
        raise IllegalStep(f"cannot decompose {stage}: it is not a reduction.")
    checks.require_own_reduction(state, stage, "decompose")
    if state.owner(loop) is not stage:
        raise IllegalStep(f"cannot initialise {stage} before {loop}: that is a loop of {state.owner(loop)}.")
    if any(outer.is_reduction for outer in stage.loops[: stage.loops.index(loop)]):
        raise IllegalStep(
            f"cannot initialise {stage} before {loop}: a reduction loop outside it would do so again. "
            "Choose the first reduction loop, or one outside that."
        )
    stage.init_loop = loop
    stage.is_transformed = True
