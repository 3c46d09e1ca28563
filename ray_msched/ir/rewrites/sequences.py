"""Masked reductions that need only one pass: running sums, and sums into the place that a label names."""

from __future__ import annotations

from ray_msched.ir.affine import as_conditions
from ray_msched.ir.bounds import find_overrun
from ray_msched.ir.dag import ComputeDAG
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.dtypes import is_float, is_integer
from ray_msched.ir.expr import Axis, Const, Expr, Op, Reduce, is_op, substitute
from ray_msched.ir.functions import maximum, minimum, where
from ray_msched.ir.normal_form import identity
from ray_msched.ir.rewrites.stages import (
    axes_of,
    domains_of,
    has_gathers,
    looked_through,
    read_at,
    replacing_stages,
    size_of,
    tabulated,
)
from ray_msched.ir.scan import scan
from ray_msched.ir.sizes import has_tail, tiles_in
from ray_msched.ir.tensor import Tensor
from ray_msched.ir.walk import depends_on_data

_SHORTEST = 8
_LONGEST_IN_FLOAT32 = 4096  # a longer running sum would drift
_PRIVATE_COPIES = 8


class FindScans:
    """A reduction masked by `k <= i`, or by any such bound on either side, becomes a scan."""

    is_proven = always_pays = True

    def apply(self, dag: ComputeDAG) -> list[ComputeDAG]:
        return replacing_stages(dag, lambda stage: _as_scan(stage, bool(dag.tolerance)))


class FindScatters:
    """A reduction masked by `label[k] == m` visits each term once. A label out of range adds to nothing."""

    is_proven = always_pays = True

    def apply(self, dag: ComputeDAG) -> list[ComputeDAG]:
        return replacing_stages(dag, lambda stage: _as_scatter(stage, bool(dag.tolerance)))


def _masked(stage: Tensor, is_finite: bool) -> tuple[Reduce, Expr, Expr] | None:
    """A reduction, the test under which a step counts, and its term."""
    body = stage.body
    if not isinstance(body, Reduce) or body.dtype == "bool":
        return None
    source, neutral = looked_through(body.source), identity(body.op, body.dtype).value
    found = None
    if is_op(source, "where"):
        test, yes, no = source.args
        for picked, term, other in ((test, yes, no), (~test, no, yes)):
            found = (picked, term) if isinstance(other, Const) and other.value == neutral else found
    elif body.op == "sum" and _is_indicator(source):
        found = source.args[0], Const(1, body.dtype)
    elif body.op == "sum" and is_op(source, "mul") and (is_finite or not is_float(body.dtype)):
        for mask, term in (source.args, source.args[::-1]):
            found = (mask.args[0], term) if _is_indicator(mask) else found
    return (body, *found) if found and not has_gathers(found[1]) else None


def _is_indicator(expr: Expr) -> bool:
    return is_op(expr, "cast") and expr.args[0].dtype == "bool"


def _as_scan(stage: Tensor, is_finite: bool) -> Tensor | None:
    if not (masked := _masked(stage, is_finite)):
        return None
    (body, test, term), axes = masked, axes_of(stage)
    (bound, *others), step = as_conditions(test) or [None], body.axes[0].domain
    if bound is None or others or len(body.axes) > 1 or len(bound.terms) != 2 or step.extent < _SHORTEST:
        return None
    sign = bound.terms.get(step, 0)
    place = next((axis for axis in axes if bound.terms.get(axis) == -sign), None)
    # The mask may be all that keeps the term's reads in range.
    if abs(sign) != 1 or place is None or place in domains_of(term) or find_overrun(term):
        return None
    wide = (
        "float64"
        if (body.op, body.dtype) == ("sum", "float32") and step.extent > _LONGEST_IN_FLOAT32
        else body.dtype
    )
    along = [step if axis is place else axis for axis in axes]
    dim, combine = axes.index(place), {"sum": Expr.__add__, "max": maximum, "min": minimum}[body.op]

    def advance(previous: Tensor, *point: Expr) -> Expr:
        own = substitute(term, dict(zip(along, point, strict=True)))
        return combine(previous[point[:dim] + point[dim + 1 :]], own.astype(wide))

    running = scan(
        [each.length for each in along], advance, identity(body.op, wide), dim, sign > 0, stage.name
    )
    if not bound.constant and step.length == place.length and wide == body.dtype:
        return running
    last = Axis(place) - sign * bound.constant
    inside = minimum(maximum(last, 0), step.length - 1)
    value = running[[inside if axis is place else Axis(axis) for axis in axes]].astype(body.dtype)
    has_steps = last < step.length if sign > 0 else last >= 0
    return tabulated(stage.name, axes, where(has_steps, value, identity(body.op, body.dtype)))


def _as_scatter(stage: Tensor, is_finite: bool) -> Tensor | None:
    if not (masked := _masked(stage, is_finite)) or not is_op(masked[1], "eq"):
        return None
    (body, test, term), axes = masked, axes_of(stage)
    label, axis = test.args if isinstance(test.args[1], Axis) else test.args[::-1]
    if not isinstance(axis, Axis) or axis.domain not in axes or axis.domain.extent < _SHORTEST // 2:
        return None
    if any(each.varies for each in axes[axes.index(axis.domain) :]):
        return None
    if (
        not is_integer(label.dtype)
        or not depends_on_data(label)
        or axis.domain in domains_of(label) + domains_of(term)
    ):
        return None
    steps, neutral = [each.domain for each in body.axes], identity(body.op, body.dtype)
    # Private copies let threads share the terms, and keep a float32 sum's chains short.
    longest = max(steps, key=lambda each: each.extent)
    wanted = _PRIVATE_COPIES
    if body.op == "sum" and body.dtype == "float32":
        wanted = max(wanted, size_of(steps) // (_LONGEST_IN_FLOAT32 // 2))
    copies = min(wanted, longest.extent, size_of(steps) // (4 * axis.extent))
    if copies < 2:
        return tabulated(
            stage.name, axes, where(Op("picks", [label, axis], "bool"), term, neutral), body.op, steps
        )
    within = IterDomain(tiles_in(longest.extent, copies), longest.name)
    copy = IterDomain(tiles_in(longest.length, within.extent), "copy")
    position = Axis(copy) * within.extent + Axis(within)
    label, term = (substitute(each, {longest: position}) for each in (label, term))
    if has_tail(longest.length, within.extent):
        label, term = (
            where(position < longest.length, label, -1),
            where(position < longest.length, term, neutral),
        )
    value = where(Op("picks", [label, axis], "bool"), term, neutral)
    partial = tabulated(
        f"{stage.name}_partial",
        [copy, *axes],
        value,
        body.op,
        [within if each is longest else each for each in steps],
    )
    return tabulated(stage.name, axes, read_at(partial, [copy, *axes]), body.op, [copy])
