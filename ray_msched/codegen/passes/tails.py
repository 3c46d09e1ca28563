"""Separate code for the tiles at an edge, so that no test is left inside any tile."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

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
from ray_msched.codegen.values import negated
from ray_msched.ir.index import Index
from ray_msched.schedule.state import LoopKind
from ray_msched.target import Target

_MAX_CUTS = 3  # per guard; more means that its tiles start anywhere, and the guard stays
_MAX_VERSIONS = 12
_MAX_SIZED_GUARDS = 4
_MAX_ROWS, _MANY_TILES = 16, 48


def specialise_tails(block: Block, target: Target) -> Block:
    return _Tails(_MAX_VERSIONS).block(block, Facts(), {})


class _Tails(Rewriter):
    def __init__(self, versions: int) -> None:
        self.versions = versions

    def store(self, store: Store, facts: Facts, values: Values) -> Store:
        return store

    def loop(self, loop: For, facts: Facts, values: Values) -> Block:
        if loop.kind in TILE_KINDS:
            return super().loop(loop, facts, values)
        body = self._versioned(loop.body, facts)
        return (replace(loop, body=body),) if body else ()

    def _versioned(self, body: Block, facts: Facts) -> Block:
        if len(body) == 1 and isinstance(body[0], If) and not body[0].otherwise:
            conditions = facts.undecided(body[0].conditions)
            if conditions is None:
                return ()
            return guarded(conditions, self._versioned(body[0].body, facts.assuming(conditions)))
        cut = _next_cut(body, facts) if self.versions > 1 else None
        if cut is None:
            return self.block(body, facts, {})
        inner = _Tails(self.versions // 2 + self.versions % 2)
        whole = inner._versioned(body, facts.assuming([cut]))
        return guarded((cut,), whole, inner._versioned(rolled_up(body), facts.assuming([negated(cut)])))


def specialise_sized_tails(block: Block, target: Target) -> Block:
    """A size may end anywhere in a tile. So the whole tile gets a version, and so may each part of one."""
    has_sizes = any(test.sizes for each in walk(block) if isinstance(each, If) for test in each.conditions)
    return _SizedTails(target.vector_bytes).block(block, Facts(), {}) if has_sizes else block


@dataclass(frozen=True)
class _SizedTails(Rewriter):
    vector_bytes: int
    settled: frozenset[Index] = frozenset()
    """The guards that the code around has versions for."""
    is_tail: bool = False

    def store(self, store: Store, facts: Facts, values: Values) -> Store:
        return store

    def statement(self, statement: Statement, facts: Facts, values: Values) -> Block:
        accumulates = isinstance(statement, Allocate) and statement.buffers[0].kind == "acc"
        is_tile = accumulates or (isinstance(statement, For) and statement.kind in TILE_KINDS)
        guards = _tile_guards((statement,)) if is_tile and len(self.settled) < _MAX_SIZED_GUARDS else ()
        tail = next((each for each in guards if each.guard.sizes and each.guard not in self.settled), None)
        if tail is None:
            return super().statement(statement, facts, values)
        offsets = sorted(tail.offsets)
        cuts = offsets[:1] + (self._parts(tail, offsets) if accumulates and not self.is_tail else [])
        inner = replace(self, settled=self.settled | {tail.guard})
        return inner._chain([reduced(tail.base + cut) for cut in cuts], (statement,), facts)

    def _parts(self, tail: _TileGuard, offsets: list[int]) -> list[int]:
        """A cut for each number of vectors; and of rows, unless a tail is little of the work."""
        if len(tail.tile) > 1 or (loop := tail.tile[0]).loop.is_reduction:
            return []
        if loop.kind is LoopKind.VECTORIZED:
            return offsets[:: -(self.vector_bytes // loop.item)][:0:-1]
        return (
            offsets[1:-1]
            if tail.base.bounds()[1] < _MANY_TILES * len(offsets) <= _MANY_TILES * _MAX_ROWS
            else []
        )

    def _chain(self, cuts: list[Index], body: Block, facts: Facts) -> Block:
        if (tests := facts.undecided(cuts[:1])) == ():
            return self.block(body, facts, {})
        rest = replace(self, is_tail=True)._chain(cuts[1:], rolled_up(body), facts.denying(tests or ()))
        return guarded(tests, self.block(body, facts.assuming(tests), {}), rest) if tests else rest


class _TileGuard(NamedTuple):
    """A guard that is `base`, which no inner loop changes, plus one of `offsets` within a tile."""

    guard: Index
    base: Index
    tile: list[For]

    @property
    def offsets(self) -> set[int]:
        offsets = {0}
        for each in self.tile:
            coefficient = self.guard.terms[each.loop]
            offsets = {offset + coefficient * step for offset in offsets for step in range(each.loop.extent)}
        return offsets


def _tile_guards(body: Block) -> Iterator[_TileGuard]:
    statements = list(walk(body))
    inner = {each.loop: each for each in statements if isinstance(each, For)}
    for guard in dict.fromkeys(c for each in statements if isinstance(each, If) for c in each.conditions):
        tile = [loop for loop in inner.values() if loop.kind in TILE_KINDS and loop.loop in guard.terms]
        base = guard - Index({each.loop: guard.terms[each.loop] for each in tile})
        if tile and base.terms and base.domains.isdisjoint(inner):
            yield _TileGuard(guard, base, tile)


def _next_cut(body: Block, facts: Facts) -> Index | None:
    """An undecided test on outer loops that settles a guard for some elements of a tile."""
    for each in _tile_guards(body):
        cuts = (
            {}
            if each.guard.sizes
            else dict.fromkeys(reduced(each.base + offset) for offset in sorted(each.offsets))
        )
        open_cuts = [cut for cut in cuts if facts.undecided([cut])]
        if 0 < len(open_cuts) <= _MAX_CUTS:
            return open_cuts[0]
    return None
