"""A tensor seen with its axes in another order, so that one layer serves every memory layout."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ray_msched import ir
from ray_msched.ir import Axis, Expr, Tensor
from ray_msched.ir.sizes import Extent

# A view's axes in the order of memory, outermost first.
Order = tuple[int, ...]
Position = Sequence[Any]


@dataclass(frozen=True)
class View:
    """If it `broadcasts`, extra leading indices are ignored, and an axis of one element takes any index."""

    tensor: Tensor
    order: Order
    broadcasts: bool = True

    @staticmethod
    def of(tensor: Tensor, broadcasts: bool = True) -> View:
        return View(tensor, tuple(range(tensor.ndim)), broadcasts)

    @staticmethod
    def made(shape: Sequence[Extent], element: Callable[..., Any], name: str, order: Order) -> View:
        """`shape` and `element` are in the view's axes."""
        places = [order.index(axis) for axis in range(len(order))]
        tensor = ir.compute(
            [shape[axis] for axis in order], lambda *i: element(*(i[p] for p in places)), name
        )
        return View(tensor, order)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.tensor.shape[self.order.index(axis)] for axis in range(len(self.order)))

    def __getitem__(self, position: Position) -> Expr:
        if not self.broadcasts:
            return self.tensor[[position[axis] for axis in self.order]]
        own = position[len(position) - len(self.order) :]
        pairs = zip((own[axis] for axis in self.order), self.tensor.shape, strict=True)
        return self.tensor[[0 if size == 1 and _may_exceed(index) else index for index, size in pairs]]

    def transposed(self, axes: Sequence[int]) -> View:
        """As NumPy's `transpose`."""
        return View(self.tensor, tuple(axes.index(axis) for axis in self.order), self.broadcasts)

    def compute(
        self,
        shape: Sequence[Extent],
        element: Callable[..., Any],
        name: str,
        order: Order | None = None,
        labels: Sequence[str] = (),
    ) -> View:
        """A new tensor, in this one's order unless given another. `labels` name its axes, if they fit."""
        order = self.order if order is None else order
        tensor = View.made(shape, element, name, order).tensor
        if len(labels) == len(order):
            for axis, place in zip(tensor.axes, order, strict=True):
                axis.domain.name = labels[place]
        return View(tensor, order, self.broadcasts)

    def reduced(
        self, axes: Collection[int], reduce: Callable[..., Expr], term: Callable[[Position], Expr], name: str
    ) -> Callable[[Any], Expr]:
        """`reduce` of `term` along `axes`, to be read at a position of this view."""
        shape, along = self.shape, {axis % len(self.order) for axis in axes}
        kept = [axis for axis in self.order if axis not in along]
        steps = {
            axis: ir.reduce_axis(shape[axis], "k" if len(along) == 1 else f"k{axis}")
            for axis in self.order
            if axis in along
        }

        def element(*i: Axis) -> Expr:
            at = dict(zip(kept, i, strict=True)) | steps
            return reduce(term([at[axis] for axis in range(len(shape))]), list(steps.values()))

        result = ir.compute([shape[axis] for axis in kept], element, name)
        return lambda position: result[[position[axis] for axis in kept]]


def _may_exceed(index: Any) -> bool:
    return not (isinstance(index, Axis) and index.extent == 1)
