"""Recurrences: tensors in which each step along one axis is computed from the step before."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from ray_msched.errors import Error
from ray_msched.ir import dtypes
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.expr import Axis, Const, Expr, Op, Read, post_order
from ray_msched.ir.promotion import as_expr, as_operand, cast
from ray_msched.ir.sizes import Extent, Size
from ray_msched.ir.tensor import Previous, Tensor, as_shape, axis_names, compute, define, is_extent, label


def scan(
    shape: Extent | Sequence[Extent],
    step: Callable[..., Any],
    initial: Any = 0,
    axis: int = 0,
    reverse: bool = False,
    name: str | None = None,
) -> Tensor:
    """The tensor whose element at `(i, j, ...)` is `step(previous, i, j, ...)`.

    `previous` is the result one step back along `axis`, without that axis, and may be read at any index.
    Before the first step it is `initial`: a scalar, or a tensor of its shape. `reverse` runs from the last
    step.
    """
    name, extents = label(name, "scan"), as_shape(shape)
    if not is_extent(axis, -len(extents)) or axis >= len(extents):
        raise Error(
            f"{name} has {len(extents)} axes, so it cannot run along axis {axis!r}. Name one of them."
        )
    if not callable(step):
        raise Error(f"{name} needs a function such as lambda previous, t, j: previous[j] + X[t, j].")
    axis, names = int(axis) % len(extents), axis_names(name, functools.partial(step, None), len(extents))
    state = extents[:axis] + extents[axis + 1 :]
    if isinstance(initial, Tensor) and initial.shape not in (state, ()):
        raise Error(
            f"{name}'s initial has shape {initial.shape}. Give a scalar, or a tensor of shape {state}."
        )
    start = initial if isinstance(initial, Tensor) else as_operand(initial)
    start = start.expr if isinstance(start, Size) else start

    def attempt(dtype: str) -> Tensor:
        axes = [Axis(IterDomain(extent, each)) for extent, each in zip(extents, names, strict=True)]
        previous = _Step(Previous(name, extents, dtype, axis), axes[axis], start)
        body = as_expr(step(previous, *_flipped(axes, extents, axis if reverse else None)))
        return define(name, axes, cast(body, dtypes.promote(body.dtype, dtype)), previous.earlier)

    dtype = _first_guess(attempt, start)
    while (result := attempt(dtype)).dtype != dtype:
        dtype = result.dtype
    return compute(extents, lambda *i: result[_flipped(i, extents, axis)], name) if reverse else result


class _Step:
    """What a step's function gets as `previous`."""

    def __init__(self, earlier: Previous, time: Axis, initial: Any) -> None:
        self.earlier, self._time, self._initial = earlier, time, initial
        self.shape = earlier.shape[: earlier.axis] + earlier.shape[earlier.axis + 1 :]
        self.dtype = earlier.dtype

    def __getitem__(self, key: Any) -> Expr:
        indices = Tensor("previous", self.shape, self.dtype)[key].args
        axis, initial = self.earlier.axis, self._initial
        if isinstance(initial, Tensor):
            initial = initial[indices if initial.shape else ()]
        first = (
            cast(initial, self.dtype)
            if isinstance(initial, Expr)
            else Const(dtypes.round_scalar(initial, self.dtype), self.dtype)
        )
        before = Read(self.earlier, (*indices[:axis], self._time - 1, *indices[axis:]))
        return Op("where", [self._time >= 1, before, first], self.dtype)

    def _needs_an_index(self, *_: Any) -> NoReturn:
        raise Error(
            f"previous has shape {self.shape}. Index it, as in previous[j], or previous[()] if it has no "
            "axes."
        )

    __iter__ = __neg__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = (
        _needs_an_index
    )


def _flipped(axes: Sequence[Expr], extents: Sequence[int], axis: int | None) -> list[Expr]:
    return [extents[dim] - 1 - each if dim == axis else each for dim, each in enumerate(axes)]


def _first_guess(attempt: Callable[[str], Tensor], initial: Any) -> str:
    """A Python scalar is weak, so the state begins in the type of the data that the step reads."""
    if isinstance(initial, Tensor | Expr):
        return initial.dtype
    try:
        body = attempt("float32").body
    except Error:  # as with bitwise operators
        body = attempt("int64").body
    assert body is not None
    nodes = post_order(body)
    in_index = {
        each for node in nodes if isinstance(node, Read) for arg in node.args for each in post_order(arg)
    }
    read = [
        n.dtype
        for n in nodes
        if isinstance(n, Read) and n not in in_index and not isinstance(n.tensor, Previous)
    ]
    return dtypes.result_type(list(filter(dtypes.is_float, read)) or read, [initial])
