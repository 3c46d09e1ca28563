"""Checks on a nest between lowering passes, so that a fault is reported with the pass that made it.

They run when RAY_MSCHED_VERIFY is set, as it is in the tests and the fuzzer.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from ray_msched.codegen.statements import Allocate, Block, For, If, Intrinsic, Store
from ray_msched.codegen.values import Apply, Buffer, IndexValue, Load, Test
from ray_msched.ir.domain import IterDomain, SizeDomain
from ray_msched.ir.index import Index

SWITCH = "RAY_MSCHED_VERIFY"

_Context = TypeVar("_Context")
_Point = Mapping[IterDomain, int]

# Bounds are checked where every loop is at its start, in its middle, and at its end. Real iterations raise no
# false alarm, as a proof that fails would, and the last one shows a lost guard of a tail.
_WAYS_THROUGH = (0.0, 0.5, 1.0)
_OF_ONE_TYPE = ("add", "sub", "mul", "maximum", "minimum", "and", "or", "blend")


class BrokenProgram(AssertionError):
    """A fault in lowering, never in the user's schedule."""


def run_passes(
    body: Block, passes: Sequence[Callable[[Block, _Context], Block]], context: _Context, around: Around
) -> Block:
    is_on = bool(os.environ.get(SWITCH))
    if is_on:
        _verify(body, around, "building the nest")
    for rewrite in passes:
        before, body = body, rewrite(body, context)
        if is_on and body != before:
            _verify(body, around, rewrite.__name__)
    return body


@dataclass(frozen=True)
class Around:
    """What a block may use without defining it."""

    readable: frozenset[Buffer]
    writable: frozenset[Buffer]
    sizes: tuple[SizeDomain, ...] = ()
    loops: tuple[IterDomain, ...] = ()
    bound: Mapping[IterDomain, Index] = field(default_factory=dict)
    """The value of each loop that is bound to a GPU's blocks or threads."""


def _verify(body: Block, around: Around, after: str) -> None:
    points = {way: {loop: _along(way, 0, loop.extent) for loop in around.loops} for way in _WAYS_THROUGH}
    for way, point in points.items():  # where the loops end, the sizes are in their middle
        point |= {size: _along((way + 1) % 1.5, size.low, size.extent) for size in around.sizes}
    try:
        _check_block(body, around, points)
    except BrokenProgram as fault:
        raise BrokenProgram(f"after {after}: {fault}") from None


def _check_block(block: Block, around: Around, points: Mapping[float, _Point]) -> None:
    """`points` are the sampled iterations that reach the block."""
    for statement in block:
        if isinstance(statement, Store):
            _check_store(statement, around, points)
        elif isinstance(statement, Intrinsic):
            for place in statement.places:
                _check_access(replace(place, conditions=statement.conditions or ()), around, points)
        elif isinstance(statement, For):
            _check_block(statement.body, *_entered(statement, around, points))
        elif isinstance(statement, If):
            _check_loops(statement.conditions, around)
            taken = {way: point for way, point in points.items() if _hold(statement.conditions, point)}
            _check_block(statement.body, around, taken)
            _check_block(statement.otherwise, around, {w: p for w, p in points.items() if w not in taken})
        elif isinstance(statement, Allocate):
            own = frozenset(statement.buffers)
            _require(own.isdisjoint(around.readable), "a buffer is allocated inside its own scope")
            inside = replace(around, readable=around.readable | own, writable=around.writable | own)
            _check_block(statement.body, inside, points)
        else:
            _check_block(statement.body, around, points)


def _entered(
    loop: For, around: Around, points: Mapping[float, _Point]
) -> tuple[Around, Mapping[float, _Point]]:
    _check_loops((*loop.starts, *loop.stops), around)
    inside = {}
    for way, point in points.items():
        start = max([0, *(each.at(point) for each in loop.starts)])
        stop = min([loop.loop.extent, *(each.at(point) for each in loop.stops)])
        if loop.loop in around.bound:
            inside[way] = {**point, loop.loop: around.bound[loop.loop].at(point)}
        elif start < stop:
            inside[way] = {**point, loop.loop: _along(way, start, stop)}
    return replace(around, loops=(*around.loops, loop.loop)), inside


def _check_store(store: Store, around: Around, points: Mapping[float, _Point]) -> None:
    if store.lanes:
        lane = store.lanes.lane
        _require(lane.extent <= store.lanes.width, "a vector has more active lanes than lanes")
        is_one_place = lane not in store.index.domains and lane.extent > 1
        _require(bool(store.combiner) or not is_one_place, "the lanes of a vector are stored in one place")
        around = replace(around, loops=(*around.loops, lane))
        points = {
            way: {
                **point,
                lane: _along(way, 0, min([lane.extent, *(n.at(point) for n in store.lanes.limits)])),
            }
            for way, point in points.items()
        }
    for position, node in enumerate(store.value):
        _require(all(0 <= arg < position for arg in node.args), "a value is used before it is computed")
        if isinstance(node, Load):
            _check_access(node, around, points)
        elif isinstance(node, IndexValue | Test):
            _check_loops(node.conditions if isinstance(node, Test) else [node.index], around)
        elif isinstance(node, Apply) and node.op in _OF_ONE_TYPE:
            types = {node.dtype, *(store.value[arg].dtype for arg in node.args)}
            _require(len(types) == 1, "{} mixes the types {}", node.op, types)
    _check_access(Load(store.buffer, store.index), around, points)
    _require(store.buffer in around.writable, "a nest writes to another's {} buffer", store.buffer.kind)
    stored = store.value[-1].dtype
    _require(stored == store.buffer.dtype, "a {} is stored in a buffer of {}", stored, store.buffer.dtype)


def _check_access(place: Load, around: Around, points: Mapping[float, _Point]) -> None:
    buffer = place.buffer
    _require(buffer in around.readable, "a {} buffer is used outside its scope", buffer.kind)
    _check_loops((place.index, *place.conditions), around)
    for point in points.values():
        at, size = place.index.at(point), buffer.count.at(point)
        if not 0 <= at < size and _hold(place.conditions, point):
            raise BrokenProgram(f"{buffer.kind}[{place.index}] reaches {at}, and its size is {size}")


def _check_loops(indices: Iterable[Index], around: Around) -> None:
    for index in indices:
        _require(index.domains.issubset(around.loops), "{} uses a loop that is not around it", index)


def _require(holds: bool, fault: str, *details: object) -> None:
    if not holds:
        raise BrokenProgram(fault.format(*details))


def _along(way: float, start: int, stop: int) -> int:
    return start + int(way * (stop - 1 - start))


def _hold(conditions: Iterable[Index], point: _Point) -> bool:
    return all(condition.at(point) >= 0 for condition in conditions)
