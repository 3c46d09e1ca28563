"""The sampling steps. Each returns its outputs and the decision behind them.

With no decision a sampler draws one. A decision that does not fit is refused, or, when replaying for
a mutation or another shape, repaired.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import isqrt, prod
from random import Random
from typing import Any, NamedTuple

from ray_msched.errors import IllegalStep
from ray_msched.ir.domain import IterDomain
from ray_msched.schedule.primitives import placement
from ray_msched.schedule.primitives.placement import Location
from ray_msched.schedule.state import LoopKind, Stage, State

Decision = int | tuple[int, ...]
Factors = tuple[int, ...]


class Draw(NamedTuple):
    rng: Random
    decision: Decision | None
    repair: bool

    def factors(self, n: int) -> Factors:
        decision = self.decision
        if not isinstance(decision, tuple) or len(decision) != n or min(decision, default=0) < 1:
            raise IllegalStep(f"the decision {decision!r} is not {n} factors from 1 up.")
        return decision

    def settle(self, fitting: Any, what: object) -> Any:
        if fitting != self.decision and not self.repair:
            raise IllegalStep(f"the decision {self.decision!r} does not fit {what}; {fitting!r} would.")
        return fitting


def sample_categorical(
    state: State, draw: Draw, *, candidates: Sequence[Decision], probs: Sequence[float] | None
) -> tuple[Decision, int]:
    index = draw.decision
    if index is None:
        try:
            (index,) = draw.rng.choices(range(len(candidates)), probs)
        except (ValueError, IndexError, TypeError):
            raise IllegalStep(
                "sample_categorical needs candidates, and a positive weight for each."
            ) from None
    if not isinstance(index, int) or not 0 <= index < len(candidates):
        raise IllegalStep(f"the decision {index!r} is not an index into {len(candidates)} candidates.")
    return candidates[index], index


def sample_perfect_tile(
    state: State, draw: Draw, loop: IterDomain, *, n: int, max_innermost_factor: int | None
) -> tuple[Factors, Factors]:
    cap = _innermost_cap(loop, n, max_innermost_factor)
    if draw.decision is None:
        factors = _draw_factorisation(draw.rng, loop.extent, n, cap)
    else:
        factors = draw.settle(_repair_factorisation(draw.factors(n), loop.extent, cap), loop)
    return factors, factors


def sample_partitioned_tile(
    state: State, draw: Draw, loop: IterDomain, *, n: int, partition_pos: int, innerpart_factor: int
) -> tuple[Factors, Factors]:
    extent = _innermost_cap(loop, n, None)
    if not 0 < partition_pos < n or innerpart_factor < 1 or extent % innerpart_factor:
        raise IllegalStep(
            f"cannot partition {loop} at {partition_pos} of {n} by {innerpart_factor}: the position must "
            "lie between two factors, and the number must divide the extent."
        )
    factors = None if draw.decision is None else _repair_factorisation(draw.factors(n), extent, extent)
    if factors is None or prod(factors[partition_pos:]) % innerpart_factor:
        inner_parts = [part for part in divisors(extent) if part % innerpart_factor == 0]
        weights = [
            _count(extent // part, partition_pos) * _count(part, n - partition_pos) for part in inner_parts
        ]
        (inner,) = draw.rng.choices(inner_parts, weights)
        factors = _draw_factorisation(draw.rng, extent // inner, partition_pos, extent) + _draw_factorisation(
            draw.rng, inner, n - partition_pos, extent
        )
    if draw.decision is not None:
        draw.settle(factors, loop)
    return factors, factors


def sample_tile(
    state: State, draw: Draw, loop: IterDomain, *, n: int, max_innermost_factor: int | None
) -> tuple[Factors, Factors]:
    """Factors that need not divide, each the smallest that gives its number of tiles."""
    cap = _innermost_cap(loop, n, max_innermost_factor)
    wanted = None if draw.decision is None else draw.factors(n)
    rest, inner = loop.extent, []
    for level in range(n - 1, 0, -1):
        size = min(
            round(min(rest, cap) ** draw.rng.uniform(-0.1, 1.15)) if wanted is None else wanted[level], cap
        )
        tiles = -(-rest // max(size, 1))
        inner.append(-(-rest // tiles))
        rest = cap = tiles
    factors = (rest, *reversed(inner))
    return factors, factors if wanted is None else draw.settle(factors, loop)


def sample_order(state: State, draw: Draw, loops: Sequence[IterDomain]) -> tuple[list[IterDomain], Factors]:
    order = draw.decision
    if order is None:
        order = tuple(draw.rng.sample(range(len(loops)), len(loops)))
    if not isinstance(order, tuple) or sorted(order) != list(range(len(loops))):
        raise IllegalStep(f"the decision {order!r} is not an order of {len(loops)} loops.")
    return [loops[position] for position in order], order


def sample_compute_location(state: State, draw: Draw, stage: Stage) -> tuple[IterDomain | Location, int]:
    options = compute_locations(state, stage)
    wanted = draw.decision
    if wanted is None:
        index = draw.rng.choice(list(options))
    elif isinstance(wanted, int):
        if not draw.repair:  # a loop may be shorter now than under the release that wrote the trace
            options = compute_locations(state, stage, least_extent=1)
        index = draw.settle(max((i for i in options if i <= wanted), default=int(Location.ROOT)), stage)
    else:
        raise IllegalStep(f"the decision {wanted!r} is not a location.")
    return options[index], index


def compute_locations(state: State, stage: Stage, least_extent: int = 2) -> dict[int, IterDomain | Location]:
    """The legal places for a stage, by decision: a loop's is its depth in the consumers' nest."""
    options: dict[int, IterDomain | Location] = {int(Location.ROOT): Location.ROOT}
    try:
        placement.require_placeable(state, stage)
    except IllegalStep:
        return options
    nests = [state.outer_loops(consumer) + consumer.loops for consumer in state.consumers(stage)]
    for depth, loops in enumerate(zip(*nests, strict=False)):
        loop = loops[0]
        # Inside a register tile there is no room for another stage.
        if loops.count(loop) < len(loops) or state.kinds.get(loop) in (
            LoopKind.UNROLLED,
            LoopKind.VECTORIZED,
        ):
            break
        if loop.extent >= least_extent:
            options[depth] = loop
    try:
        placement.require_inlinable(state, stage)
    except IllegalStep:
        return options
    return {int(Location.INLINE): Location.INLINE, **options}


@lru_cache(maxsize=4096)
def divisors(number: int) -> tuple[int, ...]:
    small = [d for d in range(1, isqrt(number) + 1) if number % d == 0]
    return tuple(sorted({*small, *(number // d for d in small)}))


def _innermost_cap(loop: IterDomain, n: int, cap: int | None) -> int:
    if not isinstance(loop, IterDomain) or not 2 <= n <= 16 or (cap is not None and cap < 1):
        raise IllegalStep(f"cannot tile {loop!r}: give a loop, 2 to 16 factors, and a cap from 1 up.")
    return cap or loop.extent


@lru_cache(maxsize=4096)
def _count(number: int, n: int) -> int:
    """The ordered ways to write a number as `n` factors."""
    return 1 if n == 1 else sum(_count(number // d, n - 1) for d in divisors(number))


def _draw_factorisation(rng: Random, number: int, n: int, cap: int) -> Factors:
    """Uniform over the factorisations whose last factor is at most `cap`."""
    if n == 1:
        return (number,)
    choices = [d for d in divisors(number) if d <= cap]
    (last,) = rng.choices(choices, [_count(number // d, n - 1) for d in choices])
    return (*_draw_factorisation(rng, number // last, n - 1, number), last)


def _repair_factorisation(factors: Factors, number: int, cap: int) -> Factors:
    """From the inside out: a factor that does not divide takes what is left, as far as the cap allows."""
    repaired = []
    for factor in factors[:0:-1]:
        if number % factor or factor > cap:
            factor = max(d for d in divisors(number) if d <= cap)
        repaired.append(factor)
        number = cap = number // factor
    return (number, *reversed(repaired))
