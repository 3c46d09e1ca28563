"""What features need to know of a definition, worked out once for all the candidates that share it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ray_msched.ir import dtypes
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.expr import DOT_PRODUCTS, Expr, is_op, post_order
from ray_msched.ir.index import Division, Index, Piecewise
from ray_msched.ir.tensor import Tensor
from ray_msched.schedule.definition import Definition
from ray_msched.space.costs import is_costly, operation_cycles
from ray_msched.space.patterns import density_of, is_selection

_MOST_READS = 6  # a large stencil's reads overlap, so a few of them stand for all


class Term(NamedTuple):
    """Dimension `dim` of a tensor moves by `scale` when axis `axis` moves by `divisor`."""

    axis: int
    dim: int
    scale: int
    divisor: int


class Operand(NamedTuple):
    tensor: Tensor
    item: int
    terms: tuple[Term, ...]
    reads: int


class Summary(NamedTuple):
    operands: tuple[Operand, ...]  # the tensor that is written comes first
    cheap_ops: int
    costly_ops: int
    conditions: int
    density: float  # the share of a reduction's steps that its conditions let through
    vector_cycles: float
    scalar_cycles: float
    conversions: int
    indirect_reads: int
    uses_dot_products: bool


def summarise(definition: Definition, lanes: int) -> Summary:
    positions = {axis: position for position, axis in enumerate(definition.all_axes)}
    counts: dict[tuple[Tensor, tuple[Term, ...]], int] = {}
    for tensor, indices in (
        (definition.tensor, definition.axis_indices[: len(definition.axes)]),
        *definition.reads,
    ):
        terms = tuple(
            Term(positions[axis], dim, scale, divisor)
            for dim, index in enumerate(indices)
            for axis, scale, divisor in (linear_terms(index) if index else ())
        )
        counts[tensor, terms] = counts.get((tensor, terms), 0) + 1
    operands = [Operand(t, dtypes.itemsize(t.dtype), terms, n) for (t, terms), n in counts.items()]

    term = definition.guarded_term[1]
    in_term = _typical_nodes(term)
    ops = [op for op in definition.operations if op in in_term]
    # A sum of products is one fused multiply-add, on two ports.
    accumulate = 0.0 if not definition.combiner else 0.1 if is_op(term, "mul", *DOT_PRODUCTS) else 0.5
    return Summary(
        tuple(operands[: 1 + _MOST_READS]),
        sum(not is_costly(op) for op in ops),
        sum(map(is_costly, ops)),
        sum(op.op == "where" for op in ops),
        density_of(definition),
        accumulate + sum(operation_cycles(op, lanes) for op in ops),
        accumulate + sum(operation_cycles(op, 1) for op in ops),
        sum(op.op == "cast" for op in ops),
        sum(access.affine_indices is None for access in definition.reads),
        is_op(term, *DOT_PRODUCTS),
    )


def _typical_nodes(term: Expr) -> set[Expr]:
    """Of a choice by position among several formulas, only one: unrolling leaves no more."""
    found = {term}
    for node in reversed(post_order(term)):
        if node in found and is_selection(node):
            found.remove(node)
            found.add(node.args[1])
        elif node in found:
            found.update(node.args)
    return found


def linear_terms(index: Index, divisor: int = 1, scale: int = 1) -> Iterator[tuple[IterDomain, int, int]]:
    """`(domain, scale, divisor)` for an index in which `//` is taken as `/`, and `%` and edges as nothing."""
    for atom, coefficient in index.terms.items():
        if not Index({atom: 1}).domains:  # a size
            continue
        if isinstance(atom, IterDomain):
            yield atom, abs(coefficient) * scale, divisor
        elif isinstance(atom, Piecewise):
            yield from linear_terms(atom.operand, divisor, abs(coefficient * atom.interior[0].slope) * scale)
        elif isinstance(atom, Division):
            inner = divisor if atom.remainder else divisor * atom.divisor
            yield from linear_terms(atom.dividend, inner, abs(coefficient) * scale)
