"""Extents that vary from call to call, within bounds."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NoReturn, TypeAlias

from ray_msched.errors import Error
from ray_msched.ir.affine import as_index, from_index
from ray_msched.ir.domain import IterDomain, SizeDomain, size_domain
from ray_msched.ir.expr import Const, Expr, Op, SizeValue
from ray_msched.ir.index import Division, Index

_LARGEST = 2**40


def size(name: str, low: int, high: int, typical: Sequence[int] | None = None) -> Any:
    """An extent from `low` to `high`, both included. Tuning times the `typical` values, if there are any."""
    if not isinstance(name, str) or not re.fullmatch(r"[^\s=]+", name):
        raise Error(f"a size's name is one word, as in ms.size('n', 1, 512), not {name!r}.")
    if not (_is_whole(low) and _is_whole(high) and 1 <= low <= high <= _LARGEST):
        raise Error(
            f"the size {name} cannot run from {low!r} to {high!r}. Give whole numbers from 1 up, in order."
        )
    usual = list(typical) if isinstance(typical, Iterable) else [] if typical is None else [typical]
    if not all(_is_whole(each) and low <= each <= high for each in usual):
        raise Error(f"the typical values of {name} are {typical!r}. List whole numbers from {low} to {high}.")
    if low == high:
        return int(low)
    return Size(SizeValue(size_domain(name, int(low), int(high), tuple(sorted(set(map(int, usual)))))))


def size_from_text(name: str, text: str) -> Any:
    """The size that a spec writes as `1..512`, or autocorrect as `1…512`; None for any other text."""
    match = re.fullmatch(r"(\d+)\s*(?:\.\.\.?|…)\s*(\d+)", text, re.ASCII)
    return size(name, int(match[1]), int(match[2])) if match else None


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _arithmetic(op: str, reflected: bool = False) -> Callable[..., Any]:
    def build(*operands: Any) -> Any:
        from ray_msched.ir.promotion import apply  # which takes sizes as operands

        if not all(isinstance(each, Size | Real) for each in operands):
            return NotImplemented
        operands = tuple(int(each) if _is_whole(each) else each for each in operands)
        result = apply(op, *(reversed(operands) if reflected else operands))
        index = as_index(result)
        return Size(result) if index is None else extent_of(index)

    return build


def _comparison(op: str, holds: Callable[[int], bool]) -> Callable[..., Any]:
    def build(self: Size, other: Any) -> Any:
        from ray_msched.ir.promotion import apply

        if not isinstance(other, Size | Real):
            return NotImplemented
        if isinstance(excess := self - other, int):
            return holds(excess)
        low, high = excess.index.bounds() if excess.index else (-1, 1)
        if len(outcomes := {holds(each) for each in (low, high, min(max(0, low), high))}) == 1:
            return outcomes.pop()
        test = apply(op, self, other)
        return _Equality(op, test.args, "bool") if op in ("eq", "ne") else test

    return build


class _Equality(Op):
    """A test in an expression. To Python, two extents are equal only if they always are."""

    __slots__ = ()

    def __bool__(self) -> bool:  # type: ignore[override]
        return self.op == "ne"


class Size:
    """A size, or arithmetic on sizes. In an expression it is weak, as a Python number is."""

    __slots__ = ("expr", "index")
    __array_ufunc__ = None  # so that a NumPy integer leaves the arithmetic to this class

    def __init__(self, expr: Expr) -> None:
        self.expr, self.index = expr, as_index(expr)

    @property
    def least(self) -> int:
        return index_of(self).bounds()[0]

    @property
    def most(self) -> int:
        return index_of(self).bounds()[1]

    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", True)
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", True)
    __mul__, __rmul__ = _arithmetic("mul"), _arithmetic("mul", True)
    __truediv__, __rtruediv__ = _arithmetic("div"), _arithmetic("div", True)
    __floordiv__, __rfloordiv__ = _arithmetic("floordiv"), _arithmetic("floordiv", True)
    __mod__, __rmod__ = _arithmetic("mod"), _arithmetic("mod", True)
    __pow__, __rpow__ = _arithmetic("pow"), _arithmetic("pow", True)
    __neg__ = _arithmetic("neg")
    __lt__, __le__ = _comparison("lt", lambda x: x < 0), _comparison("le", lambda x: x <= 0)
    __gt__, __ge__ = _comparison("gt", lambda x: x > 0), _comparison("ge", lambda x: x >= 0)
    __eq__, __ne__ = _comparison("eq", lambda x: x == 0), _comparison("ne", lambda x: x != 0)

    def __hash__(self) -> int:
        return hash(self.index or self.expr)

    def __bool__(self) -> bool:
        return bool(self > 0 or self < 0)

    def __index__(self) -> NoReturn:
        raise Error(
            f"the size {self} is not a number until the kernel runs. Use it as an extent or in an "
            "expression, with ms.sqrt and its like in place of the math module."
        )

    def __repr__(self) -> str:
        return repr(self.index or self.expr)


Extent: TypeAlias = int | Size


def index_of(extent: Extent) -> Index:
    if isinstance(extent, int):
        return Index.of(extent)
    if extent.index is None or not _is_extent(extent.index):
        raise Error(
            f"{extent} cannot be an extent. Use a sum, a multiple or a floor quotient of sizes; for a "
            "product, give each factor an axis of its own."
        )
    return extent.index


def _is_extent(index: Index) -> bool:
    return all(
        isinstance(atom, IterDomain)
        or (isinstance(atom, Division) and not atom.remainder and _is_extent(atom.dividend))
        for atom in index.terms
    )


def extent_of(index: Index) -> Any:
    return Size(from_index(index, {})) if index.terms else index.constant


def expr_of(extent: Extent) -> Expr:
    return Const(extent, "int64") if isinstance(extent, int) else extent.expr


def capacity_of(extent: Extent) -> int:
    return extent if isinstance(extent, int) else extent.most


def tiles_in(extent: Extent, tile: int) -> Any:
    return (extent + tile - 1) // tile


def has_tail(extent: Extent, tile: int) -> bool:
    """Whether its last tile may be a partial one."""
    return bool(extent % tile != 0)


def sizes_in(extents: Iterable[Extent]) -> tuple[SizeDomain, ...]:
    found = (size for each in extents if not isinstance(each, int) for size in index_of(each).sizes)
    return tuple(dict.fromkeys(found))


def shape_at(shape: Sequence[Extent], values: Mapping[SizeDomain, int]) -> tuple[int, ...]:
    return tuple(each if isinstance(each, int) else index_of(each).at(values) for each in shape)


def solved(lengths: Iterable[tuple[Extent, int]]) -> dict[SizeDomain, int]:
    """The sizes that follow from some extents' actual lengths. Nothing checks that those agree."""
    values: dict[SizeDomain, int] = {}
    pending = [(index_of(extent), length) for extent, length in lengths if not isinstance(extent, int)]
    for _ in pending:
        for index, length in pending:
            unknown = [each for each in index.sizes if each not in values]
            if len(unknown) == 1 and (scale := index.terms.get(unknown[0])):
                rest = index - Index({unknown[0]: scale})
                if unknown[0] not in rest.sizes:
                    values[unknown[0]] = (length - rest.at(values)) // scale
    return values


def encode_extent(extent: Extent, sizes: Sequence[SizeDomain]) -> Any:
    """A number, or a constant and terms, each `[scale, size's number]` or `[scale, dividend, divisor]`."""

    def term(atom: Any, scale: int) -> list[Any]:
        if isinstance(atom, Division):
            return [scale, encode_extent(extent_of(atom.dividend), sizes), atom.divisor]
        return [scale, sizes.index(atom)]

    index = index_of(extent)
    return [index.constant, *(term(*each) for each in index.terms.items())] if index.terms else extent


def decode_extent(stored: Any, sizes: Sequence[Extent]) -> Any:
    if not isinstance(stored, list):
        return stored
    total = stored[0]
    for scale, operand, *divisor in stored[1:]:
        total = total + scale * (decode_extent(operand, sizes) // divisor[0] if divisor else sizes[operand])
    return total
