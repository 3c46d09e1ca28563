"""Rewrites the user's tensors as the stages that scheduling works on.

A stage's body has no reduction, or is one reduction of an expression that has none. No reduction is
empty or in half precision, no two stages share an axis, and each output has a stage of its own.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from math import inf

from ray_msched.ir.bounds import check_bounds, find_overrun
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.dtypes import HALF_FLOATS, integer_range, is_float, round_scalar
from ray_msched.ir.expr import (
    POSITIONS,
    Axis,
    Const,
    Expr,
    Op,
    Read,
    Reduce,
    is_op,
    post_order,
    rebuilt,
    substitute,
)
from ray_msched.ir.limits import check_size, check_stage_count
from ray_msched.ir.products import in_float32, multiplied_out
from ray_msched.ir.promotion import cast
from ray_msched.ir.tensor import Tensor
from ray_msched.ir.walk import Recursion, deduplicate, depends_on_data, reads, run


def identity(op: str, dtype: str) -> Const:
    """The value that a reduction starts from."""
    low, high = (-inf, inf) if is_float(dtype) else integer_range(dtype)
    return Const(round_scalar({"sum": 0, "max": low, "min": high}[op], dtype), dtype)


def normalize(
    tensors: Sequence[Tensor], outputs: Sequence[Tensor]
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...], dict[Tensor, Tensor]]:
    """The stages, producers first; the one that fills each output; and each tensor's own."""
    stages: list[Tensor] = []
    stage_of = {tensor: tensor for tensor in tensors if tensor.body is None}
    for tensor in tensors:
        if tensor.body is not None:
            stage_of[tensor] = _Rewriter(tensor, stage_of, stages).stage()
    results: dict[Tensor, None] = {}
    for output in outputs:
        stage = stage_of[output]
        if stage.body is None or stage in results:
            axes = [Axis(IterDomain(extent, f"i{n}")) for n, extent in enumerate(stage.shape)]
            stage = Tensor(f"{output.name}_copy", stage.shape, stage.dtype, axes, Read(stage, axes))
            stages.append(stage)
        results[stage] = None
    needed = set(results)
    for stage in reversed(stages):
        if stage in needed and stage.body is not None:
            needed.update(read.tensor for read in reads(stage.body))
    stages = [stage for stage in stages if stage in needed]
    _name_uniquely(stages, [stage_of[tensor] for tensor in tensors])
    return tuple(stages), tuple(results), stage_of


def _name_uniquely(stages: list[Tensor], labelled: list[Tensor]) -> None:
    """Inputs keep their names; then the first of the user's tensors to ask for a name has it."""
    owners: dict[str, Tensor] = {}
    for tensor in (*labelled, *stages):
        owners.setdefault(tensor.name, tensor)
    suffixes: Counter[str] = Counter()
    for stage in stages:
        label = stage.name
        while owners.setdefault(stage.name, stage) is not stage:
            suffixes[label] += 1
            stage.name = f"{label}_{suffixes[label]}"


