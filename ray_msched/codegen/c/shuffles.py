"""A vector whose lanes lie close together in memory, from a few whole loads and shuffles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import gcd

from ray_msched.codegen.c.library import Library, mask_of
from ray_msched.ir import dtypes
from ray_msched.ir.index import Index

_MOST_LOADS = 4
_SHUFFLED_BYTES = 16  # shorter vectors have no shuffles of their own


def shuffled(
    library: Library,
    dtype: str,
    width: int,
    places: Sequence[Index | None],
    size: int,
    load: Callable[[Index, int, int], str],
) -> str | None:
    """None if a lane-by-lane load is as good. A lane without a place is zero.

    `size` divides the buffer's, and `load(index, count, width)` gives a vector that begins with that many.
    """
    known = [place for place in places if place]
    if len(known) < 3 or any(place.terms != known[0].terms for place in known):
        return None
    low, high = min(each.constant for each in known), max(each.constant for each in known)
    if high - low >= min(_MOST_LOADS, len(known) // 2) * width:
        return None
    wanted, whole = width, _SHUFFLED_BYTES // dtypes.itemsize(dtype)
    width = whole if width < whole <= high - low + 1 else width
    base, count = Index(known[0].terms), width
    if high - low + 1 >= width:
        starts = [*range(low, high - width + 1, width), high - width + 1]
    else:
        # The buffer is made of such blocks, so a load that stays in those that are read anyway is safe.
        block = gcd(size, *base.terms.values())
        first, last = low // block * block, (high // block + 1) * block
        count = width if last - first >= width else high - low + 1
        starts = [min(low, last - count)]
    zero, mask = f"(({library.type(dtype, width)}){{0}})", library.type(mask_of(dtype), width)

    def picks(start: int, otherwise: Sequence[int]) -> str:
        """From the second operand where that holds the lane."""
        lanes = list(otherwise)
        for lane, place in enumerate(places):
            if place and start <= place.constant < start + width:
                lanes[lane] = width + place.constant - start
        return ", ".join(map(str, lanes))

    text = load(base + starts[0], count, width)
    order = [
        place.constant - starts[0] if place and place.constant < starts[0] + width else 0 for place in places
    ]
    order += [0] * (width - len(order))
    for start in starts[1:]:
        text, order = (
            f"MS_BLEND({mask}, {text}, {load(base + start, count, width)}, {picks(start, order)})",
            list(range(width)),
        )
    if len(starts) == 1 or None in places:
        kept = [width if lane < len(places) and not places[lane] else each for lane, each in enumerate(order)]
        text = f"MS_BLEND({mask}, {text}, {zero}, {', '.join(map(str, kept))})"
    return text if width == wanted else f"{library.helper('first', dtype, width, wanted)}({text})"
