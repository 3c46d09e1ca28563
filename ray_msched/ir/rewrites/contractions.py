"""Sums of products, regrouped. That changes how floats round, so for them it takes a tolerance."""

from __future__ import annotations

import operator
from collections import Counter
from functools import reduce

from ray_msched.ir.affine import as_index, from_index
from ray_msched.ir.bounds import find_overrun
from ray_msched.ir.dag import ComputeDAG
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.dtypes import is_float, is_integer, itemsize
from ray_msched.ir.expr import Axis, Const, Expr, Op, Read, Reduce, is_op, post_order, substitute, transformed
from ray_msched.ir.functions import maximum
from ray_msched.ir.index import Division
from ray_msched.ir.rewrites.stages import (
    axes_of,
    domains_of,
    factors_of,
    has_gathers,
    looked_through,
    read_at,
    replacing_stages,
    size_of,
    tabulated,
)
from ray_msched.ir.tensor import Tensor
from ray_msched.ir.walk import deduplicate, reads

_MOST_FACTORS = 8
_LEAST_SAVING = 1.2
_LEAST_SHARING = 8  # rows on either side, for a product to beat the differences
_SMOOTH = ("add", "sub", "mul", "neg", "maximum", "minimum", "exp")


class OrderContractions:
    """Chooses the order of a product of several tensors, within one sum or across stages.

    That also lifts out of a sum what does not depend on its axis, such as a group's scale or a zero point.
    """

    def apply(self, dag: ComputeDAG) -> list[ComputeDAG]:
        readers = Counter(
            each.name
            for stage in dag.stages
            if stage.body is not None
            for each in {r.tensor for r in reads(stage.body)}
        )
        shared = {name for name, count in readers.items() if count > 1} | {each.name for each in dag.results}
        return replacing_stages(
            dag, lambda stage: _reordered(stage, shared) if dag.tolerance or is_integer(stage.dtype) else None
        )


class ExpandDistances:
    """`sum((x - y) ** 2)` becomes a matrix product and two norms, about one of the points so that little
    cancels.
    """

    def apply(self, dag: ComputeDAG) -> list[ComputeDAG]:
        # An error that is small beside the largest distance is not so after a root or a comparison.
        operations = [
            node
            for stage in dag.stages
            if stage.body is not None
            for node in post_order(stage.body)
            if isinstance(node, Op)
        ]
        is_smooth = all(
            node.op in _SMOOTH
            or not is_float(node.args[0].dtype)
            or (isinstance(node.args[-1], Const) and node.op == "div")
            for node in operations
        )
        return replacing_stages(dag, _expanded) if dag.tolerance and is_smooth else []


def _reordered(stage: Tensor, shared: set[str]) -> Tensor | None:
    import opt_einsum

    body, axes = stage.body, axes_of(stage)
    if not isinstance(body, Reduce) or body.op != "sum" or body.dtype == "bool":
        return None
    factors, steps, cost = _flattened(body, size_of(axes), shared)
    if not 2 <= len(factors) <= _MOST_FACTORS or any(
        has_gathers(each) or find_overrun(each) for each in factors
    ):
        return None
    factors, steps = _grouped(factors, steps)
    if not set(steps) <= {domain for each in factors for domain in domains_of(each)}:
        return None
    letters = {domain: opt_einsum.get_symbol(number) for number, domain in enumerate([*axes, *steps])}
    used = [domains_of(each) for each in factors]
    kept = [axis for axis in axes if any(axis in each for each in used)]
    formula = (
        ",".join("".join(map(letters.__getitem__, each)) for each in used)
        + "->"
        + "".join(map(letters.__getitem__, kept))
    )
    path, _ = opt_einsum.contract_path(
        formula, *(tuple(d.extent for d in each) for each in used), shapes=True
    )
    new_cost = 0
    for positions in path:
        operands = [factors[place] for place in positions]
        factors = [each for place, each in enumerate(factors) if place not in positions]
        product = reduce(operator.mul, operands)
        summed = [
            each
            for each in steps
            if each in domains_of(product) and not any(each in domains_of(other) for other in factors)
        ]
        free = [each for each in domains_of(product) if each not in summed] if factors else axes
        new_cost += size_of(free + summed) * (len(operands) - 1 + bool(summed))
        factors.append(_summed(f"{stage.name}_part", operands, free, summed) if summed else product)
    if _LEAST_SAVING * new_cost > cost:
        return None
    (result,) = factors
    return result.tensor if isinstance(result, Read) and summed else tabulated(stage.name, axes, result)


