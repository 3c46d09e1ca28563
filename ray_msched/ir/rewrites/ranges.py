"""The least and the greatest value that each integer of a computation can have, whatever its inputs."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable

from ray_msched.ir.dtypes import integer_range, is_float
from ray_msched.ir.expr import Axis, Const, Expr, Op, Read, Reduce, SizeValue, post_order
from ray_msched.ir.rewrites.stages import size_of

Range = tuple[int, int]

# Each is monotonic in either operand, so its extremes are at the corners.
_MONOTONIC: dict[str, Callable[..., int]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "maximum": max, "minimum": min,
    "neg": operator.neg, "cast": int, "floordiv": operator.floordiv, "shr": operator.rshift,
    "shl": operator.lshift,
}  # fmt: skip


class Ranges:
    def __init__(self) -> None:
        self._known: dict[Expr, Range] = {}

    def of(self, expr: Expr) -> Range:
        if expr not in self._known:
            for node in post_order(expr):
                if not is_float(node.dtype) and node not in self._known:
                    (least, most), found = integer_range(node.dtype), self._derived(node)
                    self._known[node] = (
                        found if found and least <= found[0] and found[1] <= most else (int(least), int(most))
                    )
        return self._known[expr]

    def fits(self, expr: Expr, dtype: str) -> bool:
        (low, high), (least, most) = self.of(expr), integer_range(dtype)
        return least <= low and high <= most

    def _derived(self, node: Expr) -> Range | None:
        if isinstance(node, Const):
            return int(node.value), int(node.value)
        if isinstance(node, Axis | SizeValue):
            return node.domain.low, max(node.domain.extent - 1, 0)
        if isinstance(node, Read):
            return None if node.tensor.body is None else self.of(node.tensor.body)
        if node.dtype == "bool" or any(is_float(arg.dtype) for arg in node.args):
            return None
        args = [self._known[arg] for arg in node.args]
        if isinstance(node, Reduce):  # any partial sum too
            (low, high), count = args[0], size_of(axis.domain for axis in node.axes)
            return {
                "sum": (min(low * count, low), max(high * count, high)),
                "max": args[0],
                "min": args[0],
            }.get(node.op)
        assert isinstance(node, Op)
        if node.op == "where":
            return min(args[1][0], args[2][0]), max(args[1][1], args[2][1])
        if node.op == "abs":
            return 0, max(map(abs, args[0]))
        if node.op == "and" and (masks := [high for low, high in args if low >= 0]):
            return 0, min(masks)
        if node.op == "mod" and args[1][0] > 0:
            return 0, args[1][1] - 1
        is_regular = {
            "floordiv": args[-1][0] > 0,
            "shr": args[-1][0] >= 0,
            "shl": 0 <= args[-1][0] <= args[-1][1] < 64,
        }
        if node.op in _MONOTONIC and is_regular.get(node.op, True):
            corners = [_MONOTONIC[node.op](*corner) for corner in itertools.product(*args)]
            return min(corners), max(corners)
        return None
