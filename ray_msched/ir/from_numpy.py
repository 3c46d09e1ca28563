"""NumPy's functions, called on expressions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ray_msched.errors import Error
from ray_msched.ir.expr import Expr
from ray_msched.ir.promotion import MATHS, apply, as_expr

_OPERATIONS = {name: name for name in (*MATHS, "add", "maximum", "minimum", "floor", "where")} | {
    "subtract": "sub", "multiply": "mul", "divide": "div", "floor_divide": "floordiv", "remainder": "mod",
    "power": "pow", "negative": "neg", "absolute": "abs", "rint": "round", "round": "round", "invert": "not",
    "bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor", "left_shift": "shl", "right_shift": "shr",
    "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge",
    "equal": "eq", "not_equal": "ne",
}  # fmt: skip


def _logical(op: str, *values: Any) -> Expr:
    return apply(op, *(as_expr(value).astype("bool") for value in values))


def _clip(x: Any, low: Any, high: Any) -> Expr:
    x = x if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)


_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{name: partial(apply, op) for name, op in _OPERATIONS.items()},
    **{f"logical_{op}": partial(_logical, op) for op in ("and", "or", "xor", "not")},
    "square": lambda x: x * x,
    "positive": lambda x: x,
    "clip": _clip,
}
_OPERAND_COUNTS = {"where": 3, "clip": 3, "round": 1}  # of those that are not ufuncs
_REDUCTIONS = {
    "sum": "sum",
    "mean": "sum",
    "dot": "sum",
    "max": "max",
    "amax": "max",
    "min": "min",
    "amin": "min",
}


def apply_ufunc(ufunc: Any, method: str, operands: Sequence[Any], options: Mapping[str, Any]) -> Expr:
    if ufunc.__name__ not in _FUNCTIONS or method != "__call__":
        raise _refusal(ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}")
    if options:
        raise Error(
            f"np.{ufunc.__name__} takes no {min(options)}= on an expression. For a type, use .astype()."
        )
    return _FUNCTIONS[ufunc.__name__](*operands)


def apply_function(function: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> Expr:
    name = function.__name__
    if name not in _OPERAND_COUNTS:
        raise _refusal(name)
    if options or len(arguments) != _OPERAND_COUNTS[name]:
        raise Error(
            f"On an expression, np.{name} takes {_OPERAND_COUNTS[name]} argument(s), and no keywords."
        )
    return _FUNCTIONS[name](*arguments)


def _refusal(name: str) -> Error:
    if name in _REDUCTIONS:
        return Error(
            f"np.{name} reduces an array, and an expression is one element. Make an axis with "
            f"k = ms.reduce_axis(n), and write ms.{_REDUCTIONS[name]}(A[i, k], axis=k)."
        )
    return Error(
        f"np.{name} does not work on expressions. Write it with these: {', '.join(sorted(_FUNCTIONS))}."
    )
