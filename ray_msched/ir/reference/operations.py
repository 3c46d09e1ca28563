"""Each element-wise operation: its value, and how its operands' errors and its own rounding move it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ray_msched.ir.dtypes import HALF_FLOATS, integer_range, is_float, numpy_dtype
from ray_msched.ir.expr import DOT_PRODUCTS, Const, Expr, Op, Read
from ray_msched.ir.promotion import COMPARISONS
from ray_msched.ir.reference.estimate import (
    SLACK,
    Array,
    Estimate,
    converted,
    distance,
    greatest,
    is_whole,
    narrowed,
    precision,
    rounded,
    spread,
    unknown_where,
    widened,
)

MATHS_ULPS = 4


def _erf(x: Array) -> Array:
    from scipy.special import erf  # only now: importing it would slow every worker's start

    return erf(x)


def _dot(types: tuple[str, str], *operands: Array) -> Array:
    a, b = (
        np.ascontiguousarray(each)[..., None].view(dtype) for each, dtype in zip(operands, types, strict=True)
    )
    return (a.astype(np.int32) * b).sum(-1, np.int32)


FUNCTIONS: dict[str, Callable[..., Array]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative,
    "floordiv": np.floor_divide, "mod": np.mod, "pow": np.power, "abs": np.abs,
    "maximum": np.maximum, "minimum": np.minimum, "floor": np.floor, "round": np.rint,
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "eq": np.equal, "ne": np.not_equal, "not": np.invert, "shl": np.left_shift, "shr": np.right_shift,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "exp": np.exp, "log": np.log, "sqrt": np.sqrt, "sin": np.sin, "cos": np.cos, "tanh": np.tanh, "erf": _erf,
    **{name: partial(_dot, types) for name, types in DOT_PRODUCTS.items()},
}  # fmt: skip
_SLOPE_AT_MOST_ONE = ("neg", "abs", "sin", "cos")
_POLE_OPERAND = {"div": 1, "floordiv": 1, "pow": 0}
_NEVER_ROUNDS = ("neg", "abs", "maximum", "minimum", "floor", "round")
_APPROXIMATED = ("exp", "log", "sin", "cos", "tanh", "erf", "pow")


def operate(node: Op, args: Sequence[Estimate], *, narrow: bool = False, may_fuse: bool = True) -> Estimate:
    """With `narrow`, a float result is rounded as a kernel's is, and not kept wide."""
    if node.op == "where":
        return _where(*args)
    if node.op == "needed":
        return args[1]
    if node.op == "picks":
        result = _compare("eq", *args)
    elif node.op == "cast":
        result = _cast(args[0], node.args[0].dtype, node.dtype)
    elif node.op in COMPARISONS:
        result = _compare(node.op, *args)
    elif is_float(node.dtype):
        result = _float_operation(node.op, args, node.dtype, narrow, may_fuse)
        if node.op in _POLE_OPERAND and not _is_given(node.args[pole := _POLE_OPERAND[node.op]]):
            # The sign of a computed zero is open, as in max(-0.0, 0.0), and so is that of this infinity.
            at_pole = (args[pole].value == 0) & np.isinf(result.value)
            result = Estimate(result.value, unknown_where(at_pole, result.error))
    else:
        result = _integer_operation(node.op, args, node.dtype)
    error = result.error if result.error is not None and result.error.any() else None
    return Estimate(result.value, error, greatest(arg.fault for arg in args))


def _is_given(expr: Expr) -> bool:
    return isinstance(expr, Const) or (isinstance(expr, Read) and expr.tensor.body is None)


def _where(condition: Estimate, yes: Estimate, no: Estimate) -> Estimate:
    picks = condition.value
    error = None if yes.error is None and no.error is None else np.where(picks, yes.radius, no.radius)
    if condition.error is not None:
        other = distance(widened(yes.value), widened(no.value)) + np.where(picks, no.radius, yes.radius)
        if yes.value.dtype.kind in "iu":
            other = other + SLACK * abs(widened(yes.value))
        error = greatest([error, np.where(condition.error > 0, other, 0.0)])
    fault = None
    if yes.fault is not None or no.fault is not None:
        fault = np.where(picks, *(0 if arm.fault is None else arm.fault for arm in (yes, no)))
    return Estimate(np.where(picks, yes.value, no.value), error, greatest([condition.fault, fault]))


def _compare(op: str, left: Estimate, right: Estimate) -> Estimate:
    value = FUNCTIONS[op](left.value, right.value)
    if left.error is None and right.error is None:
        return Estimate(value)
    a, b, error = widened(left.value), widened(right.value), left.radius + right.radius
    apart = abs(a - b) > error + np.minimum(SLACK * (abs(a) + abs(b)), 1e300)
    return Estimate(value, widened((error > 0) & ~apart))


def _cast(operand: Estimate, source: str, dtype: str) -> Estimate:
    value = operand.value
    if dtype == "bool":
        return _compare("ne", operand, Estimate(value.dtype.type(0)))
    if is_float(dtype):
        result = converted(operand, dtype)
        if dtype in HALF_FLOATS and source != "float32":  # may go by way of float32, and round twice
            twice = converted(converted(operand, "float32"), dtype)
            return Estimate(
                result.value, greatest([result.error, distance(twice.value, result.value) + twice.radius])
            )
        return result
    if not is_float(source):
        return Estimate(value.astype(numpy_dtype(dtype)), unwrapped(widened(value), operand.error, dtype))
    whole, (low, high) = np.trunc(value), integer_range(dtype)
    unspecified = ~((whole >= low) & (whole < float(high + 1)))
    error = unknown_where(unspecified, unwrapped(whole, spread(np.trunc, whole, [operand]), dtype))
    return Estimate(np.where(unspecified, 0, whole).astype(numpy_dtype(dtype)), error)


