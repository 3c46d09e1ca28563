"""Iteration domains, and the one split and one merge that reshape and scheduling share."""

from __future__ import annotations

from typing import NamedTuple

from ray_msched.errors import IllegalStep


class IterDomain:
    """The integers in `[0, extent)`: an axis of a tensor, or a loop. Compared by identity.

    `rfactor_product` marks the domains of a transform that defines a tensor's logical shape (a reshape or
    an rfactor), as opposed to one that only changes its loops. It is never inherited.
    `is_broadcast` marks an axis of one element that selects nothing, so that a reshape may drop it.
    `is_ordered` marks a scan's axis, and the loops made from it, whose iterations must run in order.
    """

    __slots__ = ("extent", "is_broadcast", "is_ordered", "is_reduction", "name", "rfactor_product")

    def __init__(
        self,
        extent: int,
        name: str = "i",
        is_reduction: bool = False,
        is_broadcast: bool = False,
        rfactor_product: bool = False,
        is_ordered: bool = False,
    ) -> None:
        self.is_ordered = is_ordered
        self.extent = extent
        self.name = name
        self.is_reduction = is_reduction
        self.is_broadcast = is_broadcast
        self.rfactor_product = rfactor_product

    def __repr__(self) -> str:
        return f"{self.name}[{self.extent}]"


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
