"""Separate code for the tiles at an edge, so that no test is left inside any tile."""

from __future__ import annotations

from dataclasses import replace

from ray_msched.codegen.facts import Facts, reduced
from ray_msched.codegen.rewriter import Rewriter, Values
from ray_msched.codegen.statements import TILE_KINDS, Block, For, If, Store, guarded, rolled_up, walk
from ray_msched.codegen.values import negated
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.index import Index
from ray_msched.target import Target

_MAX_CUTS = 3  # per guard; more means that its tiles start anywhere, and the guard stays
_MAX_VERSIONS = 12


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


def _next_cut(body: Block, facts: Facts) -> Index | None:
    """An undecided test on outer loops that settles a guard for some elements of a tile."""
    statements = list(walk(body))
    inner = {each.loop: each.kind for each in statements if isinstance(each, For)}
    for guard in dict.fromkeys(c for each in statements if isinstance(each, If) for c in each.conditions):
        tile = {
            atom: coefficient
            for atom, coefficient in guard.terms.items()
            if isinstance(atom, IterDomain) and inner.get(atom) in TILE_KINDS
        }
        base = guard - Index(dict(tile.items()))
        if not tile or not base.terms or not base.domains.isdisjoint(inner):
            continue
        offsets = {0}
        for loop, coefficient in tile.items():
            offsets = {offset + coefficient * step for offset in offsets for step in range(loop.extent)}
        cuts = dict.fromkeys(reduced(base + offset) for offset in sorted(offsets))
        open_cuts = [cut for cut in cuts if facts.undecided([cut])]
        if 0 < len(open_cuts) <= _MAX_CUTS:
            return open_cuts[0]
    return None
