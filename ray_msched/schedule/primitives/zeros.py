"""Sums of products that skip the steps at which one factor is known to be zero."""

from __future__ import annotations

from ray_msched.errors import IllegalStep
from ray_msched.ir import dtypes
from ray_msched.ir.affine import as_conditions, from_index
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.expr import Axis, Const, Expr, Op, Read, is_op
from ray_msched.ir.index import Index
from ray_msched.ir.tensor import Tensor
from ray_msched.ir.walk import free_domains
from ray_msched.schedule.definition import Definition
from ray_msched.schedule.primitives import checks
from ray_msched.schedule.primitives.padding import conjunction, where_all
from ray_msched.schedule.state import Stage, State


def skip_zeros(state: State, stage: Stage) -> Stage:
    """`sum(where(test, x, 0) * w)` becomes a sum that skips the steps at which the test fails.

    A skipped step still adds NaN if its `w` is infinite or NaN. Two small stages keep that: one pass
    over `w` finds such values, and the other gives them to the outputs that skipped them.
    """
    action = "skip the zeros of"
    _require_untouched(state, stage, action)
    parts = stage.definition.remember("skip_zeros", _without_zeros)
    if parts is None:
        raise IllegalStep(
            f"cannot {action} {stage}: it is not a sum of where(test, x, 0) * w with a test on indices."
        )
    return _replace(state, stage, parts)


def skip_padding(state: State, stage: Stage, dim: int) -> Stage:
    """`sum(padded[index] * w)` skips the steps at which the index lies in the zeros along `dim`.

    The padded stage stays, and serves the other dimensions. NaN is kept as in `skip_zeros`.
    """
    action = "skip the padding of"
    _require_untouched(state, stage, action)
    found = padded_dims(state, stage).get(dim)
    parts = found and stage.definition.remember(
        ("skip_padding", found), lambda old: _without_zeros(_with_tests(old, *found), is_compact=True)
    )
    if not parts:
        raise IllegalStep(
            f"cannot {action} {stage}: it is not a sum of x[index] * w, where x is a stage that pads its "
            f"dimension {dim} with zeros. If the padding is inside the sum, use cache_padding first."
        )
    return _replace(state, stage, parts)


def padded_dims(state: State, stage: Stage) -> dict[int, tuple[int, tuple[Index, ...]]]:
    """For each dimension that a sum's factor pads with zeros: which factor, and when it is not in them."""
    definition = stage.definition
    if definition.combiner != "sum" or not is_op(definition.value, "mul"):
        return {}
    found = {}
    for side, read in enumerate(definition.value.args):
        while is_op(read, "cast"):
            read = read.args[0]
        if not isinstance(read, Read) or read.tensor not in state.writers:
            continue
        padded = state.writers[read.tensor].definition
        tests = [] if padded.combiner else zero_tests(padded.value)[0]
        conditions = [each for test in tests for each in as_conditions(test) or ()]
        for dim, index in enumerate(definition.access(read).affine_indices or ()):
            axis = padded.axes[dim]
            moved = [each.substitute({axis: index}) for each in conditions if each.domains == {axis}]
            if can_fail := tuple(each for each in moved if each.bounds()[0] < 0):
                found[dim] = side, can_fail
    return found


def _with_tests(old: Definition, side: int, conditions: tuple[Index, ...]) -> Definition:
    """The same sum, in which one factor says where it is zero."""
    variables = {axis: Axis(axis) for axis in old.all_axes}
    factors = list(old.value.args)
    tests = [from_index(condition, variables) >= 0 for condition in conditions]
    factors[side] = where_all(tests, factors[side], _zero(factors[side].dtype))
    return Definition(old.tensor, old.axes, old.value.with_args(tuple(factors)), "sum", old.reduce_axes)


def _require_untouched(state: State, stage: Stage, action: str) -> None:
    checks.require_unordered(stage, action)
    checks.require_whole(stage, action)
    checks.require_plain_loops(stage, action)
    checks.require_movable(state, stage, action)


