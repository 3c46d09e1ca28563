"""Tensors: inputs, and computations that give each element as an expression of its position."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from ray_msched.errors import Error
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.dtypes import dtype_name, is_integer
from ray_msched.ir.expr import Axis, Expr, Read
from ray_msched.ir.limits import check_depth, check_size
from ray_msched.ir.promotion import as_expr, cast
from ray_msched.ir.sizes import Extent, Size, capacity_of, sizes_in
from ray_msched.ir.walk import deduplicate, depths, free_domains, reads


class Tensor:
    """Made by `placeholder`, `compute` or `reshape`. Hashed by identity; its name is only a label.

    An extent in `shape` is a whole number or a Size, and `capacity` has the greatest value of each.
    A scan's body reads the scan's own earlier elements through `previous`, a `Previous` of the same shape.
    """

    __slots__ = ("axes", "body", "capacity", "constant", "dtype", "name", "previous", "shape")

    def __init__(
        self,
        name: str,
        shape: Sequence[Extent],
        dtype: str,
        axes: Sequence[Axis] = (),
        body: Expr | None = None,
        constant: bool = False,
        previous: Previous | None = None,
    ) -> None:
        self.previous = previous
        self.name = name
        self.shape: tuple[Any, ...] = tuple(shape)
        self.capacity = tuple(map(capacity_of, shape))
        self.dtype = dtype
        self.axes = tuple(axes)
        self.body = body
        self.constant = constant

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, key: Any) -> Expr:
        indices = key if isinstance(key, tuple | list) else (key,)
        if len(indices) != self.ndim:
            raise Error(
                f"{self.name} has shape {self.shape}, so it takes {self.ndim} indices, not {len(indices)}. "
                "Give one for each axis, in one pair of brackets."
            )
        return Read(self, [self._index(index) for index in indices])

    def _index(self, index: Any) -> Expr:
        if index is None or index is Ellipsis or isinstance(index, slice):
            raise Error(f"{self.name} is read one element at a time. Use an axis in place of {index!r}.")
        expr = as_expr(index)
        if not is_integer(expr.dtype):
            raise Error(
                f"{self.name} is indexed by {expr}, which is {expr.dtype}. Indices are integers: "
                'divide with //, or convert with .astype("int64").'
            )
        return cast(expr, "int64")

    def _needs_an_index(self, *_: Any, **__: Any) -> NoReturn:
        raise Error(
            f"{self.name} is a whole tensor: it cannot be iterated over or used in arithmetic. "
            f"Work on its elements, as in ms.compute({self.shape}, lambda *i: {self.name}[i] * 2)."
        )

    __iter__ = __neg__ = __matmul__ = __pow__ = __lt__ = __le__ = __gt__ = __ge__ = _needs_an_index
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _needs_an_index
    __truediv__ = __rtruediv__ = __array_ufunc__ = __array_function__ = _needs_an_index

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"


class Previous(Tensor):
    """Stands for a scan inside its own body, one step back along `axis`. So the graph has no cycle."""

    __slots__ = ("axis",)

    def __init__(self, name: str, shape: Sequence[Extent], dtype: str, axis: int) -> None:
        super().__init__(f"{name}_previous", shape, dtype)
        self.axis = axis


def placeholder(
    shape: Extent | Sequence[Extent],
    dtype: Any = "float32",
    name: str | None = None,
    *,
    constant: bool = False,
) -> Tensor:
    """An input. A `constant` one, such as a weight, may be packed once ahead of the kernel's calls."""
    tensor = Tensor(label(name, "input"), as_shape(shape), dtype_name(dtype), constant=bool(constant))
    check_size(tensor.name, tensor.shape, tensor.dtype)
    if constant and sizes_in(tensor.shape):
        raise Error(
            f"{tensor} is constant, so its shape cannot vary. Fix its extents, or drop constant=True."
        )
    return tensor


def reduce_axis(extent: Extent, name: str | None = None) -> Axis:
    """An axis over `range(extent)`, for `sum`, `max` or `min` to run along."""
    if not (is_extent(extent) or isinstance(extent, Size)):
        raise Error(f"the extent of an axis is a whole number from 0 up, not {extent!r}.")
    return Axis(IterDomain(_checked(extent), label(name, "k"), is_reduction=True))


def compute(
    shape: Extent | Sequence[Extent], function: Callable[..., Any], name: str | None = None
) -> Tensor:
    """The tensor whose element at `(i, j, ...)` is `function(i, j, ...)`."""
    name, extents = label(name, "compute"), as_shape(shape)
    check_size(name, extents, "int8")
    names = axis_names(name, function, len(extents))
    axes = [Axis(IterDomain(extent, axis)) for extent, axis in zip(extents, names, strict=True)]
    return define(name, axes, as_expr(function(*axes)))


def define(name: str, axes: Sequence[Axis], body: Expr, previous: Previous | None = None) -> Tensor:
    """A computed tensor, checked."""
    shape = tuple(axis.extent for axis in axes)
    check_size(name, shape, body.dtype)
    check_depth(name, depths(body)[body])
    if stray := free_domains(body)[body] - {axis.domain for axis in axes}:
        domain = min(stray, key=repr)
        fix = (
            f"Reduce over it, as in ms.sum(..., axis={domain.name})."
            if domain.is_reduction
            else "It belongs to another compute: read that tensor instead."
        )
        raise Error(f"{name} depends on the axis {domain.name}, which is not one of its own. {fix}")
    if any(isinstance(read.tensor, Previous) and read.tensor is not previous for read in reads(body)):
        raise Error(f"{name} reads a scan's `previous` outside that scan's step. Write it within the step.")
    return Tensor(name, shape, body.dtype, axes, deduplicate(body), previous=previous)


def label(name: Any, default: str) -> str:
    if name is not None and not isinstance(name, str):
        raise Error(f"a name is a string, not {name!r}.")
    return name or default


def is_extent(value: Any, least: int = 0) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value >= least)


def as_shape(shape: Any, least: int = 0) -> tuple[Any, ...]:
    extents = shape.tolist() if isinstance(shape, np.ndarray) else shape
    extents = extents if isinstance(extents, list | tuple) else [extents]
    if not all(is_extent(extent, least) or isinstance(extent, Size) for extent in extents):
        raise Error(f"{shape!r} is not a shape. Give a tuple of whole numbers from 0 up, such as (8, 4).")
    return tuple(map(_checked, extents))


def _checked(extent: Any) -> Extent:
    if not isinstance(extent, Size):
        return int(extent)
    if extent.least < 1:
        raise Error(
            f"the extent {extent} may be as low as {extent.least}. Narrow its sizes until it is at least 1."
        )
    return extent


def axis_names(name: str, function: Callable[..., Any], rank: int) -> list[str]:
    if not callable(function):
        raise Error(
            f"{name} needs a function of its position, such as lambda i, j: A[i, j], not {function!r}."
        )
    try:
        arguments = inspect.signature(function).bind(*range(rank)).arguments
    except ValueError:  # a built-in that does not tell its signature
        arguments = {"i": range(rank)}
    except TypeError:
        raise Error(
            f"{name} has {rank} axes, but its function takes {inspect.signature(function)}. "
            "Give it one parameter for each axis, or write lambda *i."
        ) from None
    names = []
    for parameter, bound in arguments.items():
        names += [parameter] if isinstance(bound, int) else [f"{parameter}{n}" for n in range(len(bound))]
    return names
