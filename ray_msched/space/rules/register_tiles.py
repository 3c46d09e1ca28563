"""The register tiles worth trying, from the width and the number of the target's vector registers."""

from __future__ import annotations

from ray_msched.schedule.tiles import MAX_VECTORS
from ray_msched.space.costs import step_cycles
from ray_msched.target import Target

_KEPT = 8


def register_tiles(
    target: Target, lanes: int, rows: int, columns: int, shares_vectors: bool
) -> dict[tuple[int, int], float]:
    """Tiles of (rows, columns) for an output of that size, best first, each with a weight for sampling.

    With `shares_vectors`, all rows of a tile use the same vectors of one operand.
    """
    spare = 1 if target.has_fma else 2
    all_vectors = -(-columns // lanes)
    cycles = {}
    for vectors in range(1, min(MAX_VECTORS, all_vectors) + 1):
        for height in range(1, min(rows, target.vector_registers) + 1):
            held = vectors if shares_vectors and height > 1 else 0
            if height * vectors + held + spare <= target.vector_registers:
                cycles[height, min(vectors * lanes, columns)] = sum(
                    tall * wide * _cycles(r, v, shares_vectors)
                    for r, tall in _pieces(rows, height)
                    for v, wide in _pieces(all_vectors, vectors)
                )
    best = sorted(cycles, key=cycles.__getitem__)[:_KEPT]
    return {tile: round((cycles[best[0]] / cycles[tile]) ** 4, 3) + 0.01 for tile in best}


def _pieces(extent: int, size: int) -> list[tuple[int, int]]:
    """The sizes of the whole tiles and of the tail, and how many there are of each."""
    return [(size, extent // size), (extent % size, int(extent % size > 0))]


def _cycles(rows: int, vectors: int, shares_vectors: bool) -> float:
    loads = rows + vectors if shares_vectors else rows * vectors + 1
    return step_cycles(rows * vectors * 0.5, loads, is_reduction=True)
