"""Iteration domains, and the one split and one merge that reshape and scheduling share."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

from ray_msched.errors import IllegalStep

if TYPE_CHECKING:
    from ray_msched.ir.sizes import Extent


class IterDomain:
    """The integers in `[0, extent)`: an axis of a tensor, or a loop. Compared by identity.

    Its `length` may depend on sizes. `extent` is then the greatest length, and guards cut it to the real one.
    `rfactor_product` marks the domains of a transform that defines a tensor's logical shape (a reshape or
    an rfactor), as opposed to one that only changes its loops. It is never inherited.
    `is_broadcast` marks an axis of one element that selects nothing, so that a reshape may drop it.
    `is_ordered` marks a scan's axis, and the loops made from it, whose iterations must run in order.
    """

    __slots__ = ("extent", "is_broadcast", "is_ordered", "is_reduction", "length", "name", "rfactor_product")
    low = 0

    def __init__(
        self,
        extent: Extent,
        name: str = "i",
        is_reduction: bool = False,
        is_broadcast: bool = False,
        rfactor_product: bool = False,
        is_ordered: bool = False,
    ) -> None:
        self.is_ordered = is_ordered
        self.length: Any = extent
        self.extent: int = extent if isinstance(extent, int) else extent.most
        self.name = name
        self.is_reduction = is_reduction
        self.is_broadcast = is_broadcast
        self.rfactor_product = rfactor_product

    def __repr__(self) -> str:
        return f"{self.name}[{self.length}]"

    @property
    def varies(self) -> bool:
        return not isinstance(self.length, int)


class SizeDomain(IterDomain):
    """A size as an atom of the index algebra: one value from `low` to `high`, for a whole call."""

    __slots__ = ("high", "low", "typical")

    def __init__(self, name: str, low: int, high: int, typical: tuple[int, ...]) -> None:
        super().__init__(high + 1, name)
        self.low, self.high, self.typical = low, high, typical

    def __reduce__(self) -> tuple[Any, ...]:
        return size_domain, (self.name, self.low, self.high, self.typical)

    def __repr__(self) -> str:
        return f"{self.name}={self.low}..{self.high}"


@functools.cache
def size_domain(name: str, low: int, high: int, typical: tuple[int, ...]) -> SizeDomain:
    """Sizes that are declared alike are one."""
    return SizeDomain(name, low, high, typical)


class Split(NamedTuple):
    """`whole = outer * inner.extent + inner`. The pieces may cover more than `whole`."""

    whole: IterDomain
    outer: IterDomain
    inner: IterDomain


class Merge(NamedTuple):
    """`outer, inner = divmod(whole, inner.extent)`."""

    whole: IterDomain
    outer: IterDomain
    inner: IterDomain


def split(whole: IterDomain, factor: int, *, inside: bool = True, rfactor_product: bool = False) -> Split:
    """Split into `factor` and `ceil(extent / factor)`, with the factor inside or outside."""
    if type(factor) is not int or factor < 1:
        raise IllegalStep(f"cannot split {whole} by {factor!r}: a factor is a whole number from 1 up.")
    rest = -(-whole.extent // factor)
    outer, inner = (rest, factor) if inside else (factor, rest)
    if rfactor_product:
        if whole.extent % factor:
            raise IllegalStep(f"cannot split the shape of {whole} by {factor}: only a loop may have a tail.")
        whole.rfactor_product = True
    return Split(
        whole,
        IterDomain(
            outer, whole.name + "0", whole.is_reduction, whole.is_broadcast, rfactor_product, whole.is_ordered
        ),
        IterDomain(
            inner, whole.name + "1", whole.is_reduction, whole.is_broadcast, rfactor_product, whole.is_ordered
        ),
    )


def merge(outer: IterDomain, inner: IterDomain, *, rfactor_product: bool = False) -> Merge:
    """Merge two domains into one of their product's extent."""
    if outer.is_reduction != inner.is_reduction:
        raise IllegalStep(
            f"cannot fuse {outer} with {inner}: one is a reduction and the other is not. "
            "Fuse loops of one kind only."
        )
    if rfactor_product:
        outer.rfactor_product = inner.rfactor_product = True
    whole = IterDomain(
        outer.extent * inner.extent,
        f"{outer.name}_{inner.name}",
        outer.is_reduction,
        outer.is_broadcast and inner.is_broadcast,
        rfactor_product,
        outer.is_ordered or inner.is_ordered,
    )
    return Merge(whole, outer, inner)
