"""A reduction under a moving mask visits only the steps that some of its tile needs, and tests only at the
rim.
"""

from __future__ import annotations

from dataclasses import replace

from ray_msched.codegen.facts import Facts, reduced
from ray_msched.codegen.passes.interiors import Dropping
from ray_msched.codegen.statements import (
    TILE_KINDS,
    Block,
    For,
    If,
    Statement,
    Store,
    guarded,
    rebuilt,
    rolled_up,
)
from ray_msched.codegen.values import Conditions
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.extremes import least_over, most_over
from ray_msched.schedule.state import LoopKind
from ray_msched.target import Target


def split_masked_loops(block: Block, target: Target) -> Block:
    return rebuilt(block, _split)


def _split(loop: Statement) -> Block:
    if not isinstance(loop, For) or loop.kind is not LoopKind.SERIAL or not loop.loop.is_reduction:
        return (loop,)
    tile, guards = _one_tile(loop.body)
    # A tail's guard is the same for every tile, and a mask moves with some spatial loop.
    moving = [
        g
        for g in guards
        if g.stride(loop.loop)
        and not g.domains.isdisjoint(tile)
        and not all(d.is_reduction for d in g.domains)
    ]
    if not moving:
        return (loop,)
    body, rim = Dropping(set(moving)).block(loop.body, Facts(), {}), rolled_up(loop.body)
    for guard in moving:  # one at a time, so that each becomes a bound
        body = guarded((reduced(least_over(guard, tile)),), body, rim)
    return (replace(loop, body=guarded(tuple(reduced(most_over(guard, tile)) for guard in moving), body)),)


def _one_tile(block: Block) -> tuple[list[IterDomain], Conditions]:
    """The loops and the guards around a block's only store, if all those loops are a tile's."""
    loops: list[IterDomain] = []
    guards: Conditions = ()
    while len(block) == 1 and not isinstance(block[0], Store):
        (only,) = block
        if isinstance(only, For) and only.kind in TILE_KINDS:
            loops.append(only.loop)
        elif isinstance(only, If) and not only.otherwise:
            guards += only.conditions
        else:
            break
        block = only.body
    return (loops, guards) if len(block) == 1 and isinstance(block[0], Store) else ([], ())
