"""Integer indices as coefficients over iteration domains, with `//` and `%` by constants, and clamps.

Those three fold away wherever the ranges of the domains allow it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from math import gcd, prod
from typing import Any, NamedTuple

from ray_msched.ir.domain import IterDomain, SizeDomain
from ray_msched.ir.pieces import Piece, Pieces, restricted, shifted, spans


class Division(NamedTuple):
    """`index // divisor` or, with `remainder`, `index % divisor`; floored, as in Python."""

    dividend: Index
    divisor: int
    remainder: bool

    @property
    def operand(self) -> Index:
        return self.dividend

    def of(self, operand: Index) -> Index:
        """The same function of another index."""
        return operand._divide(self.divisor, self.remainder)

    def at(self, x: int) -> int:
        return x % self.divisor if self.remainder else x // self.divisor

    def bounds_given(self, low: int, high: int) -> tuple[int, int]:
        """Its range when the dividend lies in `[low, high]`."""
        if not self.remainder:
            return low // self.divisor, high // self.divisor
        if low // self.divisor == high // self.divisor:
            return low % self.divisor, high % self.divisor
        return 0, self.divisor - 1

    def __repr__(self) -> str:
        return f"(({self.dividend}) {'%' if self.remainder else '//'} {self.divisor})"


class Piecewise(NamedTuple):
    """A clamp, a reflection or the like of an index that has no constant. `piecewise` makes one."""

    operand: Index
    pieces: Pieces

    def of(self, operand: Index) -> Index:
        return piecewise(operand, self.pieces)

    def at(self, x: int) -> int:
        return next(spans(self.pieces, x, x))[0].at(x)

    def bounds_given(self, low: int, high: int) -> tuple[int, int]:
        ends = [piece.at(x) for piece, *both in spans(self.pieces, low, max(low, high)) for x in both]
        return min(ends), max(ends)

    @property
    def interior(self) -> tuple[Piece, int, int]:
        """Its longest piece, with that one's first and last point. With sizes, the piece mid-loop."""
        found = spans(self.pieces, *self.operand.bounds())
        if sizes := self.operand.sizes:
            point = {loop: loop.extent // 2 for loop in self.operand.domains}
            middle = self.operand.at(point | {size: size.high for size in sizes})
            return next(span for span in found if span[2] >= middle)
        return max(found, key=lambda span: span[2] - span[1])

    def __repr__(self) -> str:
        values = [self.operand * piece.slope + piece.offset for piece in self.pieces]
        tests = (
            f"{value} if {self.operand} < {piece.start} else "
            for value, piece in zip(values, self.pieces[1:], strict=False)
        )
        return f"({''.join(tests)}{values[-1]})"


class Scaled(NamedTuple):
    """One atom times an index over sizes, which is a stride. `scaled` makes one."""

    operand: Index
    factor: Index

    def of(self, operand: Index) -> Index:
        return scaled(operand, self.factor)

    def bounds_given(self, low: int, high: int) -> tuple[int, int]:
        corners = [end * factor for end in (low, high) for factor in self.factor.bounds()]
        return min(corners), max(corners)

    def __repr__(self) -> str:
        return f"{self.operand} * ({self.factor})"


Atom = IterDomain | Division | Piecewise | Scaled


def scaled(index: Index, factor: Index) -> Index:
    if not factor.terms:
        return index * factor.constant
    products: dict[Atom, int] = {Scaled(Index({atom: 1}), factor): c for atom, c in index.terms.items()}
    return Index(products) + factor * index.constant


def piecewise(operand: Index, pieces: Pieces) -> Index:
    terms = Index(operand.terms)
    pieces = restricted(shifted(pieces, operand.constant), *terms.bounds())
    if len(pieces) == 1:
        return terms * pieces[0].slope + pieces[0].offset
    return Index({Piecewise(terms, pieces): 1})


class Index:
    """`constant + Σ coefficient × atom`. Immutable by convention, and compared by value."""

    __slots__ = ("_domains", "_hash", "constant", "terms")

    def __init__(self, terms: dict[Atom, int], constant: int = 0) -> None:
        self.terms = terms
        self.constant = constant
        self._hash: int | None = None
        self._domains: frozenset[IterDomain] | None = None

    @staticmethod
    def of(value: Atom | int) -> Index:
        if isinstance(value, int):
            return Index({}, value)
        if isinstance(value, IterDomain) and value.extent == 1:
            return ZERO
        return Index({value: 1})

    @staticmethod
    def combine(parts: Iterable[tuple[Index, int]], constant: int = 0) -> Index:
        """`constant + Σ scale × index`, joining each `x // c * c + x % c` back into `x`."""
        terms: dict[Atom, int] = {}
        for index, scale in parts:
            constant += index.constant * scale
            for atom, coefficient in index.terms.items():
                terms[atom] = terms.get(atom, 0) + coefficient * scale
        if 0 in terms.values():
            terms = {atom: coefficient for atom, coefficient in terms.items() if coefficient}
        return Index(terms, constant)._rejoined()

    def _rejoined(self) -> Index:
        for atom, scale in self.terms.items():
            if isinstance(atom, Division) and atom.remainder:
                quotient = atom.dividend // atom.divisor
                step = scale * atom.divisor
                if quotient.terms and all(self.terms.get(a) == c * step for a, c in quotient.terms.items()):
                    return Index.combine(
                        [(self, 1), (Index({atom: 1}), -scale), (quotient, -step), (atom.dividend, scale)]
                    )
        return self

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.constant + other)
        if not other.terms:
            return Index(self.terms, self.constant + other.constant)
        if not self.terms:
            return Index(other.terms, self.constant + other.constant)
        terms = self.terms.copy()
        for atom, coefficient in other.terms.items():
            total = terms.get(atom, 0) + coefficient
            if total:
                terms[atom] = total
            else:
                del terms[atom]
        return Index(terms, self.constant + other.constant)

    def __mul__(self, scale: int) -> Index:
        if scale == 1:
            return self
        if scale == 0:
            return ZERO
        return Index({atom: c * scale for atom, c in self.terms.items()}, self.constant * scale)

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index | int) -> Index:
        return self + -other

    def __floordiv__(self, divisor: int) -> Index:
        return self._divide(divisor, remainder=False)

    def __mod__(self, divisor: int) -> Index:
        return self._divide(divisor, remainder=True)

    def _divide(self, divisor: int, remainder: bool) -> Index:
        """Divide by a positive constant."""
        whole, rest = self._multiples_of(divisor)
        low, high = rest.bounds()
        if low // divisor == high // divisor:
            return rest - low // divisor * divisor if remainder else whole + low // divisor
        divided = rest._divide_reduced(divisor, remainder)
        return divided if remainder else whole + divided

    def _divide_reduced(self, divisor: int, remainder: bool) -> Index:
        # Terms too small to carry drop out: (16 a + b) // 32 is a // 2 when b < 16.
        for step in sorted({gcd(c, divisor) for c in self.terms.values()} - {1}, reverse=True):
            coarse, fine = self._multiples_of(step)
            low, high = fine.bounds()
            if low >= 0 and high < step:
                divided = coarse._divide(divisor // step, remainder)
                return divided * step + fine if remainder else divided
        if len(self.terms) == 1:
            ((atom, coefficient),) = self.terms.items()
            if coefficient == 1 and isinstance(atom, Division):
                if not atom.remainder and not remainder:
                    return (atom.dividend + self.constant * atom.divisor) // (atom.divisor * divisor)
                if atom.remainder and remainder and atom.divisor % divisor == 0:
                    return (atom.dividend + self.constant) % divisor
        return Index({Division(self, divisor, remainder): 1})

    def _multiples_of(self, step: int) -> tuple[Index, Index]:
        """`(q, r)` with `self == q * step + r`, where `r` has the terms that `step` does not divide."""
        quotient = {atom: c // step for atom, c in self.terms.items() if c % step == 0}
        rest = {atom: c for atom, c in self.terms.items() if c % step}
        return Index(quotient, self.constant // step), Index(rest, self.constant % step)

    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value that it can take, or a range around them."""
        low = high = self.constant
        for atom, coefficient in self.terms.items():
            if isinstance(atom, IterDomain):
                least, most = atom.low, atom.extent - 1
            else:
                least, most = atom.bounds_given(*atom.operand.bounds())
            if coefficient < 0:
                least, most = most, least
            low += coefficient * least
            high += coefficient * most
        return low, high

    @property
    def domains(self) -> frozenset[IterDomain]:
        """Every axis or loop that it depends on, those inside an atom included."""
        if self._domains is None:
            found: set[IterDomain] = set()
            for atom in self.terms:
                if not isinstance(atom, IterDomain):
                    found |= atom.operand.domains
                elif not isinstance(atom, SizeDomain):
                    found.add(atom)
            self._domains = frozenset(found)
        return self._domains

    @property
    def sizes(self) -> tuple[SizeDomain, ...]:
        """In the order of their first use."""
        found: tuple[SizeDomain, ...] = ()
        for atom in self.terms:
            if isinstance(atom, SizeDomain):
                found += (atom,)
            elif not isinstance(atom, IterDomain):
                found += atom.operand.sizes + (atom.factor.sizes if isinstance(atom, Scaled) else ())
        return found and tuple(dict.fromkeys(found))

    def stride(self, domain: IterDomain) -> int | None:
        """How much it grows per step of `domain`; None when a division or a clamp makes that vary."""
        if any(not isinstance(atom, IterDomain) and domain in atom.operand.domains for atom in self.terms):
            return None
        return self.terms.get(domain, 0)

    def at(self, point: Mapping[Any, int]) -> int:
        """`point` has a value for each of its domains and sizes."""
        total = self.constant
        for atom, scale in self.terms.items():
            if isinstance(atom, IterDomain):
                total += scale * point[atom]
            elif isinstance(atom, Scaled):
                total += scale * atom.operand.at(point) * atom.factor.at(point)
            else:
                total += scale * atom.at(atom.operand.at(point))
        return total

    def substitute(self, values: Mapping[IterDomain, Index]) -> Index:
        parts, kept = [], {}
        for atom, coefficient in self.terms.items():
            if isinstance(atom, IterDomain):
                value = values.get(atom)
            elif atom.operand.domains.isdisjoint(values):
                value = None
            else:
                value = atom.of(atom.operand.substitute(values))
            if value is None:
                kept[atom] = coefficient
            else:
                parts.append((value, coefficient))
        if len(parts) == 1 and not kept:
            return parts[0][0] * parts[0][1] + self.constant
        return Index.combine([(Index(kept), 1), *parts], self.constant) if parts else self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.constant == other.constant and self.terms == other.terms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((frozenset(self.terms.items()), self.constant))
        return self._hash

    def __reduce__(self) -> tuple[type[Index], tuple[dict[Atom, int], int]]:
        return Index, (self.terms, self.constant)  # the cached hash holds in one process only

    def __repr__(self) -> str:
        parts = []
        for atom, coefficient in self.terms.items():
            name = atom.name if isinstance(atom, IterDomain) else repr(atom)
            parts.append({1: name, -1: f"-{name}"}.get(coefficient, f"{coefficient} * {name}"))
        if self.constant or not parts:
            parts.append(str(self.constant))
        return " + ".join(parts).replace("+ -", "- ")


ZERO = Index({})


def row_major_strides(shape: Sequence[int]) -> list[int]:
    return [prod(shape[dim + 1 :]) for dim in range(len(shape))]


def flatten(indices: Sequence[Index], shape: Sequence[int]) -> Index:
    """The offset of an element in a row-major array of `shape`."""
    return Index.combine(zip(indices, row_major_strides(shape), strict=True))
