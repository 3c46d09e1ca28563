"""A vectorised loop moves its operands in pieces of up to 16 bytes, and computes on them one by one."""

from __future__ import annotations

from dataclasses import replace
from math import gcd

from ray_msched.codegen.cuda.grid import Grid
from ray_msched.codegen.facts import reduced
from ray_msched.codegen.program import VECTOR_ALIGNMENT
from ray_msched.codegen.statements import (
    Allocate,
    Block,
    For,
    If,
    Intrinsic,
    Statement,
    Store,
    Together,
    guarded,
)
from ray_msched.codegen.values import Apply, Buffer, Conditions, Literal, Load, Node, Test, Value, mapped
from ray_msched.ir import dtypes
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.extremes import least_over
from ray_msched.ir.index import ZERO, Index
from ray_msched.schedule.state import LoopKind, Scope

_SMALLEST_FETCH = 4  # bytes


def move_vectors(block: Block, grid: Grid) -> Block:
    return _moved(block, is_ahead=False)


def _moved(block: Block, is_ahead: bool) -> Block:
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, For) and statement.kind is LoopKind.VECTORIZED:
            result += _vectorised(statement, is_ahead)
        elif isinstance(statement, Store):
            result += (is_ahead and _copied(statement, IterDomain(1), is_ahead)) or (statement,)
        elif isinstance(statement, If):
            result.append(
                If(
                    statement.conditions,
                    _moved(statement.body, is_ahead),
                    _moved(statement.otherwise, is_ahead),
                )
            )
        elif isinstance(statement, Intrinsic):
            result.append(statement)
        else:
            inner = statement.is_ahead if isinstance(statement, Together) else is_ahead
            result.append(replace(statement, body=_moved(statement.body, inner)))
    return tuple(result)


def _vectorised(loop: For, is_ahead: bool) -> Block:
    lane = loop.loop
    tests: Conditions = ()
    (store,) = loop.body
    while isinstance(store, If):
        tests += store.conditions
        (store,) = store.body
    assert isinstance(store, Store)
    guards = _for_all_lanes(tests, lane)
    if guards is None:
        return (replace(loop, kind=LoopKind.UNROLLED, body=_moved(loop.body, is_ahead)),)
    return guarded(guards, _copied(store, lane, is_ahead) or _through_registers(store, lane))


def _copied(store: Store, lane: IterDomain, is_ahead: bool) -> Block:
    """A store that only copies, or pads with zeros, needs no registers, and may run in the background."""
    source = _plain_source(store.value)
    conditions = _for_all_lanes(source.conditions, lane) if source else None
    if source is None or conditions is None or store.combiner:
        return ()
    place = Load(store.buffer, store.index)
    piece = min(_piece(source, lane), _piece(place, lane))
    is_inward = (source.buffer.scope, store.buffer.scope) == (Scope.GLOBAL, Scope.SHARED)
    is_fetch = is_ahead and is_inward and piece * dtypes.itemsize(source.dtype) >= _SMALLEST_FETCH
    if not piece or (piece == 1 and not is_fetch):
        return ()
    return _moves("fetch" if is_fetch else "copy", place, source, conditions, lane, piece)


def _plain_source(value: Value) -> Load | None:
    match value[-1]:
        case Load() as load:
            return load
        case Apply("where", (test, picked, otherwise)):
            match value[test], value[picked], value[otherwise]:
                case Test(tests), Load() as load, Literal(0, sign=1):
                    return replace(load, conditions=tuple(dict.fromkeys(tests + load.conditions)))
    return None


def _through_registers(store: Store, lane: IterDomain) -> Block:
    held: list[Buffer] = []
    before: list[Statement] = []

    def registers_for(place: Load) -> Load:
        held.append(Buffer("vector", place.dtype, lane.extent, Scope.REGISTER))
        return Load(held[-1], Index.of(lane))

    def change(node: Node) -> Node:
        if not isinstance(node, Load) or (piece := _piece(node, lane)) < 2:
            return node
        if (conditions := _for_all_lanes(node.conditions, lane)) is None:
            return node
        copy = registers_for(node)
        before.extend(_moves("copy", copy, node, conditions, lane, piece))
        return copy

    store = replace(store, value=mapped(store.value, change))
    after: Block = ()
    place = Load(store.buffer, store.index)
    if (piece := _piece(place, lane)) > 1 and not store.combiner:
        copy = registers_for(place)
        store = replace(store, buffer=copy.buffer, index=copy.index)
        after = _moves("copy", place, copy, (), lane, piece)
    return (Allocate(tuple(held), (*before, For(lane, LoopKind.UNROLLED, (store,)), *after)),)


def _moves(name: str, to: Load, source: Load, conditions: Conditions, lane: IterDomain, piece: int) -> Block:
    size = piece * dtypes.itemsize(source.dtype)
    return tuple(
        Intrinsic(
            name,
            (size,),
            tuple(Load(each.buffer, each.index.substitute({lane: Index.of(start)})) for each in (to, source)),
            conditions,
        )
        for start in range(0, lane.extent, piece)
    )


def _piece(place: Load, lane: IterDomain) -> int:
    """How many neighbouring lanes one aligned access to memory can serve; none for registers."""
    if place.buffer.scope is Scope.REGISTER or place.args:
        return 0
    if place.index.stride(lane) != 1:
        return 1
    start = place.index.substitute({lane: ZERO})
    most = VECTOR_ALIGNMENT // dtypes.itemsize(place.dtype)
    return gcd(most, lane.extent, start.constant, *start.terms.values())


def _for_all_lanes(conditions: Conditions, lane: IterDomain) -> Conditions | None:
    """The conditions without the lane, if each holds for all lanes or for none."""
    strictest = tuple(reduced(least_over(each, [lane])) for each in conditions)
    loosest = tuple(reduced(-least_over(-each, [lane])) for each in conditions)
    return strictest if strictest == loosest else None
