"""An index as it is away from its edges: where it neither clamps, reflects nor wraps."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ray_msched.ir.domain import IterDomain
from ray_msched.ir.index import Division, Index, Piecewise, piecewise
from ray_msched.ir.pieces import FAR, Piece, Pieces, chosen, line, restricted, shifted, spans, summed

_SHORTEST_WRAP = 8


def straightened(index: Index, along: Collection[IterDomain] | None = None) -> tuple[Index, list[Index]]:
    """The index without its edges in those domains, or in all, and the conditions under which it is that."""
    parts, conditions = [], []
    for atom, scale in index.terms.items():
        if isinstance(atom, IterDomain) or (along is not None and atom.operand.domains.isdisjoint(along)):
            parts.append((Index({atom: 1}), scale))
            continue
        operand, inner = straightened(atom.operand, along)
        conditions += inner
        low, high = atom.operand.bounds()
        if isinstance(atom, Piecewise):
            (_, slope, offset), first, last = atom.interior
        elif (
            isinstance(atom, Division)
            and atom.remainder
            and _SHORTEST_WRAP <= atom.divisor > (high - low) * 2 // 3
        ):
            first = (low + high) // 2 // atom.divisor * atom.divisor
            slope, offset, last = 1, -first, first + atom.divisor - 1
        else:
            parts.append((atom.of(operand), scale))
            continue
        parts.append((operand * slope + offset, scale))
        tests = (operand - first, low < first), (-operand + last, high > last)
        conditions += [test for test, may_fail in tests if may_fail]
    return (Index.combine(parts, index.constant), conditions) if conditions else (index, [])


class Edge(NamedTuple):
    """One dimension of a tensor, extended to `extent` places of which the first stands for `low`."""

    low: int
    extent: int
    pieces: Pieces

    @property
    def is_straight(self) -> bool:
        return len(self.pieces) == 1

    def place_of(self, index: Index) -> Index:
        return straightened(index)[0] - self.low

    def source_of(self, place: Index) -> Index:
        return piecewise(place + self.low, self.pieces)


def common_edge(indices: Sequence[Index], extent: int) -> Edge | None:
    """The one rule by which all these indices come back into `range(extent)`, if they have one."""
    pieces, ranges = line(1, 0), [straightened(index)[0].bounds() for index in indices]
    functions = list(map(_as_function, indices))
    for function, (low, high) in zip(functions, ranges, strict=True):
        if function is None:
            return None
        pieces = chosen(line(1, -low), chosen(line(-1, high), function, pieces), pieces)
    for function, span in zip(functions, ranges, strict=True):
        differences = spans(summed(pieces, function or (), -1), *span)
        if any(piece.at(first) or piece.at(last) for piece, first, last in differences):
            return None
    low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
    edge = Edge(low, high - low + 1, restricted(pieces, low, high))
    first, last = edge.source_of(Index.of(IterDomain(edge.extent))).bounds()
    return edge if first >= 0 and last < extent else None


def _as_function(index: Index) -> Pieces | None:
    """The index as a function of its straightened self."""
    straight, conditions = straightened(index)
    if not conditions:
        return line(1, 0)
    ((atom, scale), *others) = index.terms.items()
    if others or scale != 1 or not isinstance(atom, Division | Piecewise) or (straight - atom.operand).terms:
        return None
    if isinstance(atom, Piecewise):
        pieces = atom.pieces
    else:
        low, high = (end // atom.divisor for end in atom.dividend.bounds())
        pieces = tuple(
            Piece(n * atom.divisor if n > low else -FAR, 1, -n * atom.divisor) for n in range(low, high + 1)
        )
    return summed(shifted(pieces, (atom.operand - straight).constant), line(0, index.constant))
