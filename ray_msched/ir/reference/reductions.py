"""Reductions of one block of terms, and the error of a sum that may be taken in any order."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ray_msched.ir.dtypes import is_float, numpy_dtype
from ray_msched.ir.reference.estimate import (
    Array,
    Estimate,
    distance,
    greatest,
    is_whole,
    precision,
    rounded,
    unknown_where,
    widened,
)
from ray_msched.ir.reference.operations import unwrapped

LONGEST_CHAIN = 1024  # a float32 sum of any length may err only as much as one of this many terms


class PartialSum(NamedTuple):
    """Some of a sum's terms. An integer sum's `magnitude` is its value without wrap-around."""

    total: Array
    magnitude: Array  # the sum of the finite terms' absolute values
    error: Array  # the sum of the terms' errors
    whole: Array  # whether all terms are integers, so that small sums are exact
    fault: Array | None = None

    def plus(self, other: PartialSum) -> PartialSum:
        return PartialSum(
            self.total + other.total,
            self.magnitude + other.magnitude,
            self.error + other.error,
            self.whole & other.whole,
            greatest([self.fault, other.fault]),
        )

    def finish(self, dtype: str, roundings: int) -> Estimate:
        """`roundings` is the most that any one term can go through on its way into the total."""
        if not is_float(dtype):
            error = unwrapped(self.magnitude, self.error, dtype) if self.error.any() else None
            return Estimate(self.total.astype(numpy_dtype(dtype)), error, self.fault)
        limits, size = precision(dtype), self.magnitude + self.error
        roundings = min(roundings, LONGEST_CHAIN) if dtype == "float32" else roundings
        exact = self.whole & (self.error == 0) & (size <= limits.exact_up_to)
        if dtype == "float64":  # 2**53 may be what the reference made of 2**53 + 1
            exact = exact & (size < limits.exact_up_to)
        error = self.error + np.where(exact, 0.0, roundings * (limits.unit * size + limits.least))
        value, error, _ = rounded(Estimate(self.total + 0.0, error), dtype)
        return Estimate(
            value, unknown_where(~(size * (1 + roundings * limits.unit) <= limits.most), error), self.fault
        )


def sum_terms(terms: Estimate, lengths: dict[int, int]) -> PartialSum:
    """Sum along the dimensions in `lengths`, keeping them."""
    dims = tuple(lengths)
    value = stretched(terms.value, lengths)
    error = np.float64(0) if terms.error is None else stretched(terms.error, lengths).sum(dims, keepdims=True)
    total = value.sum(dims, dtype=value.dtype, keepdims=True)
    if value.dtype.kind == "f":
        magnitude = abs(value).sum(dims, keepdims=True, where=np.isfinite(value))
        whole = is_whole(value).all(dims, keepdims=True)
    else:
        magnitude, whole = value.sum(dims, dtype=np.float64, keepdims=True), np.True_
    return PartialSum(total, magnitude, error, whole, _any_fault(terms, dims))


def extreme(op: str, terms: Estimate, lengths: dict[int, int]) -> Estimate:
    """The max or the min along the dimensions in `lengths`, keeping them."""
    dims = tuple(lengths)
    function = np.max if op == "max" else np.min
    value, error = function(terms.value, dims, keepdims=True), None
    if terms.error is not None:
        ends = [function(end, dims, keepdims=True) for end in terms.ends()]
        error = greatest(distance(widened(end), widened(value)) for end in ends)
        if value.dtype != bool:
            error = unknown_where(np.isinf(terms.error).any(dims, keepdims=True), error)
    return Estimate(value, error, _any_fault(terms, dims))


def position(op: str, terms: Estimate, lengths: dict[int, int]) -> Estimate:
    """The argmax or argmin along one whole dimension. Any place whose error lets it win may be a kernel's."""
    ((dim, length),) = lengths.items()
    value = (np.argmax if op == "argmax" else np.argmin)(stretched(terms.value, lengths), dim, keepdims=True)
    error = None
    if terms.error is not None:
        low, high = (widened(stretched(end, lengths)) for end in terms.ends())
        low, high = (low, high) if op == "argmax" else (-high, -low)
        may_win = (high >= low.max(dim, keepdims=True)) | np.isinf(terms.error).any(dim, keepdims=True)
        places = np.arange(length).reshape([-1 if each == dim else 1 for each in range(value.ndim)])
        error = widened((may_win * abs(places - value)).max(dim, keepdims=True))
    return Estimate(value.astype(np.int64), error, _any_fault(terms, (dim,)))


def stretched(array: Array, lengths: dict[int, int]) -> Array:
    """A view that repeats the array along those of the dimensions on which it does not depend."""
    return np.broadcast_to(array, [lengths.get(dim, length) for dim, length in enumerate(array.shape)])


def _any_fault(terms: Estimate, dims: tuple[int, ...]) -> Array | None:
    return None if terms.fault is None else terms.fault.max(dims, keepdims=True)
