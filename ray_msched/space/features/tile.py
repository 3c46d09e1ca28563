"""The straight-line code at the bottom of a store's nest, and the cycles that the core spends on it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ray_msched.ir.domain import IterDomain, Merge, Split
from ray_msched.schedule.state import LoopKind, Stage
from ray_msched.schedule.tiles import accumulator_start, strip_width
from ray_msched.space import costs
from ray_msched.space.features.summary import Summary
from ray_msched.space.features.traffic import Footprint
from ray_msched.space.patterns import volume


class Tile:
    """`rows` by `vectors` statements, repeated for `steps` unrolled steps of the reduction.

    `loops` is the whole nest, innermost first, without loops of one iteration.
    """

    def __init__(
        self,
        stage: Stage,
        loops: Sequence[IterDomain],
        kinds: Mapping[IterDomain, LoopKind],
        lanes: int,
        summary: Summary,
        footprints: Sequence[Footprint],
    ) -> None:
        self.lanes, self.summary, self.is_reduction = lanes, summary, stage.is_reduction
        self.vector = vector = loops[0] if loops and kinds.get(loops[0]) is LoopKind.VECTORIZED else None
        self.width = strip_width(vector, lanes) if vector else 1
        self.vectors = -(-self.width // lanes)
        self.inner_extent = vector.extent / self.width if vector else 1.0  # of the innermost serial loop
        self.rows = self.steps = 1
        self.serial: IterDomain | None = None
        self.unrolled: list[IterDomain] = []
        unrolled = self.unrolled
        for loop in loops[1:] if vector else loops:
            if self.inner_extent > 1:
                break
            if kinds.get(loop) is not LoopKind.UNROLLED:
                self.serial, self.inner_extent = loop, loop.extent
                break
            unrolled.append(loop)
            if loop.is_reduction:
                self.steps *= loop.extent
            else:
                self.rows *= loop.extent

        # How many steps the accumulators last, and whether they start from earlier results.
        start = accumulator_start(stage.loops, kinds, lanes) if self.is_reduction else None
        self.length = (
            0 if start is None else volume([each for each in stage.loops[start:] if each.is_reduction])
        )
        self.is_resumed = any(loop.is_reduction and loop.extent > 1 for loop in stage.loops[: start or 0])

        self.loads = self.gathers = self.held = self.misaligned = 0.0
        for operand, footprint in zip(summary.operands[1:], footprints[1:], strict=True):
            count = (
                operand.reads * volume([loop for loop in unrolled if loop in footprint.moves]) / self.steps
            )
            if vector and footprint.stride:
                self.held += self.vectors if count < self.rows else 0
                count *= self.vectors
                self.gathers += count if footprint.stride != 1 else 0
                if not footprint.is_aligned:
                    self.misaligned += count
                    count *= costs.MISALIGNED
            self.loads += count
        written = footprints[0]
        each_store = lanes if vector and written.stride > 1 else 1 if written.is_aligned else costs.MISALIGNED
        self.stores = self.rows * (self.vectors * each_store + (6 if vector and self.width % lanes else 0))

    def edge_slowdown(self, stage: Stage, uses: Mapping[IterDomain, Split | Merge]) -> float:
        """The share of time that tiles at an edge add, since a small one waits on its few accumulators."""
        added, statements = 0.0, self.rows * self.vectors
        for guard in stage.guards if self.length else ():
            use = uses.get(next(iter(guard.terms), None))  # type: ignore[arg-type]
            if type(use) is not Split or use.inner.is_reduction:
                continue
            whole, size = use.whole.extent, use.inner.extent
            if use.inner is self.vector:
                part = -(-(whole % size) // self.lanes) / self.vectors
            elif use.inner in self.unrolled:
                part = whole % size / size
            else:
                continue
            part = min(1.0, max(part, costs.BUSY_ACCUMULATORS / statements))
            added += (whole // size + part) * size / whole - 1
        return max(added, 0.0)

    def spills(self, registers: int) -> float:
        return max(0, self.rows * self.vectors + self.held + 1 - registers) if self.length else 0

    def cycles(self, iterations: float, registers: int) -> tuple[float, float]:
        """For that many scalar iterations: the cycles in the tile, and those in the loops around it."""
        summary, vector, statements = self.summary, self.vector, self.rows * self.vectors
        arithmetic = statements * (summary.vector_cycles if vector else summary.scalar_cycles)
        arithmetic *= costs.TESTED if summary.conditions else 1
        spills = self.spills(registers)
        gathered = self.gathers * self.lanes
        step = costs.step_cycles(
            arithmetic + gathered / 2, self.loads + gathered + 3 * spills, self.length > 0
        )
        if not self.length:
            step = max(step, self.stores * (2 if self.is_reduction else 1) * costs.STORE)
        steps = iterations / (self.rows * self.width)
        inside = steps * step
        if vector and vector.extent > self.width and vector.extent % self.width:
            inside += iterations / vector.extent * (step + 6)

        around = (
            steps / self.steps * (costs.LOOP_PASS + costs.LOOP_ENTRY / self.inner_extent / summary.density)
        )
        if self.length:
            is_folded = vector is not None and vector.is_reduction
            tiles = steps * (self.width if is_folded else 1) / (self.length * summary.density)
            emptying = self.stores * costs.EMPTYING * (costs.RESUMING if self.is_resumed else 1)
            around += tiles * (costs.TILE_ENTRY + emptying + 12 * self.rows * is_folded)
        return inside, around
