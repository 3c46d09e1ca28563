"""Ansor's estimate of the arithmetic in a computation."""

from __future__ import annotations

from math import prod

from ray_msched.ir.dtypes import is_float, itemsize
from ray_msched.ir.expr import DOT_PRODUCTS, Expr, Op, Read, Reduce, is_op, post_order
from ray_msched.ir.promotion import COMPARISONS
from ray_msched.ir.tensor import Tensor

_COUNTED = ("add", "sub", "mul", "div", "floordiv", "mod", "maximum", "minimum", *COMPARISONS)
_CEILING = 2**62  # a subexpression counts once for each use, which repeated squaring doubles


def flop_count(tensor: Tensor) -> int:
    """Binary operations in the tensor's own kind of number; reads, casts and function calls are free."""
    if tensor.body is None:
        return 0
    cost: dict[Expr, int] = {}
    for node in post_order(tensor.body):
        args = [cost[arg] for arg in node.args]
        if isinstance(node, Read):
            total = 0
        elif isinstance(node, Reduce):
            total = prod(axis.domain.extent for axis in node.axes) * (1 + args[0])
        elif isinstance(node, Op) and node.op in DOT_PRODUCTS:
            total = sum(args) + 8 // itemsize(DOT_PRODUCTS[node.op][0]) - 1
        elif is_op(node, "where"):
            total = args[0] + max(args[1:])
        else:
            counted = is_op(node, *_COUNTED) and is_float(node.args[0].dtype) == is_float(tensor.dtype)
            total = sum(args) + counted
        cost[node] = min(total, _CEILING)
    return min(prod(tensor.capacity) * cost[tensor.body], _CEILING)
