"""A copy of each tile without its tests, for where they all hold: away from the padding, for instance."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ray_msched.codegen.facts import Facts, reduced
from ray_msched.codegen.rewriter import Rewriter, Values
from ray_msched.codegen.statements import (
    TILE_KINDS,
    Allocate,
    Block,
    For,
    If,
    Statement,
    Store,
    guarded,
    rolled_up,
    walk,
)
from ray_msched.codegen.values import Conditions, Load, Node, conditions_in, loads_in, mapped
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.edges import straightened
from ray_msched.ir.extremes import least_over
from ray_msched.ir.index import Index
from ray_msched.schedule.state import LoopKind
from ray_msched.target import Target


def specialise_interiors(block: Block, target: Target) -> Block:
    return _Interiors().block(block, Facts(), {})


class _Interiors(Rewriter):
    def statement(self, statement: Statement, facts: Facts, values: Values) -> Block:
        if not _is_tile(statement):
            return super().statement(statement, facts, values)
        tile = Rewriter().statement(statement, facts, values)
        inner = {each.loop: each.kind for each in walk(tile) if isinstance(each, For)}
        lanes = [loop for loop, kind in inner.items() if kind is LoopKind.VECTORIZED]
        conditions: list[Index] = []
        for each in walk(tile):
            if isinstance(each, Store):
                conditions += conditions_in(each.value)
                conditions += (c for load in loads_in(each.value) for c in straightened(load.index, lanes)[1])
            elif isinstance(each, If) and isinstance(statement, Allocate):
                conditions += (
                    c for c in each.conditions if any(inner.get(d) in TILE_KINDS for d in c.domains)
                )
        worst = {condition: reduced(least_over(condition, inner)) for condition in conditions}
        hopeful = {c: test for c, test in worst.items() if facts.undecided([test]) is not None}
        tests = facts.undecided(hopeful.values())
        if not hopeful or tests is None:
            return tile
        return guarded(
            tests, Dropping(set(hopeful), lanes).block(tile, facts, {}), rolled_up(tile) if tests else ()
        )


def _is_tile(statement: Statement) -> bool:
    if isinstance(statement, Allocate):
        return statement.buffers[0].kind == "acc"
    return isinstance(statement, For) and statement.kind is LoopKind.VECTORIZED


class Dropping(Rewriter):
    """Takes out the conditions that are known to hold, and the edges along `lanes` that they rule out."""

    def __init__(self, holding: set[Index], lanes: Sequence[IterDomain] = ()) -> None:
        self.holding, self.lanes = holding, lanes

    def store(self, store: Store, facts: Facts, values: Values) -> Store:
        def change(node: Node) -> Node:
            if isinstance(node, Load):
                index, needed = straightened(node.index, self.lanes)
                return replace(node, index=index) if needed and self.holding.issuperset(needed) else node
            return node

        return super().store(replace(store, value=mapped(store.value, change)), facts, values)

    def conditions(self, conditions: Conditions, facts: Facts, values: Values) -> Conditions | None:
        return super().conditions(tuple(c for c in conditions if c not in self.holding), facts, values)
