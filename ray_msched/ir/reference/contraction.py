"""Sums of products as matrix products, so that BLAS does the work and no term is ever stored."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from math import prod
from typing import NamedTuple

import numpy as np

from ray_msched.ir.domain import IterDomain
from ray_msched.ir.dtypes import is_float
from ray_msched.ir.expr import Const, Expr, Reduce, is_op
from ray_msched.ir.reference.estimate import Array, Estimate, is_whole, precision, widened
from ray_msched.ir.reference.reductions import PartialSum, stretched

_MAX_FACTORS = 16


class Factor(NamedTuple):
    """A factor of each term, or a condition that leaves a term in when it equals `keeps`."""

    expr: Expr
    keeps: bool | None = None


class Contraction(NamedTuple):
    """The factors of a sum's terms, shared between the two operands of a matrix product."""

    left: list[Factor]
    right: list[Factor]

    @property
    def multiplications(self) -> int:
        return sum(factor.keeps is None for factor in self.left + self.right) - 1


def as_contraction(node: Reduce, free: Mapping[Expr, frozenset[IterDomain]]) -> Contraction | None:
    factors = _factors(node.source) if node.op == "sum" else []
    if sum(factor.keeps is None for factor in factors) < 2 and not _is_masked_by_an_operand(
        node, factors, free
    ):
        return None

    def size(side: Sequence[Factor]) -> int:
        return prod(domain.extent for domain in frozenset().union(*(free[factor.expr] for factor in side)))

    first, *rest = sorted(factors, key=lambda factor: -size([factor]))
    left, right = [first], list[Factor]()
    for factor in rest:
        if size([*left, factor]) + size(right) < size(left) + size([*right, factor]):
            left.append(factor)
        else:
            right.append(factor)
    return Contraction(left, right or [left.pop()])


def _is_masked_by_an_operand(
    node: Reduce, factors: Sequence[Factor], free: Mapping[Expr, frozenset[IterDomain]]
) -> bool:
    """As in a running sum or a segment sum, where the mask is the other matrix."""
    return (
        len(factors) > 1
        and node.dtype != "bool"
        and all(free[each.expr] < free[node.source] for each in factors)
    )


def _factors(source: Expr) -> list[Factor]:
    found: list[Factor] = []
    stack = [Factor(source)]
    while stack and len(stack) + len(found) <= _MAX_FACTORS:
        expr, keeps = stack.pop()
        zeros = [isinstance(arg, Const) and arg.value == 0 for arg in expr.args]
        if is_op(expr, {None: "mul", True: "and", False: "or"}[keeps]):
            stack += [Factor(arg, keeps) for arg in expr.args]
        elif expr is source and is_op(expr, "where") and any(zeros[1:]):
            stack += [Factor(expr.args[0], zeros[2]), Factor(expr.args[1 if zeros[2] else 2])]
        else:
            found.append(Factor(expr, keeps))
    return found + stack


def contract(
    plan: Contraction, values: Mapping[Expr, Estimate], lengths: dict[int, int], dtype: str
) -> PartialSum | None:
    """One block of the sum; None if it must be taken term by term, to get infinities or faults right."""
    factors = plan.left + plan.right
    for expr, keeps in factors:
        must_be_certain = keeps is not None or not is_float(dtype)
        if values[expr].fault is not None or (must_be_certain and values[expr].error is not None):
            return None

    def multiply(arrays: Mapping[Expr, Array]) -> list[Array]:
        return [
            reduce(
                np.multiply, (arrays[e] if keeps is None else values[e].value == keeps for e, keeps in side)
            )
            for side in plan
        ]

    numbers = {expr: values[expr].value for expr, keeps in factors if keeps is None}
    if not is_float(dtype):
        return PartialSum(
            _integer_product(multiply(numbers), lengths), np.float64(0), np.float64(0), np.True_
        )
    sizes = {expr: abs(value) for expr, value in numbers.items()}
    magnitude = _matrix_product(multiply(sizes), lengths)
    error = np.float64(0)
    if any(values[expr].error is not None for expr in numbers):
        sizes = {expr: size + values[expr].radius for expr, size in sizes.items()}
        outer = _matrix_product(multiply(sizes), lengths)
        # The difference cancels, so allow for the rounding of both sums.
        error = abs(outer - magnitude) + outer * (prod(lengths.values()) + len(factors)) * 2.0**-52
    if not np.all(magnitude + error <= precision(dtype).most):
        return None
    if plan.multiplications > 1 and not _stays_normal(list(sizes.values()), plan.multiplications + 1, dtype):
        return None
    whole = is_whole(magnitude).all() and all(is_whole(value).all() for value in numbers.values())
    return PartialSum(_matrix_product(multiply(numbers), lengths), magnitude, error, np.bool_(whole))


def _stays_normal(sizes: list[Array], count: int, dtype: str) -> bool:
    """Whether no product of `count` of the factors can overflow, or underflow and then be scaled up."""
    limits = precision(dtype)
    largest = max(1.0, *(size.max() for size in sizes))
    smallest = min(size.min(initial=1.0, where=size > 0) for size in sizes)
    underflow_is_harmless = largest == 1 or smallest ** (count - 1) >= limits.least_normal
    return bool(np.float64(largest) ** (count - 1) <= limits.most and underflow_is_harmless)


def _integer_product(sides: Sequence[Array], lengths: dict[int, int]) -> Array:
    """Modulo 2**64, which every narrower integer type wraps within."""
    a, b = map(widened, sides)
    if abs(a).max() * abs(b).max() * prod(lengths.values()) < 2**53:
        return _matrix_product([a, b], lengths).astype(np.int64)
    return _matrix_product([side.astype(np.int64) for side in sides], lengths)


def _matrix_product(sides: Sequence[Array], lengths: dict[int, int]) -> Array:
    """The sum of the two sides' product along the dimensions in `lengths`, which are kept."""
    dtype = np.result_type(*sides)
    left, right = (side.astype(dtype, copy=False) for side in sides)
    for dim in lengths:  # one that a side lacks is summed first, which is how a chain of matrices gets cheap
        if right.shape[dim] == 1:
            left = stretched(left, {dim: lengths[dim]}).sum(dim, keepdims=True)
        elif left.shape[dim] == 1:
            right = right.sum(dim, keepdims=True)
    kept = [dim for dim in range(left.ndim) if dim not in lengths]
    batch = [dim for dim in kept if left.shape[dim] == right.shape[dim]]
    rows = [dim for dim in kept if left.shape[dim] > right.shape[dim]]
    columns = [dim for dim in kept if left.shape[dim] < right.shape[dim]]
    summed = sorted(lengths)
    shape = [1 if dim in lengths else max(left.shape[dim], right.shape[dim]) for dim in range(left.ndim)]

    def matrices(array: Array, own: list[int], other: list[int]) -> Array:
        sizes = [prod(array.shape[dim] for dim in group) for group in (batch, own, summed)]
        return array.transpose(batch + own + other + summed).reshape(sizes)

    product = matrices(left, rows, columns) @ matrices(right, columns, rows).swapaxes(1, 2)
    order = batch + rows + columns + summed
    return product.reshape([shape[dim] for dim in order]).transpose(np.argsort(order))
