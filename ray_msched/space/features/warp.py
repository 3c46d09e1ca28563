"""What one access costs a warp: sectors of global memory, or passes through the banks of shared memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from ray_msched.ir.domain import IterDomain
from ray_msched.ir.index import Index, Scaled
from ray_msched.schedule.launch import strides_of
from ray_msched.target.gpu_kinds import WARP

SECTOR = 32
_BANKS, _WORD = 32, 4

Lanes = Mapping[IterDomain, Sequence[int]]


def first_warp(thread_loops: list[IterDomain]) -> Lanes:
    """The value of each thread loop in each lane."""
    strides = strides_of(thread_loops)
    return {loop: [lane // stride % loop.extent for lane in range(WARP)] for loop, stride in strides.items()}


def offsets(index: Index, lanes: Lanes) -> list[int]:
    """Its value in each lane, with every other loop at its start."""
    values = [index.constant] * WARP
    for atom, scale in index.terms.items():
        if isinstance(atom, IterDomain):
            term = lanes.get(atom)
        elif not isinstance(atom, Scaled):  # which only lowering makes
            term = list(map(atom.at, offsets(atom.operand, lanes)))
        if term:
            values = [value + scale * each for value, each in zip(values, term, strict=True)]
    return values


def sectors(addresses: Sequence[int], size: int) -> int:
    return len({address // SECTOR for address in addresses}) * -(-size // SECTOR)


def wavefronts(addresses: Sequence[int], size: int) -> int:
    """A bank gives one word at a time, to any number of lanes."""
    words = {address // _WORD + part for address in addresses for part in range(-(-size // _WORD))}
    return max(Counter(word % _BANKS for word in words).values())
