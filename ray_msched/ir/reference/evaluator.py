"""Evaluates one tensor a block at a time. Every array has one dimension for each axis in scope."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from math import prod

import numpy as np
from threadpoolctl import threadpool_limits

from ray_msched.errors import Error
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.dtypes import is_float, numpy_dtype
from ray_msched.ir.expr import POSITIONS, Axis, Const, Expr, Op, Read, Reduce
from ray_msched.ir.reference.contraction import contract
from ray_msched.ir.reference.estimate import Estimate, greatest, unknown_where
from ray_msched.ir.reference.gather import gather
from ray_msched.ir.reference.operations import operate
from ray_msched.ir.reference.plan import Plan
from ray_msched.ir.reference.reductions import PartialSum, extreme, position, sum_terms
from ray_msched.ir.tensor import Previous, Tensor
from ray_msched.ir.walk import Recursion, run


class _NeedsTerms(Exception):
    """The contraction that is its argument cannot be done as a matrix product on this data."""


def evaluate_tensor(tensor: Tensor, known: Mapping[Tensor, Estimate]) -> Estimate:
    plan = Plan(tensor)
    # On a busy machine BLAS's threads wait for each other, and a block's product takes tens of times as long.
    with threadpool_limits(1, "blas") if plan.contractions else nullcontext():
        while True:
            try:
                return _Evaluator(plan, known).whole(tensor)
            except _NeedsTerms as refusal:
                plan.take_term_by_term(refusal.args[0])


def _held_as(dtype: str) -> np.dtype:
    return numpy_dtype("float64" if is_float(dtype) else dtype)


class _Evaluator:
    def __init__(self, plan: Plan, known: Mapping[Tensor, Estimate]) -> None:
        self.plan, self.known = plan, known
        self.box: dict[IterDomain, range] = {}
        self.latest: dict[Expr, tuple[list[range], Estimate]] = {}
        self.faulty_reads: dict[Read, int] = {}
        self.from_data: set[Expr] = set()
        for node in plan.free:
            if isinstance(node, Read | Reduce) or not self.from_data.isdisjoint(node.args):
                self.from_data.add(node)

    def whole(self, tensor: Tensor) -> Estimate:
        domains = self.plan.domains
        shape = [domain.extent for domain in domains] + [1] * (self.plan.ndim - len(domains))
        value, error = np.empty(shape, _held_as(tensor.dtype)), None
        if tensor.previous:
            value[...], error = 0, np.zeros(shape)
            self.known = {
                **self.known,
                tensor.previous: Estimate(value.reshape(tensor.shape), error.reshape(tensor.shape)),
            }
        for block in self.plan.blocks(sorted(domains, key=lambda domain: domain not in self.plan.steps)):
            self.box |= block
            result = run(self.estimate(self.plan.body))
            if result.fault is not None and result.fault.any():
                read = list(self.faulty_reads)[result.fault.max() - 1]
                raise Error(
                    f"{tensor.name} reads {read} at an index that is out of range for {read.tensor.name}, "
                    f"of shape {read.tensor.shape}. An index from data is at least 0, and below the extent."
                )
            place = tuple(slice(piece.start, piece.stop) for piece in map(block.__getitem__, domains))
            value[place] = result.value
            if result.error is not None:
                error = np.zeros(shape) if error is None else error
                error[place] = result.error
        return Estimate(value.reshape(tensor.shape), None if error is None else error.reshape(tensor.shape))

    def estimate(self, node: Expr) -> Recursion[Estimate]:
        place = [self.box[domain] for domain in self.plan.free[node]]
        if node in self.latest and self.latest[node][0] == place:
            return self.latest[node][1]
        if isinstance(node, Reduce):
            result = yield self.reduce(node)
        else:
            args = []
            for arg in node.args:
                args.append((yield self.estimate(arg)))
            result = self.apply(node, args)
        self.latest[node] = place, result
        return result

    def apply(self, node: Expr, args: list[Estimate]) -> Estimate:
        shape = [1] * self.plan.ndim
        if isinstance(node, Const):
            return Estimate(np.full(shape, node.value, _held_as(node.dtype)))
        if isinstance(node, Axis):
            piece, shape[self.plan.dim[node.domain]] = self.box[node.domain], -1
            return Estimate(np.arange(piece.start, piece.stop, dtype=np.int64).reshape(shape))
        if isinstance(node, Read):
            return self.read(node, args)
        assert isinstance(node, Op)
        return operate(node, args, narrow=node in self.plan.narrow, may_fuse=node in self.plan.may_fuse)

    def read(self, node: Read, indices: list[Estimate]) -> Estimate:
        stored, positions = self.known[node.tensor], [index.value for index in indices]
        error = None if stored.error is None else gather(stored.error, positions, self.plan.ndim)
        error = None if isinstance(node.tensor, Previous) and not np.any(error) else error
        fault = greatest(index.fault for index in indices)
        for expr, index, extent in zip(node.args, indices, node.tensor.shape, strict=True):
            if index.error is not None:
                error = unknown_where(index.error > 0, error)
            if expr in self.from_data and (outside := (index.value < 0) | (index.value >= extent)).any():
                fault = greatest(
                    [fault, outside * self.faulty_reads.setdefault(node, len(self.faulty_reads) + 1)]
                )
        if error is not None and node.dtype == "bool":
            error = np.minimum(error, 1)
        return Estimate(gather(stored.value, positions, self.plan.ndim), error, fault)

    def reduce(self, node: Reduce) -> Recursion[Estimate]:
        count = prod(axis.extent for axis in node.axes)
        if not count:
            return self.apply(Const(0, node.dtype), [])
        contraction = self.plan.contractions.get(node)
        total: PartialSum | None = None
        best: Estimate | None = None
        for block in self.plan.blocks([axis.domain for axis in node.axes]):
            self.box |= block
            lengths = {self.plan.dim[domain]: len(piece) for domain, piece in block.items()}
            if node.op in POSITIONS:
                return position(node.op, (yield self.estimate(node.source)), lengths)
            if contraction:
                factors = {}
                for factor in contraction.left + contraction.right:
                    factors[factor.expr] = yield self.estimate(factor.expr)
                if (part := contract(contraction, factors, lengths, node.dtype)) is None:
                    raise _NeedsTerms(node)
            elif node.op == "sum" and node.dtype != "bool":
                part = sum_terms((yield self.estimate(node.source)), lengths)
            else:
                op = "min" if node.op == "min" else "max"
                found = extreme(op, (yield self.estimate(node.source)), lengths)
                best = found if best is None else operate(Op(f"{op}imum", (), node.dtype), [best, found])
                continue
            total = part if total is None else total.plus(part)
        if total is not None:
            return total.finish(node.dtype, count - 1 + (contraction.multiplications if contraction else 0))
        assert best is not None
        return best
