"""A buffer that is only ever indexed by constants becomes one named variable per element or vector."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

from ray_msched.codegen.statements import Allocate, Block, Lanes, Statement, Store, rebuilt, walk
from ray_msched.codegen.values import Buffer, Load, Node, ValueBuilder
from ray_msched.ir.index import Index
from ray_msched.schedule.state import Scope
from ray_msched.schedule.tiles import MAX_ACCUMULATORS
from ray_msched.target import Target

# A variable is known by its offset in the buffer and its number of lanes.
Slot = tuple[int, int]


def promote_registers(block: Block, target: Target) -> Block:
    return rebuilt(block, _promoted)


def _promoted(statement: Statement) -> Block:
    if not isinstance(statement, Allocate) or statement.buffer.scope is not Scope.REGISTER:
        return (statement,)
    buffer = statement.buffer
    active = _active_lanes(buffer, statement.body)
    if active is None or len(active) > MAX_ACCUMULATORS:
        return (statement,)
    slots = sorted(active)
    if any(slot[0] + active[slot] > following[0] for slot, following in pairwise(slots)):
        return (statement,)
    variables = {slot: Buffer(buffer.kind, buffer.dtype, slot[1], Scope.REGISTER, True) for slot in slots}

    def rewrite(store: Statement) -> Block:
        if not isinstance(store, Store):
            return (store,)

        def variable(index: Index) -> tuple[Buffer, Index]:
            slot = _slot(index, store.lanes)
            assert slot is not None
            return variables[slot], Index(index.terms)

        def change(node: Node) -> Node:
            if isinstance(node, Load) and node.buffer is buffer:
                return Load(*variable(node.index), node.conditions)
            return node

        builder = ValueBuilder()
        result = builder.extend(store.value, change)
        if store.buffer is not buffer:
            return (replace(store, value=builder.finish(result)),)
        target, index = variable(store.index)
        slot = _slot(store.index, store.lanes)
        if store.lanes and slot and store.lanes.lane.extent < active[slot]:
            result = builder.apply("blend", result, builder.add(Load(target, index)))
        return (replace(store, buffer=target, index=index, value=builder.finish(result)),)

    body = rebuilt(statement.body, rewrite)
    for slot in reversed(slots):
        body = (Allocate(variables[slot], body),)
    return body


def _active_lanes(buffer: Buffer, body: Block) -> dict[Slot, int] | None:
    """The most lanes that are used of each slot; None if some access is to no fixed slot."""
    active: dict[Slot, int] = {}
    for store in walk(body):
        if not isinstance(store, Store):
            continue
        loads = [node for node in store.value if isinstance(node, Load) and node.buffer is buffer]
        if any(load.args or load.conditions for load in loads):
            return None
        for index in [load.index for load in loads] + [store.index] * (store.buffer is buffer):
            slot = _slot(index, store.lanes)
            if slot is None:
                return None
            used = store.lanes.lane.extent if store.lanes and index.terms else 1
            active[slot] = max(active.get(slot, 0), used)
    return active


def _slot(index: Index, lanes: Lanes | None) -> Slot | None:
    if not index.terms:
        return index.constant, 1
    return (index.constant, lanes.width) if lanes and index.terms == {lanes.lane: 1} else None
