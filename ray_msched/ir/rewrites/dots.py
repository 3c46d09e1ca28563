"""Sums of products of narrow integers, several steps at a time, as dot-product instructions take them."""

from __future__ import annotations

import operator
from functools import partial, reduce

from ray_msched.ir.dag import ComputeDAG
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.dtypes import integer_range, is_integer, itemsize
from ray_msched.ir.expr import DOT_PRODUCTS, Axis, Expr, Op, Read, Reduce, is_op, substitute, transformed
from ray_msched.ir.functions import where
from ray_msched.ir.promotion import cast
from ray_msched.ir.rewrites.ranges import Ranges
from ray_msched.ir.rewrites.stages import (
    axes_of,
    domains_of,
    has_gathers,
    read_at,
    replacing_stages,
    size_of,
    tabulated,
)
from ray_msched.ir.sizes import tiles_in
from ray_msched.ir.tensor import Tensor
from ray_msched.ir.walk import reads

_LEAST_PRODUCTS = 8


class PairIntegers:
    """Two steps of 8- or 16-bit integers at a time, as x86's pmaddwd does."""

    is_proven = True

    def apply(self, dag: ComputeDAG) -> list[ComputeDAG]:
        return replacing_stages(dag, partial(_grouped, op="dot16"))


class QuadIntegers:
    """Four steps of bytes at a time. Arm's sdot takes two signed factors, and VNNI needs one `unsigned`.

    A factor of the other sign is moved into range, and a sum of its partner makes up for that.
    """

    is_proven = True

    def __init__(self, unsigned: bool = False) -> None:
        self.unsigned = unsigned

    def apply(self, dag: ComputeDAG) -> list[ComputeDAG]:
        return replacing_stages(dag, partial(_grouped, op="udot8" if self.unsigned else "dot8"))


def _grouped(stage: Tensor, op: str) -> Tensor | None:
    body, ranges, axes = stage.body, Ranges(), axes_of(stage)
    if not isinstance(body, Reduce) or (body.op, body.dtype) != ("sum", "int32") or has_gathers(body):
        return None
    product = body.source
    while is_op(product, "cast") and _is_exact_product(product.args[0], ranges):
        product = product.args[0]
    step = max(reversed(body.axes), key=lambda axis: axis.domain.extent).domain
    if not is_op(product, "mul") or step.extent < _LEAST_PRODUCTS:
        return None
    factors = sorted(product.args, key=lambda factor: any(read.tensor.constant for read in reads(factor)))
    orders = [(order, _zeros(order, op, ranges)) for order in (factors, factors[::-1])]
    factors, zeros = min(orders, key=lambda each: sum(map(bool, each[1])) if each[1] else 3)
    if not zeros:
        return None
    count, terms = 4 // itemsize(DOT_PRODUCTS[op][0]), [axis.domain for axis in body.axes]
    group = IterDomain(tiles_in(step.length, count), step.name)
    steps = [group if each is step else each for each in terms]
    moved = [cast(each, "int32") - zero if zero else each for each, zero in zip(factors, zeros, strict=True)]
    left, right = (
        _packed(f"{stage.name}_groups", each, step, group, count, size_of(axes + steps)) for each in moved
    )
    if left is None or right is None:
        return None
    dots = tabulated(stage.name, axes, Op(op, [left, right], "int32"), "sum", steps)
    parts = [read_at(dots, axes)]
    for zero, partner in zip(zeros, (factors[1], moved[0]), strict=True):
        if zero:
            rows = [each for each in axes if each in domains_of(partner)]
            total = tabulated(f"{stage.name}_shift", rows, cast(partner, "int32"), "sum", terms)
            parts.append(read_at(total, rows) * zero)
    return tabulated(stage.name, axes, reduce(operator.add, parts)) if any(zeros) else dots


def _zeros(factors: list[Expr], op: str, ranges: Ranges) -> list[int] | None:
    """What to take from each factor for it to fit the instruction's type, if anything will do."""
    zeros = []
    for factor, dtype in zip(factors, DOT_PRODUCTS[op], strict=True):
        (low, high), (least, most) = ranges.of(factor), integer_range(dtype)
        if high - low > most - least:
            return None
        zeros.append(0 if ranges.fits(factor, dtype) else low - least)
    return zeros if all(abs(zero) < 2**31 for zero in zeros) else None


def _is_exact_product(expr: Expr, ranges: Ranges) -> bool:
    """Whether it is a product that cannot wrap around in its own type."""
    if not is_op(expr, "mul") or not is_integer(expr.dtype) or not ranges.fits(expr, "int32"):
        return False
    return ranges.fits(Op("mul", [cast(arg, "int64") for arg in expr.args], "int64"), expr.dtype)


def _packed(
    name: str, factor: Expr, step: IterDomain, group: IterDomain, count: int, work: int
) -> Expr | None:
    """A read of a new tensor that holds the factor's values at `count` steps in each int32."""
    read, others, places = next(iter(reads(factor)), None), reads(factor)[1:], {}
    if (
        read is not None
        and not others
        and not domains_of(transformed(factor, lambda n: Read(n.tensor, ()) if n is read else None))
    ):
        # Over the tensor's own shape, since windows would repeat its elements.
        dims = [
            IterDomain(extent, "i") if step not in domains_of(index) else None
            for extent, index in zip(read.tensor.shape, read.args, strict=True)
        ]
        if all(dim or domains_of(index) == [step] for dim, index in zip(dims, read.args, strict=True)):
            own = Read(
                read.tensor, [Axis(dim) if dim else index for dim, index in zip(dims, read.args, strict=True)]
            )
            factor = transformed(factor, lambda node: own if node is read else None)
            places = {dim: index for dim, index in zip(dims, read.args, strict=True) if dim}
    domains = [group if each is step else each for each in domains_of(factor)]
    if size_of(domains) > work:
        return None
    bits, parts = 32 // count, []
    for place in range(count):
        position = count * Axis(group) + place
        part = cast(substitute(factor, {step: position}), "int32")
        if place and (step.varies or place >= step.extent % count > 0):
            part = where(position < step.length, part, 0)
        part = part & (2**bits - 1) if place < count - 1 else part
        parts.append(part << bits * place if place else part)
    return Read(
        tabulated(name, domains, reduce(operator.or_, parts)),
        [places.get(each, Axis(each)) for each in domains],
    )
