"""Where a long float32 sum is cut into blocks, whose totals are then added in float64.

Adding n equal terms one after another loses about n / 4 units in the last place. In blocks, the error stays
that of one block, however long the sum is.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from ray_msched.codegen.statements import Block, For, Statement, rebuilt
from ray_msched.ir.domain import IterDomain
from ray_msched.schedule.definition import Access, Definition
from ray_msched.schedule.state import LoopKind

BLOCK = 64
BLOCK_OF_A_PRODUCT = 512  # as in BLAS: emptying a whole register tile more often would show in its speed


class Cut(NamedTuple):
    """A block is `steps` iterations of the reduction loop at `position`, with all that is inside it."""

    position: int
    steps: int


def find_cut(
    definition: Definition, loops: Sequence[IterDomain], kinds: Mapping[IterDomain, LoopKind]
) -> Cut | None:
    if (definition.combiner, definition.tensor.dtype) != ("sum", "float32"):
        return None
    block = BLOCK_OF_A_PRODUCT if _is_product(definition) else BLOCK
    longest = 2 * block  # a sum, or a loop within a block, is left whole up to this many terms
    # Each lane of a vector has a sum of its own.
    chained = [loop for loop in loops if loop.is_reduction and kinds[loop] is not LoopKind.VECTORIZED]
    if prod(loop.extent for loop in chained) <= longest:
        return None
    inside = 1
    for loop in reversed(chained):
        is_serial = kinds[loop] is LoopKind.SERIAL
        if loop.extent > 1 and inside * loop.extent > longest and (is_serial or inside > 1):
            return Cut(loops.index(loop), max(block // inside, 1) if is_serial else 1)
        inside *= loop.extent
    return None


def in_float64(loops: Block, definition: Definition) -> Block:
    """The loops over a tile's totals, with vectors that fit a register: gcc keeps wider ones on the stack."""
    # A product's run so seldom that unrolling them would show only in the time to compile.
    rolled = {LoopKind.UNROLLED: LoopKind.SERIAL} if _is_product(definition) else {}

    def change(each: Statement) -> Block:
        return (
            replace(each, kind=rolled.get(each.kind, each.kind), item=8) if isinstance(each, For) else each,
        )

    return rebuilt(loops, change)


def _is_product(definition: Definition) -> bool:
    """Whether it has several operands and reads every element of each more than once."""
    terms = prod(axis.extent for axis in definition.all_axes)
    return len(definition.reads) >= 2 and all(2 * _elements(read) <= terms for read in definition.reads)


def _elements(read: Access) -> int:
    """At most, for windows overlap and a group's channels share their inputs."""
    axes = {axis for index in read.indices if index for axis in index.domains}
    return min(prod(axis.extent for axis in axes), prod(read.tensor.capacity))