def _flattened(body: Reduce, outputs: int, shared: set[str]) -> tuple[list[Expr], list[IterDomain], int]:
    """The factors and axes of one sum that takes in the sums that only it reads, and their cost now."""
    factors, steps = [], [axis.domain for axis in body.axes]
    own = factors_of(looked_through(body.source))
    cost = outputs * size_of(steps) * len(factors_of(body.source))
    cost += sum(
        size_of(domains_of(each))
        for each in factors_of(body.source)
        if len(factors_of(looked_through(each))) > 1
    )
    for factor in own:
        inner = factor.tensor.body if isinstance(factor, Read) and factor.tensor.name not in shared else None
        if (
            isinstance(factor, Read)
            and isinstance(inner, Reduce)
            and inner.op == "sum"
            and all(isinstance(arg, Axis) for arg in factor.args)
        ):
            parts, more, spent = _flattened(inner, size_of(axes_of(factor.tensor)), shared)
            fresh = {each: IterDomain(each.length, each.name, True) for each in more}
            values = {old: Axis(new) for old, new in fresh.items()} | dict(
                zip(axes_of(factor.tensor), factor.args, strict=True)
            )
            factors += [substitute(each, values) for each in parts]
            steps, cost = steps + list(fresh.values()), cost + spent
        else:
            factors.append(factor)
    return factors, steps, cost


def _grouped(factors: list[Expr], steps: list[IterDomain]) -> tuple[list[Expr], list[IterDomain]]:
    """An axis that some factor sees only as `k // size` becomes two, of which that factor lacks one."""
    for factor, step in ((factor, step) for factor in factors for step in steps):
        indices = [
            index
            for read in reads(factor)
            for arg in read.args
            if (index := as_index(arg)) and step in index.domains
        ]
        sizes = {
            atom.divisor if isinstance(atom, Division) and not atom.remainder else 0
            for index in indices
            for atom in index.terms
        }
        if (
            len(sizes) == 1
            and (size := sizes.pop()) >= _LEAST_SHARING
            and not step.varies
            and step.extent % size == 0
        ):
            group, member = IterDomain(step.extent // size, "group", True), IterDomain(size, step.name, True)
            moved = [
                transformed(substitute(each, {step: Axis(group) * size + Axis(member)}), _folded)
                for each in factors
            ]
            return moved, [each for each in steps if each is not step] + [group, member]
    return factors, steps


def _folded(node: Expr) -> Expr | None:
    if isinstance(node, Op) and node.dtype == "int64" and (index := as_index(node)) is not None:
        return from_index(index, {domain: Axis(domain) for domain in index.domains})
    return None


def _summed(name: str, operands: list[Expr], free: list[IterDomain], steps: list[IterDomain]) -> Expr:
    """A read of their product's sum.

    A zero point that varies with the output alone is taken off afterwards.
    """

    def total(term: Expr, domains: list[IterDomain]) -> Expr:
        return read_at(tabulated(name, domains, term, "sum", steps), domains)

    for first, other in (operands, operands[::-1]) if len(operands) == 2 else ():
        code, zero = first.args if is_op(first, "sub") else (first, first)
        is_code = is_op(code, "cast") and is_integer(code.args[0].dtype) and itemsize(code.args[0].dtype) == 1
        rest = [each for each in free if each in domains_of(other)]
        if (
            is_code
            and set(steps).isdisjoint(domains_of(zero))
            and size_of(rest) * _LEAST_SHARING <= size_of(free)
            and set(steps) <= set(domains_of(other))
        ):
            return total(code * other, free) - zero * total(other, rest)
    return total(reduce(operator.mul, operands), free)


def _expanded(stage: Tensor) -> Tensor | None:
    body, axes = stage.body, axes_of(stage)
    if not isinstance(body, Reduce) or body.op != "sum" or not is_float(body.dtype):
        return None
    square = deduplicate(looked_through(body.source))
    if (
        not is_op(square, "mul")
        or square.args[0] is not square.args[1]
        or not is_op(square.args[0], "sub")
        or has_gathers(square)
    ):
        return None
    (x, y), steps = square.args[0].args, [axis.domain for axis in body.axes]
    own_x, own_y = (
        [each for each in axes if each in domains_of(a) and each not in domains_of(b)]
        for a, b in ((x, y), (y, x))
    )
    if min(size_of(own_x), size_of(own_y)) < _LEAST_SHARING:
        return None
    centre, sides = substitute(y, dict.fromkeys(own_y, Const(0, "int64"))), []
    for point in (x, y):
        domains = list(dict.fromkeys(domains_of(point - centre) + steps))
        moved = read_at(tabulated(f"{stage.name}_centred", domains, point - centre), domains)
        rows = [each for each in domains if each not in steps]
        sides.append(
            (moved, read_at(tabulated(f"{stage.name}_norm", rows, moved * moved, "sum", steps), rows))
        )
    products = read_at(
        tabulated(f"{stage.name}_product", axes, sides[0][0] * sides[1][0], "sum", steps), axes
    )
    return tabulated(stage.name, axes, maximum(sides[0][1] + sides[1][1] - 2 * products, 0))