class _Rewriter:
    """Turns one tensor into stages, by hoisting its reductions."""

    def __init__(self, tensor: Tensor, stage_of: dict[Tensor, Tensor], stages: list[Tensor]) -> None:
        assert tensor.body is not None
        self.tensor, self.body, self.stage_of, self.stages = tensor, tensor.body, stage_of, stages
        nodes = post_order(tensor.body)
        inner = [axis for node in reversed(nodes) if isinstance(node, Reduce) for axis in node.axes]
        self.axes = list(dict.fromkeys([*tensor.axes, *inner]))  # outermost first
        self.done: dict[tuple[int, int], tuple[Expr, Expr | None]] = {}
        self.has_empty_sum = any(axis.extent == 0 for axis in inner)
        self.needs_guard, self.guarding = _guard_roles(nodes)

    def stage(self) -> Tensor:
        body = self.body
        if 0 in self.tensor.capacity:
            body = identity("sum", body.dtype)
        elif isinstance(body, Reduce) and self._stays_on_top(body):
            body = body.with_args([run(self.rewrite(body.source, None))])
        else:
            body = run(self.rewrite(body, None))
        stage = self.add_stage(self.tensor.name, self.tensor.axes, body)
        if (previous := self.tensor.previous) and 0 not in stage.shape:
            stage.previous, stage.axes[previous.axis].domain.is_ordered = previous, True
        return stage

    def _stays_on_top(self, body: Reduce) -> bool:
        return not (
            body.dtype in HALF_FLOATS or _is_empty(body) or body.op in POSITIONS or self.tensor.previous
        )

    def rewrite(self, node: Expr, guard: Expr | None) -> Recursion[Expr]:
        """`guard` is the conjunction of the `where` conditions around the node."""
        if node not in self.needs_guard:
            guard = None
        key = id(node), id(guard)
        if key in self.done:
            return self.done[key][0]
        if isinstance(node, Reduce) and _is_empty(node):
            return identity(node.op, node.dtype)
        args: list[Expr] = []
        for position, arg in enumerate(node.args):
            inner = guard
            if position and node in self.guarding:
                test = args[0] if position == 1 else ~args[0]
                # Not `&`: a condition may itself read what only the outer ones make safe.
                inner = test if guard is None else Op("where", [guard, test, Const(False, "bool")], "bool")
            args.append((yield self.rewrite(arg, inner)))
        if isinstance(node, Reduce):
            result = (self.position if node.op in POSITIONS else self.hoist)(node, args[0], guard)
        elif isinstance(node, Read):
            result = Read(self.stage_of.get(node.tensor, node.tensor), args)
        else:
            result = multiplied_out(rebuilt(node, args))
        self.done[key] = result, guard  # keeps the guard, and so its id, alive
        return result

    def hoist(self, node: Reduce, source: Expr, guard: Expr | None) -> Expr:
        if node.dtype in HALF_FLOATS:
            source = in_float32(source)
        if guard is not None:
            source = Op("where", [guard, source, identity(node.op, source.dtype)], source.dtype)
        used = set(post_order(source)) - set(node.axes)
        axes = [axis for axis in self.axes if axis in used]
        stage = self.add_stage(f"{self.tensor.name}_{node.op}", axes, node.with_args([source]))
        return cast(Read(stage, axes), node.dtype)

    def position(self, node: Reduce, source: Expr, guard: Expr | None) -> Expr:
        """The extreme, and then the first place that has it.

        Values computed twice might round differently, so they go into a reduction of one step: none is
        inlined.
        """
        op, (axis,) = node.op.removeprefix("arg"), node.axes
        is_stored = isinstance(source, Read) and (
            source.tensor.body is None or isinstance(source.tensor.body, Reduce)
        )
        if guard is not None or not is_stored:
            source = self.hoist(Reduce(op, source, [Axis(IterDomain(1, "once", True))]), source, guard)
        extreme = self.hoist(Reduce(op, source, [axis]), source, None)
        narrow = "int32" if axis.domain.extent < 2**31 else "int64"
        is_there = (source == extreme) | (source != source) if is_float(source.dtype) else source == extreme
        places = Op("where", [is_there, cast(axis, narrow), Const(axis.domain.extent - 1, narrow)], narrow)
        return cast(self.hoist(Reduce("min", places, [axis]), places, None), "int64")

    def add_stage(self, name: str, axes: Sequence[Axis], body: Expr) -> Tensor:
        spatial = {axis.domain: Axis(IterDomain(axis.extent, axis.name)) for axis in axes}
        if isinstance(body, Reduce):
            reduced = {axis.domain: Axis(IterDomain(axis.extent, axis.name, True)) for axis in body.axes}
            body = Reduce(body.op, substitute(body.source, spatial | reduced), list(reduced.values()))
        else:
            body = substitute(body, spatial)
        shape = tuple(axis.extent for axis in axes)
        check_size(name, shape, body.dtype)
        self.stages.append(Tensor(name, shape, body.dtype, list(spatial.values()), deduplicate(body)))
        check_stage_count(len(self.stages))
        if self.has_empty_sum:  # an index that held one no longer comes from data, so needs a proof
            check_bounds(self.stages[-1])
        return self.stages[-1]


def _is_empty(node: Reduce) -> bool:
    return any(axis.extent == 0 for axis in node.axes)


def _guard_roles(nodes: list[Expr]) -> tuple[set[Expr], set[Expr]]:
    """The nodes that hold a reduction which relies on a guard, and each `where` that can skip one."""
    held: dict[Expr, frozenset[Expr]] = {}
    evaluated: dict[Expr, frozenset[Expr]] = {}  # those of them that are computed whichever arms are picked
    for node in nodes:
        if isinstance(node, Reduce):
            relies = node is not nodes[-1] and _relies_on_guard(node)
            held[node] = evaluated[node] = frozenset([node] if relies else [])
            continue
        held[node] = frozenset().union(*(held[arg] for arg in node.args))
        parts = [evaluated[arg] for arg in node.args]
        evaluated[node] = (
            parts[0] | (parts[1] & parts[2]) if is_op(node, "where") else frozenset().union(*parts)
        )
    guarding = {node for node in nodes if is_op(node, "where") and held[node] != evaluated[node]}
    return {node for node in nodes if held[node]}, guarding


def _relies_on_guard(node: Reduce) -> bool:
    """Whether it could read out of bounds if computed everywhere. If not, it is, which vectorises better."""
    from_data = any(depends_on_data(index) for read in reads(node) for index in read.args)
    return from_data or find_overrun(node) is not None
