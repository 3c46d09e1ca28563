"""An affine mask, as in causal attention, is carried to every stage whose work it makes needless.

That takes a tolerance, because it holds only for finite inputs: elsewhere zero times infinity is NaN.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ray_msched.ir.affine import as_conditions, as_index, from_index
from ray_msched.ir.dag import ComputeDAG
from ray_msched.ir.dtypes import is_float
from ray_msched.ir.expr import Axis, Const, Expr, Op, Read, Reduce, is_op, post_order
from ray_msched.ir.functions import all_of
from ray_msched.ir.index import Index
from ray_msched.ir.normal_form import identity
from ray_msched.ir.rewrites.stages import axes_of, has_gathers, replacing_stages, with_body
from ray_msched.ir.tensor import Tensor
from ray_msched.ir.walk import reads

Mask = frozenset[Index]  # each is at least zero inside it


class _Filled(NamedTuple):
    """A tensor that is `fill` everywhere outside the mask."""

    mask: Mask
    fill: float


class SkipMasked:
    """Reductions skip the steps that add nothing, and what only those steps read is not computed."""

    is_proven = always_pays = True

    def apply(self, dag: ComputeDAG) -> list[ComputeDAG]:
        skipped = _skipped_steps(dag) if dag.tolerance else {}
        masks = {stage.name: mask for stage, mask in (_needed_elements(dag, skipped) | skipped).items()}

        def masked(stage: Tensor) -> Tensor | None:
            body = stage.body
            if stage.name not in masks or body is None:
                return None
            mask = masks[stage.name]
            axes = {
                axis.domain: axis for axis in (*stage.axes, *(body.axes if isinstance(body, Reduce) else ()))
            }
            test = all_of([from_index(each, axes) >= 0 for each in sorted(mask, key=repr)])
            if not isinstance(body, Reduce):
                return with_body(stage, Op("needed", [test, body], body.dtype))
            if any(domain.is_reduction for each in mask for domain in each.domains):
                source = Op("where", [test, body.source, identity(body.op, body.dtype)], body.dtype)
            else:
                source = Op("needed", [test, body.source], body.dtype)
            return with_body(stage, body.with_args([source]))

        return replacing_stages(dag, masked) if skipped else []


def _skipped_steps(dag: ComputeDAG) -> dict[Tensor, Mask]:
    """The reductions whose terms are their identity outside a mask."""
    filled: dict[Tensor, _Filled] = {}
    skipped = {}
    for stage in dag.stages:
        body = stage.body
        if body is None or stage.previous or has_gathers(body):
            continue
        value = body.source if isinstance(body, Reduce) else body
        for mask in _masks_in(value, filled):
            fill = _outside(value, mask, filled)
            if fill is not None and not isinstance(body, Reduce):
                filled[stage] = _Filled(mask, fill)
            elif (
                isinstance(body, Reduce) and fill == identity(body.op, body.dtype).value and _is_moving(mask)
            ):
                skipped[stage] = mask
    return skipped


def _is_moving(mask: Mask) -> bool:
    """It bounds a reduction's axis by a spatial one. Padding does too, but has rules of its own."""
    return all(
        len(each.domains) == 2
        and each.domains <= each.terms.keys()
        and {axis.is_reduction for axis in each.domains} == {True, False}
        and min(axis.extent for axis in each.domains) >= 16
        for each in mask
    )


def _masks_in(value: Expr, filled: Mapping[Tensor, _Filled]) -> list[Mask]:
    found = []
    for node in post_order(value):
        if is_op(node, "where"):
            found += [
                frozenset(each) for test in (node.args[0], ~node.args[0]) if (each := as_conditions(test))
            ]
        elif isinstance(node, Read) and node.tensor in filled:
            found.append(_as_read(filled[node.tensor].mask, node))
    return list(dict.fromkeys(found))


def _as_read(mask: Mask, read: Read) -> Mask:
    """A mask over a tensor's axes, as one over its reader's."""
    places = {
        axis: index
        for axis, arg in zip(axes_of(read.tensor), read.args, strict=True)
        if (index := as_index(arg))
    }
    return frozenset(each.substitute(places) for each in mask)


def _outside(value: Expr, mask: Mask, filled: Mapping[Tensor, _Filled]) -> float | None:
    """The constant that the value is wherever the mask fails, if it is one. Whatever is unknown is finite."""
    known: dict[Expr, float | None] = {}
    for node in post_order(value):
        args = [known[arg] for arg in node.args]
        if isinstance(node, Const):
            known[node] = float(node.value)
        elif isinstance(node, Read):
            is_filled = node.tensor in filled and _as_read(filled[node.tensor].mask, node) == mask
            known[node] = filled[node.tensor].fill if is_filled else None
        elif node.dtype == "bool":
            holds = [frozenset(as_conditions(test) or ()) == mask for test in (node, ~node)]
            known[node] = (
                0.0
                if holds[0]
                else 1.0
                if holds[1]
                else None
                if not is_op(node, "not") or args[0] is None
                else 1 - args[0]
            )
        else:
            known[node] = _folded(node.op, args) if isinstance(node, Op) and is_float(node.dtype) else None
    return known[value]


def _folded(op: str, args: Sequence[float | None]) -> float | None:
    first, last = args[0], args[-1]
    if op == "where":
        return None if first is None else args[1 if first else 2]
    if op == "cast":
        return first if first in (0, -math.inf) else None
    if op == "exp":
        return 0.0 if first == -math.inf else None
    if op in ("add", "sub") and first == -math.inf:
        return first if last is None or math.isfinite(last) else None
    if op == "add" and last == -math.inf:
        return last if first is None or math.isfinite(first) else None
    if op in ("mul", "div") and first == -math.inf:
        return first if last is not None and 0 < last < math.inf else None
    if op == "mul" and 0 in args:
        return 0.0 if all(each is None or math.isfinite(each) for each in args) else None
    return 0.0 if op == "div" and first == 0 and last is None else None


def _needed_elements(dag: ComputeDAG, skipped: Mapping[Tensor, Mask]) -> dict[Tensor, Mask]:
    """The stages that are read only inside one mask."""
    wanted: dict[Tensor, set[Mask | None]] = defaultdict(set, {result: {None} for result in dag.results})
    needed = {}
    for stage in reversed(dag.stages):
        assert stage.body is not None
        mask = skipped.get(stage)
        if mask is None and len(wanted[stage]) == 1 and (mask := next(iter(wanted[stage]))) is not None:
            if stage.previous or has_gathers(stage.body):
                mask = None
            else:
                needed[stage] = mask
        for read in reads(stage.body):
            wanted[read.tensor].add(mask and _as_written(mask, read))
    return needed


def _as_written(mask: Mask, read: Read) -> Mask | None:
    """A mask over a reader's axes, as one over the tensor's own; None if it has not got them all."""
    places = {
        arg.domain: Index.of(axis)
        for axis, arg in zip(axes_of(read.tensor), read.args, strict=False)
        if isinstance(arg, Axis)
    }
    return (
        frozenset(each.substitute(places) for each in mask)
        if all(each.domains <= places.keys() for each in mask)
        else None
    )
