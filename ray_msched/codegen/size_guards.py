"""Guards that cut loops to a size. Unlike a tail's, one may leave most of a loop with nothing to do."""

from __future__ import annotations

from collections.abc import Sequence

from ray_msched.codegen.statements import Digit
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.extremes import most_over, undivided
from ray_msched.ir.index import ZERO, Index, flatten, piecewise
from ray_msched.ir.pieces import FAR, Piece
from ray_msched.schedule.state import State


def without_implied(guards: Sequence[Index]) -> list[Index]:
    """A size is within its capacity, so its guard makes that of the capacity's tail needless."""
    sized = [guard for guard in guards if guard.sizes]
    return [guard for guard in guards if guard.sizes or not any(_implies(each, guard) for each in sized)]


def _implies(known: Index, wanted: Index) -> bool:
    atom, scale = next(iter(wanted.terms.items()), (None, 1))
    times = known.terms.get(atom, 0) // scale if atom else 0
    return times > 0 and (wanted * times - known).bounds()[0] > -times


def hoisted(guards: Sequence[Index], loops: Sequence[IterDomain], depth: int) -> list[Index]:
    """What each of the first `depth` loops can already tell of a guard on loops further in."""
    found = (
        most_over(guard, loops[place + 1 :])
        for guard in guards
        if guard.sizes
        for place, loop in enumerate(loops[:depth])
        if loop in guard.domains
    )
    return [guard for guard in dict.fromkeys(found) if guard not in guards]


def digits_of(state: State, loop: IterDomain, guards: Sequence[Index]) -> tuple[Digit, ...]:
    """How far each part of a fused loop has work, so that threads share only that."""
    parts = [IterDomain(each.extent) for each in state.unfused(loop) if each.extent > 1]
    unfused = {loop: flatten([Index.of(part) for part in parts], [part.extent for part in parts])}
    counts = {part: Index.of(part.extent) for part in parts}
    for guard in (each.substitute(unfused) for each in guards if each.sizes):
        for part in guard.domains.intersection(parts):
            own = undivided(most_over(guard, guard.domains - {part}), of_loops=True)
            if (stride := own.stride(part) or 0) < 0:
                count = own.substitute({part: ZERO}) // -stride + 1
                counts[part] = piecewise(
                    count, (Piece(-FAR, 0, 1), Piece(1, 1, 0), Piece(part.extent + 1, 0, part.extent))
                )
    digits = tuple(Digit(part.extent, count) for part, count in counts.items())
    return digits if any(digit.used.terms for digit in digits) else ()
