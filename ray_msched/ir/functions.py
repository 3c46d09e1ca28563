"""The functions and reductions that expressions are written with. Each behaves as NumPy's does."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

from ray_msched.errors import Error
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.expr import POSITIONS, Axis, Expr, Reduce, substitute
from ray_msched.ir.limits import check_depth, check_size
from ray_msched.ir.promotion import apply, as_expr
from ray_msched.ir.walk import depths


def where(condition: Any, if_true: Any, if_false: Any) -> Expr:
    """Pick an arm. Only that arm is read, so the condition can guard its indices."""
    return apply("where", condition, if_true, if_false)


def all_of(tests: Sequence[Expr]) -> Expr:
    return reduce(operator.and_, tests)


def maximum(x: Any, y: Any) -> Expr:
    """The greater of two values; NaN if either is."""
    return apply("maximum", x, y)


def minimum(x: Any, y: Any) -> Expr:
    """The lesser of two values; NaN if either is."""
    return apply("minimum", x, y)


def pow(x: Any, y: Any) -> Expr:
    return apply("pow", x, y)


def abs(x: Any) -> Expr:
    return apply("abs", x)


def floor(x: Any) -> Expr:
    return apply("floor", x)


def round(x: Any) -> Expr:
    """The nearest whole number; halves go to the even one."""
    return apply("round", x)


def exp(x: Any) -> Expr:
    return apply("exp", x)


def log(x: Any) -> Expr:
    return apply("log", x)


def sqrt(x: Any) -> Expr:
    return apply("sqrt", x)


def sin(x: Any) -> Expr:
    return apply("sin", x)


def cos(x: Any) -> Expr:
    return apply("cos", x)


def tanh(x: Any) -> Expr:
    return apply("tanh", x)


def erf(x: Any) -> Expr:
    return apply("erf", x)


def sum(source: Any, axis: Axis | Sequence[Axis]) -> Expr:
    """The sum over one axis or several, in any order and in the type of `source`."""
    return _reduce("sum", source, axis)


def max(source: Any, axis: Axis | Sequence[Axis]) -> Expr:
    """The greatest value over one axis or several; NaN if any is."""
    return _reduce("max", source, axis)


def min(source: Any, axis: Axis | Sequence[Axis]) -> Expr:
    """The least value over one axis or several; NaN if any is."""
    return _reduce("min", source, axis)


def argmax(source: Any, axis: Axis) -> Expr:
    """The first position of the greatest value along one axis, or of a NaN, as int64."""
    return _reduce("argmax", source, axis)


def argmin(source: Any, axis: Axis) -> Expr:
    """The first position of the least value along one axis, or of a NaN, as int64."""
    return _reduce("argmin", source, axis)


def check_reduction(op: str, axes: Sequence[Any]) -> None:
    if op in POSITIONS and len(axes) != 1:
        raise Error(f"ms.{op} takes one axis, not {len(axes)}. Reshape the tensor, or reduce twice.")
    for axis in axes:
        if not isinstance(axis, Axis) or not axis.domain.is_reduction:
            pairwise = "" if op not in ("max", "min") else f" For the {op} of two values, use ms.{op}imum."
            raise Error(f"ms.{op} cannot reduce over {axis!r}. Make its axes with ms.reduce_axis.{pairwise}")
        if op != "sum" and axis.extent == 0:
            raise Error(
                f"the {op} over the empty axis {axis.name} has no value. Give it an extent from 1 up."
            )
    if len(set(axes)) < len(axes):
        raise Error(f"ms.{op} was given an axis twice, in {list(axes)}. List each axis once.")
    check_size(f"the range of ms.{op}", tuple(axis.extent for axis in axes), "int8")


def _reduce(op: str, source: Any, axis: Axis | Sequence[Axis]) -> Expr:
    axes: list[Any] = list(axis) if isinstance(axis, list | tuple) else [axis]
    check_reduction(op, axes)
    body = as_expr(source)
    if not axes:
        return body
    check_depth(f"the operand of ms.{op}", depths(body)[body])
    # Each reduction binds axes of its own, so the user's can be reused, even one inside another.
    own = {axis.domain: Axis(IterDomain(axis.extent, axis.name, is_reduction=True)) for axis in axes}
    return Reduce(op, substitute(body, own), list(own.values()))
