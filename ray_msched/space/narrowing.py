"""Narrowing a space to a grid that is small enough to measure whole. No cost model has a say."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from math import prod
from random import Random
from typing import NamedTuple

from ray_msched.errors import Error
from ray_msched.schedule import Schedule, Trace
from ray_msched.schedule.sampling import Decision
from ray_msched.space.context import TuneContext
from ray_msched.space.parameters import Grid, in_order, traces_of, value_of

_SCHEDULES_PER_DESIGN_SPACE = 48  # at least, unless the whole space fits
_POINTS_PER_SCHEDULE = 6  # at most: several points may be repaired to one schedule, or rejected
_SAMPLES = 64
_MISSES = 3  # values in a row that add nothing, before a decision is left as it is


class Narrowed(NamedTuple):
    design_spaces: list[Trace]
    grid: Grid
    schedules: list[Schedule]
    points: list[list[int]]
    """For each schedule, the points that give it, numbered through the design spaces in order."""


def narrow(context: TuneContext, limit: int) -> Narrowed:
    """Each decision starts with one sampled value, and they take turns to gain another while there is room.

    The first turns go to one decision of each kind.
    """
    rng = context.rng
    parts = [_Part(context, *pair) for pair in zip(context.design_spaces(), context.grid(), strict=True)]
    if not (parts := [part for part in parts if part.schedules]):
        raise Error(f"No schedule of {context.dag.name} was valid. `ray-msched space` shows why.")
    rng.shuffle(parts)
    chosen = _covering(parts, max(limit // _SCHEDULES_PER_DESIGN_SPACE, 1))
    _grow(chosen, limit, rng)
    for part in parts:  # if those were too small to fill it
        if part not in chosen and sum(len(each.schedules) for each in chosen) < 0.75 * limit:
            chosen.append(part)
            _grow(chosen, limit, rng)
    found: dict[int, tuple[Schedule, list[int]]] = {}
    for number, (key, sch) in enumerate(itertools.chain.from_iterable(part.realized() for part in chosen)):
        if sch is not None:
            found.setdefault(key, (sch, []))[1].append(number)
    schedules, points = zip(*found.values(), strict=True)
    return Narrowed([p.space for p in chosen], [p.ordered() for p in chosen], list(schedules), list(points))


class _Part:
    """One design space: the values that its decisions have been given, and those still on offer."""

    def __init__(self, context: TuneContext, space: Trace, grid: dict[int, list[Decision]]) -> None:
        self.space, self._context = space, context
        self.topics = {at: topic for at, topic in space.decision_topics().items() if len(grid[at]) > 1}
        self._known: dict[tuple[Decision, ...], tuple[int, Schedule | None]] = {}
        samples = [sch.trace for sch in (context.sample([space]) for _ in range(_SAMPLES)) if sch]
        self.values: dict[int, list[Decision]] = {}
        self.offers: dict[int, list[Decision]] = {}
        for at, options in grid.items():  # in the order of drawing, so the common ones tend to come first
            drawn = [sample.decisions[at] for sample in samples] + context.rng.sample(options, len(options))
            firsts: dict[Decision, Decision] = {}
            for decision in drawn:
                firsts.setdefault(value_of(space.instructions[at], decision), decision)
            first, *self.offers[at] = firsts.values()
            self.values[at] = [first]
        self.schedules = {key for key, sch in self.realized() if sch}

    def ordered(self) -> dict[int, list[Decision]]:
        return {at: in_order(self.space.instructions[at], values) for at, values in self.values.items()}

    def realized(self) -> Iterator[tuple[int, Schedule | None]]:
        for trace in traces_of(self.space, self.ordered()):
            if (point := tuple(trace.decisions.values())) not in self._known:
                sch = self._context.realize(trace)
                self._known[point] = sch.fingerprint() if sch else 0, sch
            yield self._known[point]

    def widen(self, at: int, room: int, most_points: int, is_first_of_its_kind: bool) -> None:
        """Give a decision one more value that adds schedules, but no more than `room`.

        The first of its kind gets one even if that adds none yet, since it may once the others vary.
        """
        offers = self.offers[at]
        for left in reversed(range(min(_MISSES, len(offers)))):
            self.values[at].append(offers.pop(0))
            fits = prod(map(len, self.values.values())) <= most_points
            found = {key for key, sch in self.realized() if sch} if fits else set()
            gain = len(found) - len(self.schedules)
            if fits and gain <= room and (gain or (is_first_of_its_kind and not left)):
                self.schedules = found
                return
            self.values[at].pop()
            if gain:
                break
        offers.clear()


def _covering(parts: list[_Part], count: int) -> list[_Part]:
    """Those with a kind of decision that the earlier ones lack come first."""
    topics: set[str] = set()
    first = []
    for part in parts:
        if not topics.issuperset(part.topics.values()):
            first.append(part)
            topics.update(part.topics.values())
    return list(dict.fromkeys(first + parts))[:count]


def _grow(parts: list[_Part], limit: int, rng: Random) -> None:
    while open_ := [(part, at) for part in parts for at in part.topics if part.offers[at]]:
        widths: dict[str, int] = defaultdict(int)
        for part in parts:
            for at, topic in part.topics.items():
                widths[topic] = max(widths[topic], len(part.values[at]))
        rng.shuffle(open_)
        part, at = min(
            open_,
            key=lambda pair: (
                widths[pair[0].topics[pair[1]]] > 1,
                len(pair[0].schedules),
                len(pair[0].values[pair[1]]),
            ),
        )
        room = limit - sum(len(each.schedules) for each in parts)
        is_first = widths[part.topics[at]] == 1
        part.widen(at, room, _POINTS_PER_SCHEDULE * max(len(part.schedules) + room, 16), is_first)
