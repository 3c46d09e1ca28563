"""A buffer that is only ever indexed by constants becomes one named variable per element or vector."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

from ray_msched.codegen.statements import (
    Allocate,
    Block,
    For,
    Lanes,
    Statement,
    Store,
    rebuilt,
    stores_in,
    walk,
)
from ray_msched.codegen.values import Buffer, Load, Node, ValueBuilder, loads_in
from ray_msched.ir.index import Index
from ray_msched.schedule.state import Scope
from ray_msched.schedule.tiles import MAX_ACCUMULATORS
from ray_msched.target import Target

# A variable is known by its offset in the buffer and its number of lanes.
Slot = tuple[int, int]


def promote_registers(block: Block, target: Target) -> Block:
    return rebuilt(block, _promoted)


def _promoted(statement: Statement) -> Block:
    if not isinstance(statement, Allocate) or not (active := _active_lanes(statement)):
        return (statement,)
    variables = {
        buffer: {
            slot: Buffer(buffer.kind, buffer.dtype, slot[1], Scope.REGISTER, True) for slot in sorted(slots)
        }
        for buffer, slots in active.items()
    }

    uneven = _unevenly_limited(statement)

    def rewrite(store: Statement) -> Block:
        if not isinstance(store, Store):
            return (store,)

        def variable(buffer: Buffer, index: Index) -> tuple[Buffer, Index]:
            slot = _slot(index, store.lanes)
            assert slot is not None
            return variables[buffer][slot], Index(index.terms)

        def change(node: Node) -> Node:
            if isinstance(node, Load) and node.buffer in variables:
                return Load(*variable(node.buffer, node.index))
            return node

        builder = ValueBuilder()
        result = builder.extend(store.value, change)
        if store.buffer not in variables:
            return (replace(store, value=builder.finish(result)),)
        target, index = variable(store.buffer, store.index)
        slot = _slot(store.index, store.lanes)
        is_partial = store.lanes and store.lanes.limits and (store.buffer, slot) in uneven
        if is_partial or (store.lanes and slot and store.lanes.lane.extent < active[store.buffer][slot]):
            result = builder.apply("blend", result, builder.add(Load(target, index)))
        return (replace(store, buffer=target, index=index, value=builder.finish(result)),)

    buffers: list[Buffer] = []
    for buffer in statement.buffers:
        buffers += variables[buffer].values() if buffer in variables else [buffer]
    return (Allocate(tuple(buffers), rebuilt(statement.body, rewrite)),)


def _unevenly_limited(allocate: Allocate) -> set[tuple[Buffer, Slot | None]]:
    """The slots in which a lane that one store leaves out may hold what another wrote."""
    inner = {each.loop for each in walk(allocate.body) if isinstance(each, For)}
    limits: dict[tuple[Buffer, Slot | None], tuple[Index, ...]] = {}
    uneven = set()
    for store in stores_in(allocate.body):
        if store.lanes:
            key, own = (store.buffer, _slot(store.index, store.lanes)), store.lanes.limits
            if limits.setdefault(key, own) != own or any(not each.domains.isdisjoint(inner) for each in own):
                uneven.add(key)
    return uneven


def _active_lanes(allocate: Allocate) -> dict[Buffer, dict[Slot, int]]:
    """For each buffer that is accessed in fixed, separate slots, the most lanes that are used of each."""
    active: dict[Buffer, dict[Slot, int]] = {b: {} for b in allocate.buffers if b.scope is Scope.REGISTER}
    for store in stores_in(allocate.body) if active else ():
        for access in (*loads_in(store.value), Load(store.buffer, store.index)):
            if access.buffer not in active:
                continue
            slots, slot = active[access.buffer], _slot(access.index, store.lanes)
            if slot is None or access.args or access.conditions:
                del active[access.buffer]
            else:
                used = store.lanes.lane.extent if store.lanes and access.index.terms else 1
                slots[slot] = max(slots.get(slot, 0), used)
    return {
        buffer: slots
        for buffer, slots in active.items()
        if len(slots) <= MAX_ACCUMULATORS
        and all(slot[0] + slots[slot] <= following[0] for slot, following in pairwise(sorted(slots)))
    }


def _slot(index: Index, lanes: Lanes | None) -> Slot | None:
    if not index.terms:
        return index.constant, 1
    return (index.constant, lanes.width) if lanes and index.terms == {lanes.lane: 1} else None
