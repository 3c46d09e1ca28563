"""Builds operations with NumPy 2's types. Every conversion becomes an explicit cast."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from ray_msched.errors import Error
from ray_msched.ir import dtypes
from ray_msched.ir.dtypes import Scalar, is_float, is_integer, is_signed
from ray_msched.ir.expr import SYMBOLS, Const, Expr, Op
from ray_msched.ir.sizes import Size

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
MATHS = ("exp", "log", "sqrt", "sin", "cos", "tanh", "erf")
BITWISE = ("and", "or", "xor", "not", "shl", "shr")
UNARY = (*MATHS, "neg", "not", "abs", "floor", "round")
BINARY = (
    *("add", "sub", "mul", "div", "floordiv", "mod", "pow", "maximum", "minimum"),
    *("and", "or", "xor", "shl", "shr", *COMPARISONS),
)
_ON_BOOL = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}

Operand = Expr | Scalar | Size


def as_operand(value: Any) -> Operand:
    """An expression; or a Python scalar or a size, which stay weak until they meet one."""
    if isinstance(value, Expr | Size):
        return value
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        dtype = dtypes.dtype_name(value.dtype)
        return Const(dtypes.round_scalar(value.item(), dtype), dtype)
    for kind in (bool, int, float):
        if isinstance(value, kind):
            return kind(value)
    fix = (
        "Pass arrays in through ms.placeholder, and index tensors, as in A[i, j] or S[()]."
        if hasattr(value, "shape")
        else "Use numbers, axes and elements of tensors."
    )
    raise Error(f"expected a scalar expression, but got a {type(value).__name__}. {fix}")


def as_expr(value: Any) -> Expr:
    operand = as_operand(value)
    return _convert(operand, _common_type([operand]))


def cast(expr: Expr, dtype: Any) -> Expr:
    name = dtypes.dtype_name(dtype)
    if name == expr.dtype:
        return expr
    if isinstance(expr, Const) and not (is_float(expr.dtype) and is_integer(name)):
        with np.errstate(over="ignore"):
            value = np.array(expr.value, dtypes.numpy_dtype(expr.dtype)).astype(dtypes.numpy_dtype(name))
        return Const(dtypes.round_scalar(value.item(), name), name)
    return Op("cast", [expr], name)


def apply(op: str, *values: Any) -> Expr:
    """The operation `op` on expressions and scalars."""
    operands = [as_operand(value) for value in values]
    if op == "where":
        dtype = _common_type(operands[1:])
        return Op(op, [_convert(operands[0], "bool"), *(_convert(arm, dtype) for arm in operands[1:])], dtype)
    if op in COMPARISONS:
        return _compare(op, *operands)
    dtype = _working_type(op, _common_type(operands))
    args = [_convert(operand, dtype) for operand in operands]
    if (op in ("floor", "round") and not is_float(dtype)) or (op == "abs" and dtype == "bool"):
        return args[0]
    if op == "pow" and is_integer(dtype) and isinstance(args[1], Const) and args[1].value < 0:
        raise Error(
            f"the integer {args[0]} cannot be raised to a negative power. Convert it to a float first."
        )
    return Op(_ON_BOOL.get(op, op) if dtype == "bool" else op, args, dtype)


def _common_type(operands: list[Operand]) -> str:
    return dtypes.result_type(
        [operand.dtype for operand in operands if isinstance(operand, Expr)],
        [kind_of(operand) for operand in operands if not isinstance(operand, Expr)],
    )


def kind_of(weak: Scalar | Size) -> Scalar:
    """A Python scalar that promotes as it does."""
    return (0.0 if is_float(weak.expr.dtype) else 0) if isinstance(weak, Size) else weak


def _convert(operand: Operand, dtype: str) -> Expr:
    if isinstance(operand, Expr):
        return cast(operand, dtype)
    if isinstance(operand, Size):
        for end in operand.index.bounds() if operand.index else ():
            dtypes.round_scalar(end, dtype)  # which refuses one that does not fit
        return cast(operand.expr, dtype)
    return Const(dtypes.round_scalar(operand, dtype), dtype)


def _working_type(op: str, common: str) -> str:
    """The type of the loop that NumPy picks for operands of type `common`."""
    if is_float(common):
        if op in BITWISE:
            raise Error(
                f"`{SYMBOLS[op]}` takes integers or bools, but its operands combine as {common}. "
                "Convert them with .astype(); comparisons need brackets, as in (a < x) & (x < b)."
            )
        return common
    if op == "div":
        return "float64"
    if op in MATHS or (op == "round" and common == "bool"):
        return dtypes.promote(common, "float16")
    if common == "bool" and op in ("sub", "neg"):
        raise Error("`-` does not apply to bools. Use `^` or `~`, or convert them with .astype().")
    return "int8" if common == "bool" and op in ("floordiv", "mod", "pow", "shl", "shr") else common


def _compare(op: str, left: Operand, right: Operand) -> Expr:
    """Integers compare by value, even where no type holds both."""
    if is_integer(_common_type([left, right])):
        left, right = (side.expr if isinstance(side, Size) else side for side in (left, right))
    dtype = _common_type([left, right])
    holds = getattr(operator, op)
    if is_integer(dtype):
        numbers = [0 if isinstance(side, Expr | Size) else int(side) for side in (left, right)]
        if not all(dtypes.fits(number, dtype) for number in numbers):
            return Const(holds(*numbers), "bool")
    elif (
        isinstance(left, Expr)
        and isinstance(right, Expr)
        and is_integer(left.dtype)
        and is_integer(right.dtype)
    ):
        signed, if_negative = (left, holds(-1, 0)) if is_signed(left.dtype) else (right, holds(0, -1))
        unsigned = Op(op, [cast(left, "uint64"), cast(right, "uint64")], "bool")
        return (signed < 0) | unsigned if if_negative else (signed >= 0) & unsigned
    a, b = _convert(left, dtype), _convert(right, dtype)
    if dtype == "bool" and op not in ("eq", "ne"):
        less, more = (a, b) if op in ("lt", "le") else (b, a)
        return ~less & more if op in ("lt", "gt") else ~less | more
    return Op(op, [a, b], "bool")
