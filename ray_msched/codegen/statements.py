"""Typed loops over flat buffers: the form that lowering passes rewrite and emitters print."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ray_msched.codegen.values import Buffer, Conditions, Load, Node, Value, loads_in, mapped
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.index import ZERO, Index
from ray_msched.schedule.state import LoopKind


class Lanes(NamedTuple):
    """A store's vector: `width` lanes, of which the first `lane.extent` are active.

    `limits` depend on sizes, and are at least one. No more lanes than any of them are active.
    """

    lane: IterDomain
    width: int
    limits: tuple[Index, ...] = ()


class Digit(NamedTuple):
    """One of the loops that were fused into a parallel one. Only its first `used` iterations have work."""

    extent: int
    used: Index


@dataclass(frozen=True, slots=True)
class Store:
    """`buffer[index] = value`. With a combiner, every lane is folded into what is there already."""

    buffer: Buffer
    index: Index
    value: Value
    combiner: str | None = None
    lanes: Lanes | None = None


@dataclass(frozen=True, slots=True)
class For:
    """Runs from the greatest of 0 and `starts` to the least of the extent and `stops`.

    `item` is the size in bytes of a lane, for a vectorised loop. A parallel loop whose work depends on sizes
    has `digits`, outermost first.
    """

    loop: IterDomain
    kind: LoopKind
    body: Block
    item: int = 4
    starts: tuple[Index, ...] = ()
    stops: tuple[Index, ...] = ()
    digits: tuple[Digit, ...] = ()


@dataclass(frozen=True, slots=True)
class If:
    conditions: Conditions
    body: Block
    otherwise: Block = ()


@dataclass(frozen=True, slots=True)
class Allocate:
    """Buffers that live for `body`. Unless their scope is shared, each thread has its own."""

    buffers: tuple[Buffer, ...]
    body: Block


@dataclass(frozen=True, slots=True)
class Together:
    """What all the threads of a GPU's block must reach, whichever of them the loops around it keep busy.

    `fills` is the shared buffer that it writes. With `is_ahead`, its copies may end at a later wait.
    """

    body: Block
    fills: Buffer | None = None
    is_ahead: bool = False


@dataclass(frozen=True, slots=True)
class Intrinsic:
    """A call of a helper on the addresses of some elements, and then on whether `conditions` hold."""

    name: str
    constants: tuple[int, ...] = ()
    places: tuple[Load, ...] = ()
    conditions: Conditions | None = None


Statement = Store | For | If | Allocate | Together | Intrinsic
Block = tuple[Statement, ...]

TILE_KINDS = (LoopKind.UNROLLED, LoopKind.VECTORIZED)


def guarded(conditions: Conditions, body: Block, otherwise: Block = ()) -> Block:
    return (If(conditions, body, otherwise),) if conditions and (body or otherwise) else body


def walk(block: Block) -> Iterator[Statement]:
    """Every statement, outer ones first."""
    pending = list(reversed(block))
    while pending:
        statement = pending.pop()
        yield statement
        if isinstance(statement, If):
            pending.extend(reversed(statement.otherwise))
        if not isinstance(statement, Store | Intrinsic):
            pending.extend(reversed(statement.body))


def stores_in(block: Block) -> Iterator[Store]:
    return (statement for statement in walk(block) if isinstance(statement, Store))


def operations_in(block: Block) -> int:
    """At most how many loads and operations it runs, a vector's counting as one."""
    total = 0
    for statement in block:
        if isinstance(statement, Store):
            total += len(statement.value)
        elif isinstance(statement, If):
            total += max(operations_in(statement.body), operations_in(statement.otherwise))
        elif not isinstance(statement, Intrinsic):
            trips = statement.loop.extent if isinstance(statement, For) else 1
            total += trips * operations_in(statement.body)
    return total


def is_collective(block: Block) -> bool:
    return any(isinstance(statement, Together) for statement in walk(block))


def buffers_in(block: Block) -> list[Buffer]:
    """Those that it reads or writes, in the order of first use."""
    found: list[Buffer] = []
    for statement in walk(block):
        if isinstance(statement, Store):
            found += (*(load.buffer for load in loads_in(statement.value)), statement.buffer)
        elif isinstance(statement, Intrinsic):
            found += (place.buffer for place in statement.places)
    return list(dict.fromkeys(found))


def relocated(block: Block, moves: Mapping[Buffer, tuple[Buffer, Index]]) -> Block:
    """The block with each buffer of `moves` replaced by a part of another, which starts at that index."""

    def moved(node: Node) -> Node:
        if isinstance(node, Load) and node.buffer in moves:
            buffer, start = moves[node.buffer]
            return replace(node, buffer=buffer, index=node.index + start)
        return node

    def change(statement: Statement) -> Block:
        if not isinstance(statement, Store):
            return (statement,)
        buffer, start = moves.get(statement.buffer, (statement.buffer, ZERO))
        value = mapped(statement.value, moved)
        return (replace(statement, buffer=buffer, index=statement.index + start, value=value),)

    return rebuilt(block, change)


def rebuilt(block: Block, change: Callable[[Statement], Block]) -> Block:
    """The block with each statement passed through `change`, inner ones first."""
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, If):
            statement = If(
                statement.conditions, rebuilt(statement.body, change), rebuilt(statement.otherwise, change)
            )
        elif not isinstance(statement, Store | Intrinsic):
            statement = replace(statement, body=rebuilt(statement.body, change))
        result.extend(change(statement))
    return tuple(result)


def rolled_up(block: Block) -> Block:
    """Without unrolled reduction loops: for code at an edge, which takes longer to compile than to run."""

    def change(statement: Statement) -> Block:
        if isinstance(statement, For) and statement.kind is LoopKind.UNROLLED and statement.loop.is_reduction:
            return (replace(statement, kind=LoopKind.SERIAL),)
        return (statement,)

    return rebuilt(block, change)
