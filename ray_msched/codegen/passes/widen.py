"""Bits are picked out of narrow integers after they are widened, where that gives the same values.

A few bytes fill only a part of a vector, and x86 has no shift for them. Two nibbles also share one widening.
A vector of 16 floats is a table of all that a nibble can be, so one shuffle masks, converts and centres it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ray_msched.codegen.statements import Block, Statement, Store, rebuilt
from ray_msched.codegen.values import Apply, Literal, Node, ValueBuilder
from ray_msched.ir import dtypes
from ray_msched.target import Target

_KEEP_THEIR_VALUES = ("and", "or", "xor", "shr", "maximum", "minimum", "where")
_NIBBLES = 16


def widen_early(block: Block, target: Target) -> Block:
    def change(statement: Statement) -> Block:
        if not isinstance(statement, Store) or statement.lanes is None:
            return (statement,)
        widened = _widened(statement)
        has_table = widened is not statement and statement.lanes.width == _NIBBLES == target.vector_bytes // 4
        return (_looked_up(widened) if has_table else widened,)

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


def _looked_up(store: Store) -> Store:
    builder = ValueBuilder()

    def parts(position: int, op: str) -> tuple[int, Any] | None:
        """The operands of that operation, if the second is a number."""
        node = builder.nodes[position]
        if (
            isinstance(node, Apply)
            and node.op == op
            and isinstance(last := builder.nodes[node.args[-1]], Literal)
        ):
            return node.args[0], last.value
        return None

    def change(node: Node) -> Node:
        if not isinstance(node, Apply) or node.dtype != "float32":
            return node
        if node.op == "cast" and builder.nodes[node.args[0]].dtype == "int32":
            masked = parts(node.args[0], "and")
            if masked and masked[1] == _NIBBLES - 1:
                return Apply("nibble", (masked[0], builder.add(Literal(0, "int32"))), "float32")
            shifted = parts(node.args[0], "shr")
            source = builder.nodes[shifted[0]] if shifted and shifted[1] == 4 else None
            if (
                isinstance(source, Apply)
                and source.op == "cast"
                and builder.nodes[source.args[0]].dtype == "uint8"
            ):
                return Apply("nibble", (node.args[0], builder.add(Literal(0, "int32"))), "float32")
        elif node.op == "sub" and (nibble := parts(node.args[0], "nibble")):
            centre = builder.nodes[node.args[1]]
            if isinstance(centre, Literal) and centre.value in range(_NIBBLES) and not nibble[1]:
                return Apply(
                    "nibble", (nibble[0], builder.add(Literal(int(centre.value), "int32"))), "float32"
                )
        return node

    return replace(store, value=builder.finish(builder.extend(store.value, change)))


def _widens_bytes(node: Node, nodes: Sequence[Node]) -> bool:
    if not isinstance(node, Apply) or node.op != "cast" or dtypes.itemsize(node.dtype) != 4:
        return False
    source = nodes[node.args[0]]
    return source.dtype in ("int8", "uint8") and isinstance(source, Apply) and source.op in _KEEP_THEIR_VALUES
