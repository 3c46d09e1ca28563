"""A value with a bound on how far a kernel's may be from it, and what rounding does to that bound."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache, reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ray_msched.ir.dtypes import float_info, numpy_dtype

Array = Any  # an ndarray, or the scalar that NumPy makes of one with no axes
SLACK = 2.0**-50  # relative; covers the reference's own rounding in float64


class Estimate(NamedTuple):
    """Floats are held as float64, integers and bools in their own types.

    `error` is None when all is exact, and infinite where anything may result; a bool's is 0 or 1.
    `fault` is positive where the value comes from an out-of-range read, and numbers that read.
    """

    value: Array
    error: Array | None = None
    fault: Array | None = None

    @property
    def radius(self) -> Array:
        return np.float64(0) if self.error is None else self.error

    def ends(self) -> list[Array]:
        """The least and the greatest value that a kernel may hold."""
        if self.error is None:
            return [self.value]
        if self.value.dtype == bool:
            return [self.value & (self.error == 0), self.value | (self.error > 0)]
        value = widened(self.value)
        radius = np.where((self.error > 0) & np.isfinite(value), self.error + SLACK * abs(value), 0)
        return [value - radius, value + radius]


class Precision(NamedTuple):
    unit: float  # the relative error of one rounding
    least: float
    least_normal: float
    most: float
    exact_up_to: float  # every integer up to this is held exactly


@cache
def precision(dtype: str) -> Precision:
    info = float_info(dtype)
    unit = float(info.eps) / 2 * (2 if dtype == "float64" else 1 + 2**-20)  # the reference rounds as well
    return Precision(
        unit,
        float(info.smallest_subnormal),
        float(info.smallest_normal),
        float(info.max),
        2 / float(info.eps),
    )


def widened(value: Array) -> Array:
    return value.astype(np.float64, copy=False)


def narrowed(value: Array, dtype: str) -> Array:
    """Rounded to a float type, and widened again."""
    return widened(value.astype(numpy_dtype(dtype), copy=False))


def is_whole(value: Array) -> Array:
    return np.rint(value) == value


def distance(a: Array, b: Array) -> Array:
    """`|a - b|`, but zero between two NaNs or equal infinities, and infinite between NaN and a number."""
    gap = abs(a - b)
    undefined = np.isnan(gap)
    if not undefined.any():
        return gap
    return np.where(undefined, np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, np.inf), gap)


def greatest(bounds: Iterable[Array | None]) -> Array:
    present = [bound for bound in bounds if bound is not None]
    return reduce(np.maximum, present) if present else None


def unknown_where(condition: Array, error: Array | None) -> Array | None:
    if not np.any(condition):
        return error
    return np.where(condition, np.inf, 0.0 if error is None else error)


def spread(function: Callable[..., Array], value: Array, operands: Sequence[Estimate]) -> Array:
    """How far from `value` a function that is monotonic in each operand is moved by their errors, if any."""
    error = greatest(operand.error for operand in operands)
    if error is None:
        return None
    corners = product(*(operand.ends() for operand in operands))
    moved = greatest(distance(widened(function(*corner)), widened(value)) for corner in corners)
    return unknown_where(np.isinf(error), moved)


def converted(operand: Estimate, dtype: str) -> Estimate:
    """After a rounding that every kernel makes in the same way, so that the reference makes it too."""
    value = narrowed(operand.value, dtype)
    return Estimate(value, spread(lambda end: narrowed(end, dtype), value, [operand]))


def rounded(result: Estimate, dtype: str) -> Estimate:
    """After a kernel's rounding to a float type: the value stays wide unless it overflows."""
    value, error, limits = result.value, result.radius, precision(dtype)
    nearest, size = narrowed(value, dtype), abs(value)
    inexact = (nearest != value) | (error > 0)
    total = np.where(inexact, error + limits.unit * (size + error) + limits.least, 0.0)
    if not np.all(size + total <= limits.most):
        finite = np.isfinite(value)
        may_overflow = np.isinf(narrowed(size + error, dtype))
        must_overflow = narrowed(size - error, dtype) == np.inf
        total = np.where(may_overflow, np.where(must_overflow, 0.0, np.inf), total)
        total = np.where(finite, total, np.where(np.isinf(error), np.inf, 0.0))
        value = np.where(np.isinf(nearest), nearest, value)
    return Estimate(value, total if total.any() else None)
