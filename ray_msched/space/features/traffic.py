"""How much memory each loop of a store touches, and so how much must come from beyond each cache."""

from __future__ import annotations

from collections.abc import Sequence

from ray_msched.ir.domain import IterDomain, Split
from ray_msched.ir.index import Index
from ray_msched.schedule.state import LoopKind, State
from ray_msched.space.features.summary import linear_terms

_LINE = 64

# The loops that a domain depends on, and how far each moves it per step.
Steps = list[tuple[IterDomain, float]]
# For each loop, the dimensions of a buffer that it moves along, and how far.
Moves = dict[IterDomain, list[tuple[int, float]]]


class LoopSteps:
    """A linear view of the domain graph, in which a fused parallel loop is still its separate parts."""

    def __init__(self, state: State) -> None:
        self._uses = state.uses
        self._known: dict[IterDomain, Steps] = {}
        self.parts: dict[IterDomain, list[IterDomain]] = {}
        for loop, kind in state.kinds.items():
            if kind is LoopKind.PARALLEL:
                self.parts[loop] = parts = [part for part in state.unfused(loop) if part.extent > 1]
                self._known.update({part: [] for part in state.unfused(loop)})
                self._known.update({part: [(part, 1)] for part in parts})

    def of(self, domain: IterDomain) -> Steps:
        steps = self._known.get(domain)
        if steps is None:
            use = self._uses.get(domain)
            if domain.extent == 1:
                steps = []
            elif use is None:
                steps = [(domain, 1)]
            elif type(use) is Split:
                size = use.inner.extent
                steps = [(loop, step * size) for loop, step in self.of(use.outer)] + self.of(use.inner)
            elif domain is use.inner:
                steps = self.of(use.whole)
            else:
                steps = [(loop, step / use.inner.extent) for loop, step in self.of(use.whole)]
            self._known[domain] = steps
        return steps

    def of_index(self, index: Index) -> Steps:
        steps: Steps = []
        for domain, scale, divisor in linear_terms(index):
            found = self.of(domain)
            steps += found if scale == divisor else [(loop, step * scale / divisor) for loop, step in found]
        return steps


class Footprint:
    """One operand under a nest of loops, given innermost first."""

    __slots__ = ("bytes", "levels", "moves", "run_bytes", "stride")

    def __init__(
        self,
        moves: Moves,
        shape: Sequence[int],
        item: int,
        loops: Sequence[IterDomain],
        unrolled: set[IterDomain],
    ) -> None:
        strides, size = [], 1
        for extent in reversed(shape):
            strides.append(size)
            size *= extent
        strides.reverse()
        spans, counts = [1.0] * len(shape), [1.0] * len(shape)
        elements, run, is_running = 1.0, 1.0, True
        touched = float(min(_LINE, size * item))
        self.levels = levels = [touched]  # bytes touched by the innermost 0, 1, 2... loops
        self.stride = 0.0  # along the innermost loop
        for loop in loops:
            if loop in moves:
                extent, stride = loop.extent, 0.0
                for dim, step in moves[loop]:
                    spans[dim] = span = min(shape[dim], spans[dim] + step * (extent - 1))
                    count = min(counts[dim] * extent, span)
                    elements *= count / counts[dim]
                    counts[dim] = count
                    if step >= 1:
                        stride += step * strides[dim]
                if len(levels) == 1:
                    self.stride = stride
                if is_running and 0 < stride <= run:
                    run += stride * (extent - 1)
                elif stride and loop not in unrolled:  # unrolled rows are separate streams
                    is_running = False
                # Only whole cache lines move.
                dense = max(run, counts[-1]) * item
                touched = min(size * item, elements * item * (_LINE / dense if dense < _LINE else 1))
            levels.append(touched)
        self.moves, self.bytes, self.run_bytes = moves, size * item, run * item


def traffic(
    footprints: Sequence[Footprint], totals: Sequence[float], repeats: Sequence[float], capacity: float
) -> tuple[list[float], float]:
    """The bytes that each operand brings into a cache, and the largest working set that fits in it.

    `repeats[n]` is how often the innermost `n` loops run. Data is reused across a loop if one pass of
    that loop's body fits.
    """
    level = 0
    while level < len(totals) and totals[level] <= capacity:
        level += 1
    if level == len(totals):
        return [0.0] * len(footprints), totals[-1]
    times = repeats[level]
    return [each.levels[level] * times for each in footprints], totals[max(level - 1, 0)]