def _replace(state: State, stage: Stage, parts: list[Definition]) -> Stage:
    *helpers, total = parts
    for definition in helpers:
        added = state.add_stage(definition, definition.tensor.name, state.stages.index(stage))
    state.redefine(stage, total)
    state.set_loops(stage, list(total.axes))
    stage.point, stage.guards = total.axis_indices, total.size_guards
    return added


def zero_tests(factor: Expr) -> tuple[list[Expr], Expr]:
    """The tests on indices outside which a value is zero, and the value where they all hold."""
    tests, casts = [], []
    while is_op(factor, "where", "cast"):
        if is_op(factor, "cast"):
            casts.append(factor.dtype)
            factor = factor.args[0]
            continue
        test, picked, otherwise = factor.args
        if isinstance(picked, Const):
            test, picked, otherwise = Op("not", (test,), "bool"), otherwise, picked
        if not isinstance(otherwise, Const) or otherwise.value != 0 or as_conditions(test) is None:
            break
        tests.append(test)
        factor = picked
    for dtype in reversed(casts):
        factor = Op("cast", (factor,), dtype)
    return tests, factor


def _without_zeros(old: Definition, is_compact: bool = False) -> list[Definition] | None:
    """The new stages, the main sum last among them, and then what is left of the old one.

    If `is_compact`, the stage of skipped terms has only the axes that it varies along. Stored traces of
    skip_zeros count on its having them all.
    """
    if old.combiner != "sum" or not is_op(old.value, "mul") or old.index_sources:
        return None
    sides = [(*zero_tests(x), w) for x, w in (old.value.args, old.value.args[::-1])]
    tests, x, w = max(sides, key=lambda side: len(side[0]))
    if not tests:
        return None
    name, dtype = old.tensor.name, old.tensor.dtype
    zero = _zero(dtype)
    main = _sum(f"{name}_kept", old.axes, where_all(tests, Op("mul", (x, w), dtype), zero), old.reduce_axes)
    if not dtypes.is_float(dtype):
        return [main, Definition(old.tensor, old.axes, _read(main, old.axes))]

    free = free_domains(Op("and", (*tests, w), "bool"))
    tested = frozenset().union(*(free[test] for test in tests))
    taps = tuple(axis for axis in old.reduce_axes if axis in tested)
    kept = tuple(axis for axis in (*taps, *old.axes) if axis in free[w])
    others = tuple(axis for axis in old.reduce_axes if axis not in tested)
    invalid = _sum(f"{name}_invalid", kept, Op("mul", (zero, w), dtype), others)
    axes = tuple(axis for axis in old.axes if axis in tested | free[w] or not is_compact)
    skipped = _sum(
        f"{name}_skipped", axes, Op("where", (conjunction(tests), zero, _read(invalid, kept)), dtype), taps
    )
    total = Op("add", (_read(main, old.axes), _read(skipped, axes)), dtype)
    return [invalid, skipped, main, Definition(old.tensor, old.axes, total)]


def _sum(name: str, axes: tuple[IterDomain, ...], value: Expr, over: tuple[IterDomain, ...]) -> Definition:
    """A new stage, with axes of its own."""
    tensor = Tensor(name, tuple(axis.length for axis in axes), value.dtype)
    fresh = tuple(IterDomain(axis.length, axis.name, axis in over) for axis in axes + over)
    point = dict(zip(axes + over, map(Index.of, fresh), strict=True))
    moved = Definition(tensor, axes, value, "sum", over).value_at(point, fresh)
    return Definition(tensor, fresh[: len(axes)], moved, "sum" if over else None, fresh[len(axes) :])


def _read(definition: Definition, axes: tuple[IterDomain, ...]) -> Read:
    return Read(definition.tensor, [Axis(axis) for axis in axes])


def _zero(dtype: str) -> Const:
    return Const(0.0 if dtypes.is_float(dtype) else 0, dtype)
