"""How much memory each loop of a store touches, and so how much must come from beyond each cache."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd

from ray_msched.ir.domain import IterDomain, Split
from ray_msched.ir.index import Index
from ray_msched.schedule.state import LoopKind, State
from ray_msched.space import costs
from ray_msched.space.features.summary import linear_terms

_LINE = 64
_WAY = 4096  # addresses this far apart compete for one set of a cache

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
        if len(index.terms) == 1:  # nearly always a whole axis
            ((atom, scale),) = index.terms.items()
            if scale == 1 and isinstance(atom, IterDomain):
                return self.of(atom)
        for domain, scale, divisor in linear_terms(index):
            found = self.of(domain)
            steps += found if scale == divisor else [(loop, step * scale / divisor) for loop, step in found]
        return steps


class Footprint:
    """One operand under a nest of loops, given innermost first.

    Each list has an entry for the innermost 0, 1, 2... loops: the bytes in the cache lines that they
    touch (`levels`), and the `room` that those claim. Rows a power of two apart
    fall into few of a cache's sets, and so claim far more room than they fill.
    """

    __slots__ = ("bytes", "is_aligned", "levels", "moves", "room", "run_bytes", "size", "stride", "strides")

    def __init__(
        self,
        moves: Moves,
        shape: Sequence[int],
        item: int,
        is_aligned: bool,
        loops: Sequence[IterDomain],
        unrolled: set[IterDomain],
    ) -> None:
        strides, size = [], 1
        for extent in reversed(shape):
            strides.append(size)
            size *= extent
        strides.reverse()
        total, overhang = size * item, 0 if is_aligned else _LINE // 2
        spans, counts = [1.0] * len(shape), [1.0] * len(shape)
        elements = run = 1.0
        touched = room = float(min(_LINE, total))
        pitch, is_running = 0, True
        self.is_aligned, self.levels, self.room = is_aligned, [touched], [room]
        self.stride = 0.0  # along the innermost loop
        for loop in loops:
            if loop in moves:
                extent, stride = loop.extent, 0.0
                for dim, step in moves[loop]:
                    span, count = spans[dim] + step * (extent - 1), counts[dim] * extent
                    spans[dim] = span = span if span < shape[dim] else shape[dim]
                    count = count if count < span else span
                    elements *= count / counts[dim]
                    counts[dim] = count
                    if step >= 1:
                        stride += step * strides[dim]
                if loop is loops[0]:
                    self.stride = stride
                if is_running and 0 < stride <= run:
                    run += stride * (extent - 1)
                elif stride:
                    is_running = is_running and loop in unrolled  # unrolled rows are separate streams
                    if stride > counts[-1]:
                        pitch = gcd(pitch, int(stride) * item, _WAY)
                dense = (run if run > counts[-1] else counts[-1]) * item
                lines = dense + overhang if dense > _LINE - overhang else _LINE
                touched = elements * item * lines / dense
                touched = touched if touched < total else total
                room = min(total, touched * pitch / lines) if pitch > lines else touched
            self.levels.append(touched)
            self.room.append(room)
        self.moves, self.bytes, self.run_bytes = moves, total, run * item
        self.size, self.strides = size, strides

    def pieces(self, loop: IterDomain, threads: int) -> float:
        """Into how many separate stretches of memory the operand falls when threads divide that loop."""
        stride = self._stride(loop)
        return self.size / (stride * max(1, loop.extent // threads)) if stride >= 1 else 0.0

    def step_bytes(self, loop: IterDomain | None) -> float:
        return self._stride(loop) * self.bytes / self.size if loop else 0.0

    def _stride(self, loop: IterDomain) -> float:
        return sum(step * self.strides[dim] for dim, step in self.moves.get(loop, ()))


def traffic(
    footprints: Sequence[Footprint], claimed: Sequence[float], repeats: Sequence[float], capacity: float
) -> tuple[list[float], float]:
    """The bytes that each operand brings into a cache, and the largest working set that fits in it.

    `repeats[n]` is how often the innermost `n` loops run. Data is reused across a loop if one pass of
    that loop's body fits, and partly if it nearly does.
    """
    level = 1
    while level < len(claimed) and claimed[level] <= capacity:
        level += 1
    if level == len(claimed):
        return [0.0] * len(footprints), claimed[-1]
    lost = min(1.0, (claimed[level] / capacity - 1) / (costs.OVERFLOW - 1))
    outer = level + 1
    while outer < len(claimed) and claimed[outer] <= costs.OVERFLOW * capacity:
        outer += 1
    worst, best = lost * repeats[level], (1 - lost) * repeats[outer] if outer < len(claimed) else 0.0
    outer = min(outer, len(claimed) - 1)
    return [each.levels[level] * worst + each.levels[outer] * best for each in footprints], claimed[level - 1]