def unwrapped(exact: Array, error: Array | None, dtype: str) -> Array | None:
    """The error of an integer result, which is anything once an uncertain one may wrap around."""
    if error is None:
        return None
    low, high = integer_range(dtype)
    inside = (exact - error > low - 1) & (exact + error < high + 1) & (abs(exact) + error < 2**48)
    return unknown_where((error > 0) & ~inside, error)


def _integer_operation(op: str, args: Sequence[Estimate], dtype: str) -> Estimate:
    function, values = FUNCTIONS[op], [arg.value for arg in args]
    error = greatest(arg.error for arg in args)
    if op == "pow":  # NumPy refuses a negative exponent, so no value is specified
        value = np.power(values[0], np.maximum(values[1], 0))
        return Estimate(value, unknown_where((values[1] < 0) | (error is not None and error > 0), None))
    value = function(*values)
    if error is None:
        return Estimate(value)
    if dtype == "bool":
        return Estimate(value, spread(function, value, args))
    if op not in ("add", "sub", "mul", "neg", "abs", "maximum", "minimum", "floordiv"):
        return Estimate(value, unknown_where(error > 0, None))
    wide = [Estimate(widened(arg.value), arg.error) for arg in args]
    exact = function(*(arg.value for arg in wide))
    moved = np.where(error > 0, np.rint(_propagated(op, exact, wide)), 0.0)
    too_large = greatest(abs(arg.value) + arg.radius >= 2**48 for arg in wide)
    return Estimate(value, unknown_where((error > 0) & too_large, unwrapped(exact, moved, dtype)))


def _float_operation(op: str, args: Sequence[Estimate], dtype: str, narrow: bool, may_fuse: bool) -> Estimate:
    value = FUNCTIONS[op](*(arg.value for arg in args))
    result, limits = Estimate(value, _propagated(op, value, args)), precision(dtype)
    if op in _NEVER_ROUNDS:
        return result
    if op in _APPROXIMATED or op == "floordiv":
        size = np.nan_to_num(abs(value), posinf=0) + result.radius
        own = 2 * MATHS_ULPS * (limits.unit * size + limits.least)
        if op == "floordiv":  # exact until the quotient outgrows the mantissa
            own = np.where(size < limits.exact_up_to / 8, 0.0, own)
        elif dtype != "float16":  # a fast exp flushes what is subnormal in float32 to zero
            own = own + limits.least_normal
        result = Estimate(value, result.radius + own)
    elif op == "mul" and may_fuse and dtype not in HALF_FLOATS:
        return _fusable_product(result, args, dtype, narrow)
    elif narrow:
        return converted(result, dtype)
    return rounded(result, dtype)


def _fusable_product(product: Estimate, factors: Sequence[Estimate], dtype: str, narrow: bool) -> Estimate:
    """A product that a kernel may add to something without rounding it, and so without overflow."""
    a, b = (factor.value for factor in factors)
    if dtype == "float64":  # the reference has rounded it already
        limits, size = precision(dtype), abs(product.value)
        exact = (
            (is_whole(a) & is_whole(b) & (size < limits.exact_up_to))
            | (a == 0)
            | (b == 0)
            | ~np.isfinite(size)
        )
        product = Estimate(
            product.value, product.radius + np.where(exact, 0.0, limits.unit * size + limits.least)
        )
    value, error, _ = rounded(product, dtype)
    error = unknown_where(np.isinf(value) & np.isfinite(a) & np.isfinite(b), error)
    if narrow and error is not None:
        nearest = narrowed(value, dtype)
        return Estimate(nearest, error + distance(nearest, value))
    return Estimate(value, error)


def _propagated(op: str, value: Array, args: Sequence[Estimate]) -> Array:
    """How far the operands' errors can move the exact result; None if they have none."""
    first, last = args[0], args[-1]
    if first.error is None and last.error is None:
        return None
    if op in _SLOPE_AT_MOST_ONE:
        return first.radius
    if op == "erf":  # by its steepest slope in the range
        return first.radius * 1.13 * np.exp(-(np.fmax(abs(first.value) - first.radius, 0) ** 2))
    error = spread(FUNCTIONS[op], value, args)
    if op in ("div", "floordiv", "mod"):
        error = unknown_where(_may_be_zero(last), error)
    if op == "mod":
        jumps = spread(np.floor_divide, np.floor_divide(first.value, last.value), args) != 0
        error = greatest(
            [error, np.where(jumps, np.nan_to_num(abs(last.value), posinf=np.inf) + last.radius, 0.0)]
        )
    if op == "pow":
        at_zero = greatest(distance(np.power(0.0, end), value) for end in last.ends())
        error = greatest([error, np.where(_may_be_zero(first), at_zero, 0.0)])
        error = unknown_where((first.value < first.radius) & (last.radius > 0), error)
    return error


def _may_be_zero(operand: Estimate) -> Array:
    return (operand.radius > 0) & (abs(operand.value) * (1 - SLACK) <= operand.radius)
