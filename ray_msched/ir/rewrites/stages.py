"""What rewrites share: the protocol, replacing stages, and looking through elementwise ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Protocol

from ray_msched.ir.affine import as_index
from ray_msched.ir.dag import ComputeDAG
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.expr import Axis, Expr, Read, Reduce, is_op, post_order, substitute, transformed
from ray_msched.ir.tensor import Previous, Tensor, define
from ray_msched.ir.walk import reads

_MOST_NODES = 400  # of an expression that producers are inlined into


class Rewrite(Protocol):
    """A variant is checked against the original, unless its rewrite has a true `is_proven`.

    With a true `always_pays`, it takes the original's place, and otherwise the search decides.
    """

    def apply(self, dag: ComputeDAG) -> Sequence[ComputeDAG]:
        """Other ways to compute the same outputs from the same inputs; none, if it does not apply."""


def replacing_stages(
    dag: ComputeDAG, replace: Callable[[Tensor], Tensor | None], name: str | None = None
) -> list[ComputeDAG]:
    """The DAG in which `replace` has given other tensors for some stages; nothing, if it gave only None.

    In a stage, a reduction is the whole body. It reads the replacements of the stages before it.
    """
    new: dict[Tensor, Tensor] = {}
    is_changed = False
    for stage in dag.stages:
        assert stage.body is not None
        if any(
            isinstance(read.tensor, Previous) and read.tensor is not stage.previous
            for read in reads(stage.body)
        ):
            return []  # a part of a scan's step is no tensor of its own
    for stage in dag.stages:
        assert stage.body is not None
        body = transformed(
            stage.body,
            lambda n: Read(new[n.tensor], n.args) if isinstance(n, Read) and n.tensor in new else None,
        )
        current = stage if body is stage.body else with_body(stage, body)
        replacement = None if stage.previous or 0 in stage.shape else replace(current)
        new[stage], is_changed = replacement or current, is_changed or replacement is not None
    outputs = [new[result] for result in dag.results]
    return [ComputeDAG(dag.inputs, outputs, name or dag.name, tolerance=dag.tolerance)] if is_changed else []


def with_body(stage: Tensor, body: Expr) -> Tensor:
    """A tensor like `stage`, whose elements are another expression of its axes."""
    return define(stage.name, stage.axes, body, stage.previous)


def looked_through(expr: Expr) -> Expr:
    """With the bodies of elementwise tensors in place of their reads."""

    def body_of(node: Expr) -> Expr | None:
        if not isinstance(node, Read) or (body := node.tensor.body) is None or node.tensor.previous:
            return None
        if any(isinstance(each, Reduce) for each in post_order(body)) or any(
            as_index(arg) is None for arg in node.args
        ):
            return None
        return substitute(
            body, {axis.domain: arg for axis, arg in zip(node.tensor.axes, node.args, strict=True)}
        )

    while (deeper := transformed(expr, body_of)) is not expr and len(post_order(deeper)) <= _MOST_NODES:
        expr = deeper
    return expr


def factors_of(expr: Expr) -> list[Expr]:
    return [each for arg in expr.args for each in factors_of(arg)] if is_op(expr, "mul") else [expr]


def domains_of(expr: Expr) -> list[IterDomain]:
    """In the order of their first use."""
    return list(dict.fromkeys(node.domain for node in post_order(expr) if isinstance(node, Axis)))


def has_gathers(expr: Expr) -> bool:
    """Whether it may raise, and so must be evaluated just where it is now."""
    return any(as_index(index) is None for read in reads(expr) for index in read.args)


def size_of(domains: Iterable[IterDomain]) -> int:
    return prod(domain.extent for domain in domains)


def tabulated(
    name: str, domains: Sequence[IterDomain], value: Expr, op: str = "sum", over: Sequence[IterDomain] = ()
) -> Tensor:
    """A tensor with new axes for `domains`, that holds `value` or its reduction `over` some others."""
    axes = {
        each: Axis(IterDomain(each.length, each.name, is_reduction=each in over))
        for each in (*domains, *over)
    }
    body = substitute(value, axes)
    return define(
        name,
        [axes[each] for each in domains],
        Reduce(op, body, [axes[each] for each in over]) if over else body,
    )


def read_at(tensor: Tensor, domains: Sequence[IterDomain]) -> Expr:
    return Read(tensor, [Axis(each) for each in domains])


def axes_of(stage: Tensor) -> list[IterDomain]:
    return [axis.domain for axis in stage.axes]
