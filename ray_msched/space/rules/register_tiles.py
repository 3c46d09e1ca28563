"""The register tiles worth trying, from the width and the number of the target's vector registers."""

from __future__ import annotations

from collections.abc import Sequence

from ray_msched.schedule.tiles import MAX_VECTORS
from ray_msched.space.costs import step_cycles
from ray_msched.target import Target

_HEIGHTS_PER_WIDTH = 2
_SLOWEST_KEPT = 1.25

# For each operand: whether it differs between a tile's rows, and between its vectors.
Operands = Sequence[tuple[bool, bool]]


def register_tiles(
    target: Target, lanes: int, rows: int, columns: int, operands: Operands
) -> dict[tuple[int, int], float]:
    """Tiles of (rows, columns) for an output of that size, best first, each with a weight for sampling."""
    spare = 1 if target.has_fma else 2
    all_vectors = -(-columns // lanes)
    cycles = {}
    for vectors in range(1, min(MAX_VECTORS, all_vectors) + 1):
        by_height = {}
        for height in range(1, min(rows, target.vector_registers) + 1):
            held = vectors * operands.count((False, True)) if height > 1 else 0
            if height * vectors + held + spare <= target.vector_registers:
                by_height[height] = sum(
                    tall * wide * _cycles(r, v, operands)
                    for r, tall in _pieces(rows, height)
                    for v, wide in _pieces(all_vectors, vectors)
                )
        for height in sorted(by_height, key=by_height.__getitem__)[:_HEIGHTS_PER_WIDTH]:
            cycles[height, min(vectors * lanes, columns)] = by_height[height]
    least = min(cycles.values())
    kept = [tile for tile in sorted(cycles, key=cycles.__getitem__) if cycles[tile] <= _SLOWEST_KEPT * least]
    return {tile: round((least / cycles[tile]) ** 8, 3) for tile in kept}


def _pieces(extent: int, size: int) -> list[tuple[int, int]]:
    """The sizes of the whole tiles and of the tail, and how many there are of each."""
    return [(size, extent // size), (extent % size, int(extent % size > 0))]


def _cycles(rows: int, vectors: int, operands: Operands) -> float:
    loads = sum((rows if by_row else 1) * (vectors if by_vector else 1) for by_row, by_vector in operands)
    return step_cycles(rows * vectors * 0.5, loads, is_reduction=True)
