"""Bounds on an index while some of its domains run, as indices over the others."""

from __future__ import annotations

from collections.abc import Collection

from ray_msched.ir.domain import IterDomain
from ray_msched.ir.index import Division, Index
from ray_msched.ir.sizes import index_of


def least_over(index: Index, loops: Collection[IterDomain], by_length: bool = False) -> Index:
    """`by_length` is for axes, which end at their lengths. A loop runs to its extent."""
    result = Index({}, index.constant)
    for atom, coefficient in index.terms.items():
        if isinstance(atom, IterDomain):
            last = index_of(atom.length if by_length else atom.extent) - 1
            extreme = Index.of(atom) if atom not in loops else last if coefficient < 0 else Index.of(0)
        elif atom.operand.domains.isdisjoint(loops):
            extreme = Index.of(atom)
        elif not isinstance(atom, Division):
            extreme = Index.of(Index.of(atom).bounds()[coefficient < 0])
        elif atom.remainder:
            extreme = Index.of(0 if coefficient > 0 else atom.divisor - 1)
        else:
            sign = 1 if coefficient > 0 else -1
            extreme = least_over(atom.dividend * sign, loops, by_length) * sign // atom.divisor
        result = result + extreme * coefficient
    return result


def most_over(index: Index, loops: Collection[IterDomain], by_length: bool = False) -> Index:
    return -least_over(-index, loops, by_length)


def undivided(condition: Index, of_loops: bool = False) -> Index:
    """The same condition `>= 0`, multiplied out where it is a bound on one quotient, or on one `of_loops`."""
    quotients = [
        (atom, sign)
        for atom, sign in condition.terms.items()
        if isinstance(atom, Division) and (atom.dividend.domains or not of_loops)
    ]
    if len(quotients) != 1 or quotients[0][0].remainder or abs(quotients[0][1]) != 1:
        return condition
    atom, sign = quotients[0]
    rest = (condition - Index({atom: sign})) * atom.divisor
    return rest + atom.dividend if sign == 1 else rest - atom.dividend + (atom.divisor - 1)
