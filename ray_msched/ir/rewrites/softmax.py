"""A maximum and the sums of exponentials that depend on it, in one pass over blocks, as in flash attention.

Each block is scaled by its own maximum, so it needs nothing of the others, and its scores can be forgotten.
Its sums are corrected by `exp(its maximum - the row's)` when the blocks are added up.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

from ray_msched.ir.bounds import find_overrun
from ray_msched.ir.dag import ComputeDAG
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.dtypes import float_info
from ray_msched.ir.expr import Axis, Const, Expr, Op, Read, Reduce, is_op, substitute, transformed
from ray_msched.ir.functions import exp, maximum, where
from ray_msched.ir.normal_form import identity
from ray_msched.ir.rewrites.stages import (
    axes_of,
    domains_of,
    has_gathers,
    looked_through,
    read_at,
    replacing_stages,
    tabulated,
)
from ray_msched.ir.sizes import has_tail, tiles_in
from ray_msched.ir.tensor import Tensor
from ray_msched.ir.walk import deduplicate, reads


class BlockSoftmax:
    """For rows of at least two blocks whose exponentials are only summed, as in attention and log-sum-exp."""

    is_proven = True  # each correction is at most one, so nothing cancels that did not before

    def __init__(self, block: int = 256) -> None:
        self.block = block

    def apply(self, dag: ComputeDAG) -> list[ComputeDAG]:
        for peak in dag.stages if dag.tolerance else ():
            step = _only_step(peak, "max")
            if (
                step
                and step.extent >= 2 * self.block
                and (made := _Row(peak, step, self.block).rewritten(dag))
            ):
                return self.apply(made[0]) or made
        return []


class _Sum(NamedTuple):
    """`sum(exp(score - peak) * factors)`, scaled afterwards. `factors` are over the maximum's axes."""

    stage: Tensor
    rows: list[Expr]
    column: IterDomain | None
    factors: list[Expr]
    scales: list[Expr]
    divisors: list[Expr]


class _Row:
    def __init__(self, peak: Tensor, step: IterDomain, size: int) -> None:
        self.peak, self.step, self.rows = peak, step, axes_of(peak)
        self.mask, self.score = _masked_term(peak)
        self.block, self.place = IterDomain(tiles_in(step.length, size), "block"), IterDomain(size, step.name)
        self.position = Axis(self.block) * size + Axis(self.place)

    def rewritten(self, dag: ComputeDAG) -> list[ComputeDAG]:
        sums = [found for stage in dag.stages if (found := self._as_sum(stage))]
        replaced = {self.peak, *(each.stage for each in sums)}
        others = _upstream(
            [*dag.results, *(r.tensor for s in sums for e in s.scales + s.divisors for r in reads(e))],
            replaced,
        )
        if not sums or any(
            read.tensor in others for read in reads(self.score) if self.step in domains_of(read)
        ):
            return []
        if any(
            map(
                find_overrun, [self.score, *(scale for each in sums for scale in each.scales + each.divisors)]
            )
        ):
            return []  # the mask is all that keeps a read in range
        blocks, name, dtype = [*self.rows, self.block], self.peak.name, self.peak.dtype
        parts, offsets = self._parts(sums)
        tops = Read(parts, [*map(Axis, blocks), Const(offsets[-1], "int64")])
        peak = tabulated(name, self.rows, tops, "max", [self.block])
        correction = tabulated(f"{name}_correction", blocks, exp(tops - read_at(peak, self.rows)))
        new = {name: peak}
        for each, offset in zip(sums, offsets, strict=False):
            column = [each.column] if each.column else []
            part = Read(
                parts, [*map(Axis, blocks), Axis(column[0]) + offset if column else Const(offset, "int64")]
            )
            total = tabulated(
                each.stage.name, self.rows + column, read_at(correction, blocks) * part, "sum", [self.block]
            )
            value: Expr = Read(total, [*each.rows, *map(Axis, column)])
            value = reduce(operator.truediv, each.divisors, reduce(operator.mul, each.scales, value))
            value = transformed(
                value,
                lambda n: (
                    Read(new[n.tensor.name], n.args) if isinstance(n, Read) and n.tensor in replaced else None
                ),
            )
            new[each.stage.name] = tabulated(each.stage.name, axes_of(each.stage), value.astype(dtype))
        return replacing_stages(dag, lambda stage: new.get(stage.name))

    def _parts(self, sums: list[_Sum]) -> tuple[Tensor, list[int]]:
        """Each block's sums and then its maximum, side by side, so that one loop computes them all."""
        blocks, name = [*self.rows, self.block], self.peak.name
        score = self._in_block(transformed(self.score, self._retabulated))
        top = read_at(
            tabulated(f"{name}_block", blocks, self._counted(score, "max"), "max", [self.place]), blocks
        )
        # A block that a mask rules out has only minus infinities, whose difference is NaN.
        power = exp(score - maximum(top, float(float_info(self.peak.dtype).min)))
        weight = read_at(
            tabulated(f"{name}_powers", [*blocks, self.place], self._wanted(power)), [*blocks, self.place]
        )
        offsets = [0]
        for each in sums:
            offsets.append(offsets[-1] + (each.column.extent if each.column else 1))
        side, value = IterDomain(offsets[-1] + 1, "part"), top
        for each, start, end in reversed(list(zip(sums, offsets, offsets[1:], strict=False))):
            column = [each.column] if each.column else []
            term = self._counted(reduce(operator.mul, map(self._in_block, each.factors), weight), "sum")
            part = tabulated(f"{each.stage.name}_block", blocks + column, term, "sum", [self.place])
            value = where(
                Axis(side) < end,
                Read(part, [*map(Axis, blocks), *(Axis(side) - start for _ in column)]),
                value,
            )
        return tabulated(f"{name}_parts", [*blocks, side], value), offsets

    def _in_block(self, expr: Expr) -> Expr:
        return substitute(expr, {self.step: self.position})

    def _inside(self, value: Expr, op: str) -> Expr:
        if not has_tail(self.step.length, self.place.extent):
            return value
        return where(self.position < self.step.length, value, identity(op, value.dtype))

    def _counted(self, term: Expr, op: str) -> Expr:
        term = term if self.mask is None else where(self._in_block(self.mask), term, identity(op, term.dtype))
        return self._inside(term, op)

    def _wanted(self, value: Expr) -> Expr:
        value = self._inside(value, "sum")
        return value if self.mask is None else Op("needed", [self._in_block(self.mask), value], value.dtype)

    def _retabulated(self, read: Expr) -> Expr | None:
        """A product of scores gets the axes of the blocks, so that it shares their loops."""
        if not isinstance(read, Read) or not isinstance(body := read.tensor.body, Reduce) or body.op != "sum":
            return None
        if set(domains_of(read)) != {*self.rows, self.step} or has_gathers(body):
            return None
        term = substitute(_unmarked(body.source), dict(zip(axes_of(read.tensor), read.args, strict=True)))
        axes, steps = [*self.rows, self.block, self.place], [each.domain for each in body.axes]
        return read_at(
            tabulated(read.tensor.name, axes, self._wanted(self._in_block(term)), "sum", steps), axes
        )

    def _as_sum(self, stage: Tensor) -> _Sum | None:
        step = _only_step(stage, "sum")
        if step is None or step.length != self.step.length or stage.dtype != self.peak.dtype:
            return None
        mask, term = _masked_term(stage)
        factors, divisors = _fraction(term)
        power = next((each for each in factors if is_op(each, "exp") and is_op(each.args[0], "sub")), None)
        score, peak = (None, None) if power is None else power.args[0].args
        if score is None or not isinstance(peak, Read) or peak.tensor is not self.peak:
            return None
        rows = [each.domain for each in peak.args if isinstance(each, Axis)]
        if [each.length for each in dict.fromkeys(rows)] != list(self.peak.shape) or step in rows:
            return None
        own = dict(zip([*rows, step], map(Axis, [*self.rows, self.step]), strict=True))
        factors.pop(next(place for place, each in enumerate(factors) if each is power))
        moving = [each for each in factors if step in domains_of(each)]
        columns = {domain for each in moving for domain in domains_of(each)} - set(own)
        if (
            not _same(substitute(score, own), self.score)
            or not _same(None if mask is None else substitute(mask, own), self.mask)
            or len(columns) > 1
            or any(each.varies for each in columns)
            or any(step in domains_of(each) for each in divisors)
            or self.peak in _upstream(read.tensor for each in moving for read in reads(each))
        ):
            return None
        scales = [each for each in factors if step not in domains_of(each)]
        return _Sum(
            stage,
            list(peak.args),
            next(iter(columns), None),
            [substitute(each, own) for each in moving],
            scales,
            divisors,
        )


