"""Proves that every read stays inside its tensor. Generated code relies on it.

Most indices are settled by their affine bounds, alone or with one guard. For the rest, the axes' ranges
are halved until intervals show, in each box, that the index is inside or that the read is not reached.
Indices that come from data are left to be checked at run time.
"""

from __future__ import annotations

from collections import defaultdict
from functools import reduce

import numpy as np

from ray_msched.errors import Error
from ray_msched.ir.affine import as_index, implied_conditions
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.expr import Axis, Const, Expr, Op, Read, Reduce, SizeValue, is_op, post_order
from ray_msched.ir.extremes import least_over, undivided
from ray_msched.ir.functions import all_of
from ray_msched.ir.index import Index
from ray_msched.ir.intervals import intervals
from ray_msched.ir.sizes import Extent, expr_of, index_of
from ray_msched.ir.tensor import Tensor

_ALWAYS = Const(True, "bool")
_BOXES_AT_ONCE = 1 << 13
_MAX_WORK = 1 << 26  # boxes × nodes for one index: a few seconds


def check_bounds(tensor: Tensor) -> None:
    if tensor.body is None or 0 in tensor.shape:
        return
    if problem := find_overrun(tensor.body):
        raise Error(
            f"{tensor.name} may read {problem}. Guard the read with ms.where, clamp the index with "
            "ms.minimum and ms.maximum, or correct the shapes."
        )


def find_overrun(body: Expr) -> str | None:
    """Describe a read that cannot be shown to stay inside its tensor, if there is one."""
    nodes = post_order(body)
    reached = _reach_conditions(nodes)
    from_data: set[Expr] = set()
    for node in nodes:
        if isinstance(node, Read | Reduce) or not from_data.isdisjoint(node.args):
            from_data.add(node)
        if not isinstance(node, Read) or node not in reached:
            continue
        for position, (index, extent) in enumerate(zip(node.args, node.tensor.shape, strict=True)):
            if index in from_data or _is_plainly_inside(index, extent, reached[node]):
                continue
            if finding := _search(index, extent, reached[node]):
                low, high = _range(index)
                valid = f"has only 0..{extent - 1}" if extent else "is empty"
                return (
                    f"outside {node.tensor.name}, of shape {node.tensor.shape}: in {node}, the index {index} "
                    f"ranges over {low:.0f}..{high:.0f}, but axis {position} {valid} ({finding})"
                )
    return None


def _reach_conditions(nodes: list[Expr]) -> dict[Expr, Expr]:
    """For each node that is ever evaluated, the condition under which it is."""
    ways: defaultdict[Expr, dict[Expr, None]] = defaultdict(dict, {nodes[-1]: {_ALWAYS: None}})
    reached = {}
    for node in reversed(nodes):
        if node not in ways:
            continue
        here = reached[node] = _ALWAYS if _ALWAYS in ways[node] else reduce(_either, ways[node])
        if isinstance(node, Reduce) and any(axis.extent == 0 for axis in node.axes):
            continue
        guards = [here] * len(node.args)
        if is_op(node, "where"):
            guards[1:] = [Op("and", [test, here], "bool") for test in (node.args[0], ~node.args[0])]
        for arg, guard in zip(node.args, guards, strict=True):
            ways[arg][guard] = None
    return reached


def _either(left: Expr, right: Expr) -> Expr:
    return Op("or", [left, right], "bool")


def _within_lengths(nodes: list[Expr]) -> list[Expr]:
    """That each axis whose length varies is below it."""
    return [Axis(each) < each.length for each in _domains(nodes) if each.varies]


def _is_plainly_inside(expr: Expr, extent: Extent, reached: Expr) -> bool:
    index = as_index(expr)
    if index is None:
        return False
    goals = [goal for goal in (index, index_of(extent) - 1 - index) if not _always_holds(goal)]
    tests = [reached, *_within_lengths(post_order(expr))] if goals else []
    return all(  # the nearest guards come first, and usually settle it
        any(
            _always_holds(undivided(goal) - undivided(fact)) or _always_holds(goal - fact)
            for test in tests
            for fact in implied_conditions(test)
        )
        for goal in goals
    )


def _always_holds(condition: Index) -> bool:
    return (
        condition.bounds()[0] >= 0
        or least_over(condition, condition.domains, by_length=True).bounds()[0] >= 0
    )


def _domains(nodes: list[Expr]) -> list[IterDomain]:
    return list(dict.fromkeys(node.domain for node in nodes if isinstance(node, Axis | SizeValue)))


def _range(index: Expr) -> tuple[float, float]:
    if (affine := as_index(index)) is not None:
        return affine.bounds()
    nodes = post_order(index)
    return intervals(nodes, {d: (np.float64(d.low), np.float64(d.extent - 1)) for d in _domains(nodes)})[
        index
    ]


def _search(index: Expr, extent: Extent, reached: Expr) -> str | None:
    """Look for a position at which the read is reached and the index is outside."""
    end = expr_of(extent)
    reached = all_of([reached, *_within_lengths(_nodes_of(index, reached))])
    nodes = _nodes_of(index, end, reached)
    domains = _domains(nodes)
    own = _domains(_nodes_of(index, end, *_within_lengths(post_order(index))))
    weights = np.array([2.0**53 if domain in own else 1.0 for domain in domains])  # halve these first
    pending = [np.array([[[d.low, max(d.extent - 1, 0)] for d in domains]], float).reshape(1, -1, 2)]
    work = 0
    while pending:
        boxes = pending.pop()
        work += max(len(boxes), 256) * len(nodes)
        if work > _MAX_WORK:
            return "its guard is too intricate to verify"
        ranges = intervals(nodes, {d: (boxes[:, n, 0], boxes[:, n, 1]) for n, d in enumerate(domains)})
        (low, high), (_, possibly) = ranges[index], ranges[reached]
        boxes = boxes[np.broadcast_to((possibly == 1) & ((low < 0) | (high >= ranges[end][0])), len(boxes))]
        widths = boxes[:, :, 1] - boxes[:, :, 0]
        for point in boxes[~widths.any(axis=1)][:1]:
            where = [f"{d.name} = {point[n, 0]:.0f}" for n, d in enumerate(domains) if d in own]
            return f"for example at {', '.join(where)}" if where else "at every position"
        if len(boxes):
            halves = _halved(boxes, np.argmax(widths * weights, axis=1))
            pending += reversed(np.array_split(halves, -(-len(halves) // _BOXES_AT_ONCE)))
    return None


def _nodes_of(*roots: Expr) -> list[Expr]:
    return post_order(Op("tuple", roots, "bool"))[:-1]


def _halved(boxes: np.ndarray, along: np.ndarray) -> np.ndarray:
    rows = np.arange(len(boxes))
    middle = boxes[rows, along].sum(axis=1) // 2
    halves = np.repeat(boxes, 2, axis=0)
    halves[2 * rows, along, 1] = middle
    halves[2 * rows + 1, along, 0] = middle + 1
    return halves
