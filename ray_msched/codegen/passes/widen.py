"""Bits are picked out of narrow integers after they are widened, where that gives the same values.

A few bytes fill only a part of a vector, and x86 has no shift for them. Two nibbles also share one widening.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ray_msched.codegen.statements import Block, Statement, Store, rebuilt
from ray_msched.codegen.values import Apply, Literal, Node, ValueBuilder
from ray_msched.ir import dtypes
from ray_msched.target import Target

_KEEP_THEIR_VALUES = ("and", "or", "xor", "shr", "maximum", "minimum", "where")


def widen_early(block: Block, target: Target) -> Block:
    def change(statement: Statement) -> Block:
        is_vector = isinstance(statement, Store) and statement.lanes is not None
        return (_widened(statement),) if is_vector and isinstance(statement, Store) else (statement,)

    return rebuilt(block, change)


def _widened(store: Store) -> Store:
    if not any(_widens_bytes(node, store.value) for node in store.value):
        return store
    builder = ValueBuilder()

    def in_int32(position: int) -> int:
        node = builder.nodes[position]
        if isinstance(node, Literal):
            return builder.add(Literal(node.value, "int32"))
        if isinstance(node, Apply) and node.op in _KEEP_THEIR_VALUES:
            args = (arg if builder.nodes[arg].dtype == "bool" else in_int32(arg) for arg in node.args)
            return builder.apply(node.op, *args, dtype="int32")
        return builder.apply("cast", position, dtype="int32")

    def change(node: Node) -> Node:
        if not isinstance(node, Apply) or not _widens_bytes(node, builder.nodes):
            return node
        return Apply("cast", (in_int32(node.args[0]),), node.dtype)

    return replace(store, value=builder.finish(builder.extend(store.value, change)))


def _widens_bytes(node: Node, nodes: Sequence[Node]) -> bool:
    if not isinstance(node, Apply) or node.op != "cast" or dtypes.itemsize(node.dtype) != 4:
        return False
    source = nodes[node.args[0]]
    return source.dtype in ("int8", "uint8") and isinstance(source, Apply) and source.op in _KEEP_THEIR_VALUES
