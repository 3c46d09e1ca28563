"""What keeps a tile from being the same straight code everywhere: divided indices, and tests."""

from __future__ import annotations

from collections.abc import Sequence

from ray_msched.schedule.definition import Definition
from ray_msched.space.features.summary import Summary
from ray_msched.space.features.tile import Tile
from ray_msched.space.features.traffic import Steps


def divided_reads(summary: Summary, axes: Sequence[Steps], tile: Tile) -> tuple[int, int]:
    """The reads whose `//` may change within a vector, and those where it may within the tile."""
    lanes = rows = 0
    for operand in summary.operands[1:]:
        for axis, _, _, divisor in operand.terms:
            if divisor > 1:
                across, down = _spans(axes[axis], tile)
                lanes += divisor % min(across, tile.lanes) != 0
                rows += divisor % (across * down) != 0
    return lanes, rows


def tests_in_tile(definition: Definition, axes: Sequence[Steps], tile: Tile) -> tuple[int, int, float]:
    """The conditions on a step that differ among lanes and among rows, and the share of tiles at an edge."""
    conditions, lanes, rows, inside = definition.guarded_term[0], 0, 0, 1.0
    for axis, steps in zip(definition.all_axes, axes, strict=True) if conditions else ():
        if not axis.is_reduction and (count := sum(axis in each.domains for each in conditions)):
            across, down = _spans(steps, tile)
            lanes += count * (across > 1)
            rows += count * (down > 1)
            inside *= max(1 - count * across * down / axis.extent, 0)
    return lanes, rows, 1 - inside


def _spans(steps: Steps, tile: Tile) -> tuple[int, int]:
    """How many values an axis takes along the tile's vectors, and along its rows."""
    across = down = 1
    for loop, step in steps:
        if loop is tile.vector:
            across = max(round(tile.width * min(step, 1)), 1)
        elif loop in tile.unrolled:
            down *= loop.extent
    return across, down