def _only_step(stage: Tensor, op: str) -> IterDomain | None:
    body = stage.body
    if (
        isinstance(body, Reduce)
        and body.op == op
        and len(body.axes) == 1
        and body.dtype in ("float32", "float64")
    ):
        return None if has_gathers(looked_through(body)) else body.axes[0].domain
    return None


def _masked_term(stage: Tensor) -> tuple[Expr | None, Expr]:
    """The test on indices under which a reduction's step counts, if it has one, and the term."""
    assert isinstance(stage.body, Reduce)
    term, neutral = _unmarked(stage.body.source), identity(stage.body.op, stage.dtype).value
    if (
        is_op(term, "where")
        and not reads(term.args[0])
        and isinstance(term.args[2], Const)
        and term.args[2].value == neutral
    ):
        return term.args[0], _unmarked(looked_through(term.args[1]))
    return None, _unmarked(looked_through(term))


def _unmarked(expr: Expr) -> Expr:
    return transformed(expr, lambda node: node.args[1] if is_op(node, "needed") else None)


def _fraction(expr: Expr) -> tuple[list[Expr], list[Expr]]:
    if not is_op(expr, "mul", "div"):
        return [expr], []
    factors, divisors = _fraction(expr.args[0])
    more = _fraction(expr.args[1]) if is_op(expr, "mul") else ([], [expr.args[1]])
    return factors + more[0], divisors + more[1]


def _same(first: Expr | None, second: Expr | None) -> bool:
    if first is None or second is None:
        return first is second
    return operator.is_(*deduplicate(Op("pair", [first, second], "bool")).args)


def _upstream(tensors: Iterable[Tensor], ends: Iterable[Tensor] = ()) -> set[Tensor]:
    """The tensors and all that they are computed from, without looking behind `ends`."""
    found, pending = set(ends), list(tensors)
    while pending:
        if (tensor := pending.pop()) not in found:
            found.add(tensor)
            pending += [] if tensor.body is None else [read.tensor for read in reads(tensor.body)]
    return found
