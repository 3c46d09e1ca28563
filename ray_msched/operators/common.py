"""What several operators share: activations, padding and the geometry of a sliding window."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from math import sqrt

from ray_msched import ir
from ray_msched.errors import Error
from ray_msched.ir import Axis, Expr, Tensor
from ray_msched.ir.dtypes import Scalar, is_float

ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "none": lambda x: x,
    "relu": lambda x: ir.maximum(x, 0),
    "gelu": lambda x: 0.5 * x * (1 + ir.erf(x * sqrt(0.5))),
    "silu": lambda x: x / (1 + ir.exp(-x)),
    "sigmoid": lambda x: 1 / (1 + ir.exp(-x)),
    "tanh": ir.tanh,
}


def epilogue(tensor: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """Add a bias along the last axis and apply an activation, where there are any."""
    if activation not in ACTIVATIONS:
        raise Error(f"there is no activation {activation!r}. Use one of: {', '.join(ACTIVATIONS)}.")
    if bias is None and activation == "none":
        return tensor
    activate = ACTIVATIONS[activation]
    return ir.compute(
        tensor.shape, lambda *i: activate(tensor[i] if bias is None else tensor[i] + bias[i[-1]]), "out"
    )


def all_of(tests: Sequence[Expr]) -> Expr:
    return reduce(operator.and_, tests)


def scaled(axis: Expr, factor: int) -> Expr:
    return axis if factor == 1 else axis * factor


def padded(image: Tensor, padding: int, fill: Scalar = 0) -> Tensor:
    """Pad both ends of every axis between the batch and the channels."""
    if not padding:
        return image
    batch, *sizes, channels = image.shape

    def element(n: Axis, *i: Axis) -> Expr:
        *place, c = i
        inside = [(x >= padding) & (x < size + padding) for x, size in zip(place, sizes, strict=True)]
        return ir.where(all_of(inside), image[n, *(x - padding for x in place), c], fill)

    return image_compute((batch, *(size + 2 * padding for size in sizes), channels), element, "padded")


def image_compute(shape: Sequence[int], element: Callable[..., Expr], name: str) -> Tensor:
    """`compute` for a channels-last image, with the customary names for its axes."""
    named: dict[int, Callable[..., Expr]] = {
        3: lambda n, w, c: element(n, w, c),
        4: lambda n, h, w, c: element(n, h, w, c),
        5: lambda n, d, h, w, c: element(n, d, h, w, c),
    }
    return ir.compute(shape, named[len(shape)], name)


def taps(rank: int, kernel: int) -> list[Axis]:
    return [ir.reduce_axis(kernel, f"r{name}") for name in "dhw"[-rank:]]


def window(place: Sequence[Expr], offsets: Sequence[Axis], stride: int, dilation: int = 1) -> list[Expr]:
    """Where in the padded image one tap of one output lies."""
    return [scaled(x, stride) + scaled(r, dilation) for x, r in zip(place, offsets, strict=True)]


def window_counts(image: Tensor, kernel: int, stride: int, dilation: int = 1) -> list[int]:
    """How many windows fit along each spatial axis of a padded image."""
    span = dilation * (kernel - 1) + 1
    sizes = image.shape[1:-1]
    if span > min(sizes):
        raise Error(
            f"a window that spans {span} does not fit in the padded image, of size {sizes}. "
            "Use a smaller kernel, or more padding."
        )
    return [(size - span) // stride + 1 for size in sizes]


def float_input(shape: Sequence[int], dtype: str, name: str, constant: bool = False) -> Tensor:
    tensor = ir.placeholder(shape, dtype, name, constant=constant)
    if not is_float(tensor.dtype):
        raise Error(f"this operator is defined for floats, not {tensor.dtype}. Use dtype=float32, for one.")
    return tensor
