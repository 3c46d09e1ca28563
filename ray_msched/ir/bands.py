"""How a range of sizes is shared among a few schedules, and where each is timed and checked.

A band is the computation with lower limits on its sizes. Each is tuned as a workload of its own, and a call
takes the narrowest band that holds it. Records are found by their band's hash, so limits must never move.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterable, Mapping

from ray_msched.ir.dag import ComputeDAG
from ray_msched.ir.domain import SizeDomain
from ray_msched.ir.sizes import size

Point = dict[str, int]

_NARROW = 4  # a range whose ends are within this ratio needs only one schedule
_TIMED = 3


def bands_of(dag: ComputeDAG) -> list[ComputeDAG]:
    """The widest first, which is the computation itself."""
    bands = [dag]
    while limits := _next_limits(bands[-1].sizes):
        narrowed = {
            each.name: size(each.name, each.low, high, [value for value in each.typical if value <= high])
            for each, high in limits.items()
        }
        bands.append(bands[-1].at(narrowed))
        highs = limits_in(bands[-1], dag)
        lowered = (f"{each.name}≤{highs[each.name]}" for each in dag.sizes if highs[each.name] < each.high)
        bands[-1].name = f"{dag.name} [{', '.join(lowered)}]"
    return bands


def limits_in(band: ComputeDAG, whole: ComputeDAG) -> Point:
    """The band's greatest value of each of the whole's sizes. It lacks those that it fixes at their least."""
    return {each.name: each.low for each in whole.sizes} | {each.name: each.high for each in band.sizes}


def _next_limits(sizes: Iterable[SizeDomain]) -> dict[SizeDomain, int]:
    """Only the sizes with about the widest range are cut."""
    cuts = {each: cut for each in sizes if (cut := _next_limit(each))}
    widest = max((each.high / each.low for each in cuts), default=0)
    return {each: cut for each, cut in cuts.items() if _NARROW * each.high / each.low > widest}


def _next_limit(each: SizeDomain) -> int | None:
    if each.typical:
        lower = [value for value in each.typical if _NARROW * value <= each.typical[-1]]
        return math.isqrt(lower[-1] * each.typical[len(lower)]) if lower else None
    ratio = each.high // each.low
    if ratio <= _NARROW:
        return None
    limit = each.high // (_NARROW if ratio <= 32 else max(8, 2 ** (ratio.bit_length() // 3)))
    return 1 if limit <= 2 and each.low == 1 else limit  # one row is a case of its own


def timed_points(dag: ComputeDAG) -> list[Point]:
    """The typical values, or else a few spread over what no narrower band takes."""
    limits, columns = _next_limits(dag.sizes), {}
    for number, each in enumerate(dag.sizes):
        start = limits.get(each, each.low - 1) + 1
        if each.typical:
            columns[each.name] = [value for value in each.typical if value >= start]
            continue
        # Beside another size that is large, this one may be small.
        start = start if len(dag.sizes) == 1 else math.isqrt(start * each.low)
        shares = (((place + number) % _TIMED + 0.5) / _TIMED for place in range(_TIMED))
        columns[each.name] = [round(start * (each.high / start) ** share) for share in shares]
    count = max(map(len, columns.values()), default=1)
    return _distinct({name: own[place % len(own)] for name, own in columns.items()} for place in range(count))


def edge_points(sizes: Iterable[SizeDomain], edges: Mapping[str, Iterable[int]]) -> list[Point]:
    """The bounds, and the values on either side of each edge: a tile's, or a switch between schedules."""
    columns = {}
    for each in sizes:
        own = (*edges.get(each.name, ()), _next_limit(each) or 0)
        near = {value for edge in own for value in (edge - 1, edge, edge + 1) if each.low < value < each.high}
        columns[each.name] = [each.low, each.high, *sorted(near)]
    count = max(map(len, columns.values()), default=1)
    return _distinct(
        {name: own[place] if place < len(own) else own[0] for name, own in columns.items()}
        for place in range(count)
    )


def typical(dag: ComputeDAG, quantity: Callable[[ComputeDAG], float]) -> float:
    """The quantity that goes with a time: over sizes, both are geometric means."""
    if not dag.sizes:
        return quantity(dag)
    return statistics.geometric_mean([quantity(dag.at(point)) or 1 for point in timed_points(dag)])


def typical_flops(dag: ComputeDAG) -> float:
    return typical(dag, lambda each: each.flop_count)


def describe(point: Point) -> str:
    return " ".join(f"{name}={value}" for name, value in point.items())


def _distinct(points: Iterable[Point]) -> list[Point]:
    return list({tuple(point.values()): point for point in points}.values())
