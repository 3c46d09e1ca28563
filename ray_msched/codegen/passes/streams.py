"""A product's large operand is asked for before it is needed, since a model's weights come from memory.

What is read once is asked for a little way ahead. A panel that many register tiles read is asked for while
the panel before it is at work, a line at a time, so that waiting for memory and arithmetic overlap.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from ray_msched.codegen.statements import Allocate, Block, For, If, Intrinsic, Store
from ray_msched.codegen.values import Buffer, Load, loads_in
from ray_msched.ir import dtypes
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.index import ZERO, Index, flatten
from ray_msched.target import Target

_LINE, _AHEAD, _WIDEST_STEP = 64, 1536, 512  # bytes
_LEAST_BUFFER, _LEAST_PANEL = 96 << 10, 4 << 10
_MANY_READERS = 4
_FRACTION = 64  # a panel's step is a multiple of one in so many elements

Loops = tuple[For, ...]


class _Read(NamedTuple):
    """A whole vector of a large operand, by its first element."""

    buffer: Buffer
    start: Index
    lanes: int


def prefetch_streams(block: Block, target: Target, stored: Collection[Buffer]) -> Block:
    """`stored` are the buffers that were written before this call."""
    nests = list(_innermost(block, ()))
    tiles = [loops for loops in nests if _is_tile(loops[-1])]
    hints: dict[int, list[Load]] = defaultdict(list)  # by the loop's id, since versions may be equal
    for loops in nests if tiles else ():
        by_buffer = defaultdict(list)
        for read in _reads(loops[-1]):
            if read.buffer in stored:
                by_buffer[read.buffer].append(read)
        for reads in by_buffer.values():
            hints[id(loops[-1])] += _just_ahead(reads, loops)
            for tile in [loops] if _is_tile(loops[-1]) else tiles:
                if found := _next_panel(reads, loops, tile, target):
                    hints[id(found[0])].append(found[1])
    return _with_hints(block, hints) if any(hints.values()) else block


def _innermost(block: Block, around: Loops) -> Iterator[Loops]:
    for statement in block:
        if isinstance(statement, For):
            yield from list(_innermost(statement.body, (*around, statement))) or [(*around, statement)]
        elif isinstance(statement, If | Allocate):
            yield from _innermost(statement.body + getattr(statement, "otherwise", ()), around)


def _is_tile(loop: For) -> bool:
    stores = (each for each in loop.body if isinstance(each, Store) and each.lanes)
    return loop.loop.is_reduction and any(each.buffer.is_variable for each in stores)


def _reads(loop: For) -> Iterator[_Read]:
    for store in loop.body:
        if isinstance(store, Store) and store.lanes:
            lane = store.lanes.lane
            for load in loads_in(store.value):
                buffer = load.buffer
                is_large = buffer.bytes >= _LEAST_BUFFER and not buffer.length
                if is_large and not load.args and load.index.stride(lane) == 1:
                    yield _Read(buffer, load.index.substitute({lane: ZERO}), lane.extent)


def _just_ahead(reads: Sequence[_Read], loops: Loops) -> list[Load]:
    buffer, first, _ = reads[0]
    item, step = dtypes.itemsize(buffer.dtype), first.stride(loops[-1].loop) or 0
    repeats = prod(_sharing(first, each.loop) for each in loops)
    run = step  # through the reduction's loops, for as long as each goes on where the one inside it ends
    for each in reversed(loops):
        if not each.loop.is_reduction or first.stride(each.loop) != run:
            break
        run *= each.loop.extent
    if not 0 < step * item <= _WIDEST_STEP or repeats >= _MANY_READERS or run * item < _AHEAD:
        return []
    lines = {(each.start - each.start.constant, each.start.constant * item // _LINE) for each in reads}
    ordered = sorted(lines, key=repr)
    return [Load(buffer, start + (line * _LINE + _AHEAD) // item) for start, line in ordered]


def _next_panel(reads: Sequence[_Read], loops: Loops, tile: Loops, target: Target) -> tuple[For, Load] | None:
    """One of the tile's loops, and what to ask for in each of its steps. `loops` are around the reads."""
    buffer, index, _ = reads[-1]
    item, read_once = dtypes.itemsize(buffer.dtype), sum(each.lanes for each in set(reads))
    shared = [depth for depth, (a, b) in enumerate(zip(loops, tile, strict=False)) if a is b]
    for depth in reversed(shared):
        outer, inner = (
            loops[depth].loop,
            [each.loop for each in loops[depth + 1 :] if each.loop in index.domains],
        )
        strides = [index.stride(each) or 0 for each in inner]
        if outer not in index.domains or not inner or min(strides) <= 0:
            continue
        span = read_once + sum(
            stride * (each.extent - 1) for stride, each in zip(strides, inner, strict=True)
        )
        is_dense = 2 * read_once * prod(each.extent for each in inner) >= span
        run = _sharing(index, outer)
        counted = _enough_steps(tile[depth + 1 :], span * item // _LINE // run)
        if counted and is_dense and _LEAST_PANEL <= span * item <= target.l2_bytes:
            extents = [run, *(each.loop.extent for each in counted)]
            steps = flatten([Index.of(outer) % run, *(Index.of(each.loop) for each in counted)], extents)
            start = index.substitute({**dict.fromkeys(inner, ZERO), outer: Index.of(outer) + run})
            return counted[-1], Load(
                buffer, start + steps * -(-span * _FRACTION // prod(extents)) // _FRACTION
            )
    return None


def _sharing(index: Index, loop: IterDomain) -> int:
    """How many of a loop's iterations in a row read the same. It may be several loops, fused."""
    origin = dict.fromkeys((*index.domains, *index.sizes), 0)
    moved = (n for n in range(1, loop.extent) if index.at(origin | {loop: n}) != index.at(origin))
    return next(moved, loop.extent) if loop in index.domains else loop.extent


def _enough_steps(loops: Loops, lines: int) -> Loops:
    """The fewest outer ones that take a step for each line."""
    counts = range(1, len(loops) + 1)
    return next((loops[:n] for n in counts if prod(each.loop.extent for each in loops[:n]) >= lines), ())


def _with_hints(block: Block, hints: dict[int, list[Load]]) -> Block:
    result = []
    for statement in block:
        own = tuple(
            Intrinsic("prefetch", places=(each,)) for each in dict.fromkeys(hints.get(id(statement), ()))
        )
        if isinstance(statement, If):
            statement = replace(statement, otherwise=_with_hints(statement.otherwise, hints))
        if not isinstance(statement, Store | Intrinsic):
            statement = replace(statement, body=own + _with_hints(statement.body, hints))
        result.append(statement)
    return tuple(result)
