"""Piecewise linear functions of one integer: what a clamp or a reflection is, however it was spelled."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

FAR = 2**62


class Piece(NamedTuple):
    """`slope * x + offset`, from `start` up to the next piece's start."""

    start: int
    slope: int
    offset: int

    def at(self, x: int) -> int:
        return self.slope * x + self.offset


Pieces = tuple[Piece, ...]  # the first starts at -FAR


def line(slope: int, offset: int) -> Pieces:
    return (Piece(-FAR, slope, offset),)


def spans(pieces: Pieces, low: int, high: int) -> Iterator[tuple[Piece, int, int]]:
    """The pieces that meet `[low, high]`, each with its first and last point there."""
    for piece, end in zip(pieces, (*(each.start for each in pieces[1:]), FAR), strict=True):
        if (first := max(piece.start, low)) <= (last := min(end - 1, high)):
            yield piece, first, last


def restricted(pieces: Pieces, low: int, high: int) -> Pieces:
    """As few pieces as give the same values on `[low, high]`."""
    kept: list[Piece] = []
    for piece, first, last in spans(pieces, low, max(low, high)):
        if kept and kept[-1].at(first) == piece.at(first) and kept[-1].at(last) == piece.at(last):
            continue
        while kept and kept[-1].start == first - 1 and kept[-1].at(first - 1) == piece.at(first - 1):
            first = kept.pop().start
        kept.append(piece._replace(start=first))
    return (kept[0]._replace(start=-FAR), *kept[1:])


def shifted(pieces: Pieces, by: int) -> Pieces:
    """`f(x + by)`."""
    return tuple(Piece(p.start if p.start == -FAR else p.start - by, p.slope, p.at(by)) for p in pieces)


def summed(first: Pieces, second: Pieces, scale: int = 1) -> Pieces:
    """`first + scale * second`."""
    return tuple(
        Piece(start, a.slope + scale * b.slope, a.offset + scale * b.offset)
        for a, low, high in spans(first, -FAR, FAR)
        for b, start, _ in spans(second, low, high)
    )


def chosen(test: Pieces, yes: Pieces, no: Pieces) -> Pieces:
    """`yes` where `test` is at least zero, and `no` elsewhere."""
    found = []
    for piece, low, high in spans(test, -FAR, FAR):
        slope, offset = piece.slope, piece.offset
        turn = -(offset // slope) if slope > 0 else offset // -slope + 1 if slope else low
        for first, last in ((low, min(turn - 1, high)), (max(turn, low), high)):
            arm = yes if piece.at(first) >= 0 else no
            found += [each._replace(start=start) for each, start, _ in spans(arm, first, last)]
    return tuple(found)
