"""Questions about whole expressions, each in linear time and without recursion."""

from __future__ import annotations

from collections.abc import Generator, Hashable
from typing import Any, TypeVar

from ray_msched.ir.domain import IterDomain
from ray_msched.ir.expr import Axis, Const, Expr, Op, Read, Reduce, SizeValue, post_order, rebuilt

T = TypeVar("T")
Recursion = Generator[Any, Any, T]


def run(call: Recursion[T]) -> T:
    """Run a generator that makes recursive calls as `result = yield call(...)`, on a stack of our own."""
    stack = [call]
    result: Any = None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as finished:
            stack.pop()
            result = finished.value
    return result


def reads(expr: Expr) -> list[Read]:
    return [node for node in post_order(expr) if isinstance(node, Read)]


def depends_on_data(expr: Expr) -> bool:
    """Whether an index is one of those that are checked when the kernel runs, and not before."""
    return any(isinstance(node, Read | Reduce) for node in post_order(expr))


def depths(expr: Expr) -> dict[Expr, int]:
    found: dict[Expr, int] = {}
    for node in post_order(expr):
        found[node] = 1 + max((found[arg] for arg in node.args), default=0)
    return found


def free_domains(expr: Expr) -> dict[Expr, frozenset[IterDomain]]:
    """For each node, the axes that its value depends on."""
    free: dict[Expr, frozenset[IterDomain]] = {}
    for node in post_order(expr):
        if isinstance(node, Axis):
            free[node] = frozenset([node.domain])
        elif isinstance(node, Reduce):
            free[node] = free[node.source] - {axis.domain for axis in node.axes}
        else:
            free[node] = frozenset().union(*(free[arg] for arg in node.args))
    return free


def deduplicate(expr: Expr) -> Expr:
    """Make equal subexpressions one node, so that it does not matter whether the user named them."""
    done: dict[Expr, Expr] = {}
    known: dict[Hashable, Expr] = {}
    for node in post_order(expr):
        args = [done[arg] for arg in node.args]
        done[node] = known.setdefault((_label(node), node.dtype, *map(id, args)), rebuilt(node, args))
    return done[expr]


def _label(node: Expr) -> Hashable:
    if isinstance(node, Const):
        return repr(node.value)  # tells -0.0 from 0.0, and equates NaNs
    if isinstance(node, Axis | SizeValue):
        return node.domain
    if isinstance(node, Read):
        return node.tensor
    if isinstance(node, Reduce):
        return node.op, *(axis.domain for axis in node.axes)
    assert isinstance(node, Op)
    return node.op
