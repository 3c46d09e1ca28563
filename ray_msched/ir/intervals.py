"""Interval arithmetic on expressions, for many boxes of the axes' values at once.

Ends are float64 arrays. An integer end is exact or infinite; a bool is 0 or 1; a float with an infinite
end may be anything, NaN included.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ray_msched.ir.domain import IterDomain
from ray_msched.ir.dtypes import float_info, integer_range, is_float, is_integer, numpy_dtype
from ray_msched.ir.expr import Axis, Const, Expr, Op, SizeValue, is_op

Interval = tuple[Any, Any]

_EXACT = 2.0**52
_ANYTHING: Interval = (np.float64(-np.inf), np.float64(np.inf))
_MONOTONE = {"floor": np.floor, "round": np.rint, "sqrt": np.sqrt}
_APPROXIMATE = {"exp": np.exp, "log": np.log, "tanh": np.tanh}
_IRREGULAR = {
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "shl": np.left_shift,
    "shr": np.right_shift, "floordiv": np.floor_divide, "pow": np.power,
}  # fmt: skip


def intervals(nodes: Sequence[Expr], box: Mapping[IterDomain, Interval]) -> dict[Expr, Interval]:
    """A range around the values of each node; children come before their parents."""
    done: dict[Expr, Interval] = {}
    with np.errstate(all="ignore"):
        for node in nodes:
            if isinstance(node, Axis | SizeValue):
                done[node] = box[node.domain]
            elif isinstance(node, Const):
                done[node] = _held_in(node.dtype, np.float64(node.value), np.float64(node.value))
            elif isinstance(node, Op):
                done[node] = _operation(node, [done[arg] for arg in node.args])
            else:
                done[node] = _held_in(node.dtype, *_ANYTHING)
    return done


def _held_in(dtype: str, low: Any, high: Any) -> Interval:
    """What becomes of exact results in a type: floats round, and integers that may wrap are unknown."""
    if is_float(dtype):
        low, high = (np.asarray(end).astype(numpy_dtype(dtype)).astype(np.float64) for end in (low, high))
        least, most = _ANYTHING
        known = np.isfinite(low) & np.isfinite(high)
    else:
        least, most = (
            end if abs(end) < _EXACT else np.sign(float(end)) * np.inf for end in integer_range(dtype)
        )
        known = (low >= max(least, -_EXACT)) & (high <= min(most, _EXACT))
    return np.where(known, low, np.float64(least)), np.where(known, high, np.float64(most))


def _operation(node: Op, args: list[Interval]) -> Interval:
    op, (low, high) = node.op, args[0]
    if op == "where":
        (a, b), (c, d) = args[1:]
        return (
            np.where(low == 1, a, np.where(high == 0, c, np.minimum(a, c))),
            np.where(low == 1, b, np.where(high == 0, d, np.maximum(b, d))),
        )
    if node.dtype == "bool":
        surely, possibly = _truth(op, args)
        return np.float64(surely), np.float64(possibly)
    if op in ("maximum", "minimum"):
        ends = getattr(np, op)(low, args[1][0]), getattr(np, op)(high, args[1][1])
        return _held_in(node.dtype, *ends) if is_float(node.dtype) else ends
    ends = _held_in(
        node.dtype, *(_unary(node, low, high) if len(args) == 1 else _binary(node, low, high, *args[1]))
    )
    if op in (*_IRREGULAR, "cast") and is_integer(node.args[0].dtype) and is_integer(node.dtype):
        return _exact_at_points(node, args, ends)
    return ends


def _exact_at_points(node: Op, args: list[Interval], ends: Interval) -> Interval:
    """Where each operand is known, so is the result, even one that wraps around."""
    values = [np.int64(low).astype(numpy_dtype(node.dtype)) for low, _ in args]
    known = (args[0][0] == args[0][1]) & (args[-1][0] == args[-1][1])
    if node.op == "pow":
        known, values[1] = known & (values[1] >= 0), np.maximum(values[1], 0)
    exact = np.float64(values[0] if node.op == "cast" else _IRREGULAR[node.op](*values))
    known = known & (abs(exact) <= _EXACT)
    return np.where(known, exact, ends[0]), np.where(known, exact, ends[1])


def _truth(op: str, args: list[Interval]) -> Interval:
    """Where a bool surely holds, and where it possibly does."""
    (a, b), (c, d) = args[0], args[1] if len(args) == 2 else (0, 0)
    if op in ("and", "or"):
        join = np.minimum if op == "and" else np.maximum
        return join(a, c), join(b, d)
    if op in ("gt", "ge"):
        a, b, c, d = c, d, a, b
    if op in ("lt", "gt"):
        return b < c, a < d
    if op in ("le", "ge"):
        return b <= c, a <= d
    same, overlap = (a == d) & (b == c), (a <= d) & (c <= b)
    return (same, overlap) if op in ("eq", "not") else (~overlap, ~same)


def _unary(node: Op, low: Any, high: Any) -> Interval:
    op = node.op
    if op == "cast":
        return (low, high) if is_float(node.dtype) else (np.trunc(low), np.trunc(high))
    if op == "neg":
        return -high, -low
    if op == "not":
        base = -1 if integer_range(node.dtype)[0] else float(integer_range(node.dtype)[1])
        return (base - high, base - low) if base < _EXACT else _ANYTHING
    if op == "abs":
        return np.maximum(np.maximum(low, -high), 0), np.maximum(-low, high)
    if op in _MONOTONE:
        return _MONOTONE[op](low), _MONOTONE[op](high)
    if op in _APPROXIMATE:
        low, high = _APPROXIMATE[op](low), _APPROXIMATE[op](high + 0 * high)  # an unknown stays unknown
        slack = 8 * float(float_info(node.dtype).eps)
        return low - slack * abs(low), high + slack * abs(high)
    return _ANYTHING


def _binary(node: Op, a: Any, b: Any, c: Any, d: Any) -> Interval:
    """The range of `x op y` for x in [a, b] and y in [c, d]."""
    op, floating = node.op, is_float(node.dtype)
    if op in ("add", "sub"):
        slack: Any = 0.0
        for arg, size in zip(node.args, (np.maximum(-a, b), np.maximum(-c, d)), strict=True):
            if floating and is_op(arg, "mul", "neg"):  # a product that fuses with this sum is not rounded
                slack = slack + size * float(float_info(node.dtype).eps)
        return (a + c - slack, b + d + slack) if op == "add" else (a - d - slack, b - c + slack)
    if op == "mul":
        return _hull([a * c, a * d, b * c, b * d])
    if op in ("div", "floordiv"):
        divide = np.divide if op == "div" else np.floor_divide
        return _provided((c > 0) | (d < 0), _hull([divide(x, y) for x in (a, b) for y in (c, d)]))
    if floating:
        return _ANYTHING
    if op == "mod":
        one_period = (c == d) & (c != 0) & (a // c == b // c)
        return (
            np.where(one_period, a % c, np.minimum(c + 1, 0)),
            np.where(one_period, b % c, np.maximum(d - 1, 0)),
        )
    if op in ("shl", "shr"):
        sign = 1 if op == "shl" else -1
        corners = [np.floor(x * 2.0 ** (sign * y)) for x in (a, b) for y in (c, d)]
        return _provided((c >= 0) & (d < 64), _hull(corners))
    if op == "pow":
        return _provided((a >= 0) & (c >= 0) & ((a > 0) | (c == d)), (np.rint(a**c), np.rint(b**d)))
    if op == "and":
        most = np.minimum(np.where(a >= 0, b, np.inf), np.where(c >= 0, d, np.inf))
    else:
        ones = np.ldexp(1.0, np.frexp(np.maximum(b, d))[1]) - 1
        most = np.where((a >= 0) & (c >= 0) & np.isfinite(b + d), ones, np.inf)
    return 0.0, most


def _hull(values: list[Any]) -> Interval:
    return reduce(np.minimum, values), reduce(np.maximum, values)


def _provided(condition: Any, interval: Interval) -> Interval:
    return np.where(condition, interval[0], -np.inf), np.where(condition, interval[1], np.inf)
