"""A window that only gathers, as a box filter or a dilation does, is one pass along each of its axes."""

from __future__ import annotations

from ray_msched.ir.dag import ComputeDAG
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.expr import Axis, Read, Reduce, transformed
from ray_msched.ir.rewrites.stages import (
    axes_of,
    domains_of,
    has_gathers,
    replacing_stages,
    size_of,
    tabulated,
)
from ray_msched.ir.tensor import Tensor
from ray_msched.ir.walk import reads

_LEAST_SAVING = 1.4


class SeparateWindows:
    """It only reorders a reduction's terms."""

    is_proven = True

    def apply(self, dag: ComputeDAG) -> list[ComputeDAG]:
        return replacing_stages(dag, _separated)


def _separated(stage: Tensor) -> Tensor | None:
    body = stage.body
    if not isinstance(body, Reduce) or len(body.axes) < 2 or len(reads(body)) != 1 or has_gathers(body):
        return None
    (read,), axes, steps = reads(body), axes_of(stage), [each.domain for each in body.axes]
    uses = [domains_of(index) for index in read.args]
    dim = next((dim for dim, used in enumerate(uses) if not set(used).isdisjoint(steps)), None)
    rest = transformed(body.source, lambda node: Read(node.tensor, ()) if isinstance(node, Read) else None)
    if (
        dim is None
        or domains_of(rest)
        or any(set(used) & set(uses[dim]) for used in uses[:dim] + uses[dim + 1 :])
    ):
        return None
    outer, inner = (
        [each for each in steps if each in uses[dim]],
        [each for each in steps if each not in uses[dim]],
    )
    spatial = [each for each in axes if each in uses[dim]]
    if not inner or len(spatial) != 1:
        return None
    row = IterDomain(read.tensor.shape[dim], "row")
    along = [row if each is spatial[0] else each for each in axes]
    if _LEAST_SAVING * (size_of(along + inner) + size_of(axes + outer)) > size_of(axes + steps):
        return None
    in_row = Read(
        read.tensor, [Axis(row) if place == dim else index for place, index in enumerate(read.args)]
    )
    rows = tabulated(
        f"{stage.name}_rows",
        along,
        transformed(body.source, lambda node: in_row if node is read else None),
        body.op,
        inner,
    )
    value = Read(_separated(rows) or rows, [read.args[dim] if each is row else Axis(each) for each in along])
    return tabulated(stage.name, axes, value, body.op, outer)
