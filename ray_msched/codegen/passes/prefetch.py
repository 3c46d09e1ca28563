"""Rows that data picks from a large table are asked for some steps ahead, since no processor can foresee
them.
"""

from __future__ import annotations

from dataclasses import replace

from ray_msched.codegen.statements import Block, Statement, Store, rebuilt
from ray_msched.codegen.values import Apply, Load, Node, ValueBuilder
from ray_msched.ir import dtypes
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.index import ZERO
from ray_msched.target import Target

_STEPS_AHEAD = 16
_LINE = 64


def prefetch_rows(block: Block, target: Target) -> Block:
    def change(statement: Statement) -> Block:
        if not isinstance(statement, Store) or statement.lanes is None:
            return (statement,)
        return (_with_prefetches(statement, statement.lanes.lane, target),)

    return rebuilt(block, change)


def _with_prefetches(store: Store, lane: IterDomain, target: Target) -> Store:
    builder = ValueBuilder()
    result = builder.extend(store.value)
    for position, row in enumerate(store.value):
        if not isinstance(row, Load) or not row.args or row.buffer.bytes <= target.l2_bytes:
            continue
        picks = [
            node
            for node in builder.finish(builder.extend(store.value[: position + 1]))[:-1]
            if isinstance(node, Load)
        ]
        starts_line = row.index.constant * dtypes.itemsize(row.dtype) % _LINE < target.vector_bytes
        if (
            not starts_line
            or row.conditions
            or row.index.stride(lane) != 1
            or any(p.args or p.buffer.kind != "in" or lane in p.index.domains for p in picks)
        ):
            continue

        def ahead(node: Node, picks: list[Load] = picks) -> Node:
            if not isinstance(node, Load) or node not in picks:
                return node
            index = node.index + _STEPS_AHEAD
            return Load(node.buffer, index, (*node.conditions, node.buffer.count - 1 - index))

        address = builder.nodes[builder.extend(store.value[: position + 1], ahead)]
        start = builder.add(
            Load(row.buffer, row.index.substitute({lane: ZERO}), row.conditions, address.args)
        )
        result = builder.add(Apply("prefetch", (result, start), builder.nodes[result].dtype))
    return replace(store, value=builder.finish(result))
