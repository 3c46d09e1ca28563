"""Pooling over square windows of a channels-last image."""

from __future__ import annotations

from collections.abc import Callable

from ray_msched import ir
from ray_msched.ir import ComputeDAG, Expr, Tensor
from ray_msched.ir.normal_form import identity
from ray_msched.operators.common import float_input, padded, taps, window, window_counts


def _pool(image: Tensor, reduction: Callable[..., Expr], kernel: int, stride: int) -> Tensor:
    offsets = taps(2, kernel)
    return ir.compute(
        (image.shape[0], *window_counts(image, kernel, stride), image.shape[-1]),
        lambda n, h, w, c: reduction(image[n, *window([h, w], offsets, stride), c], offsets),
        "pool",
    )


def max_pool2d(
    n: int = 1,
    h: int = 112,
    w: int = 112,
    c: int = 64,
    kernel: int = 3,
    stride: int = 2,
    padding: int = 1,
    dtype: str = "float32",
) -> ComputeDAG:
    """The greatest value in each window of X (n, h, w, c)."""
    x = ir.placeholder((n, h, w, c), dtype, "X")
    return ComputeDAG(
        [x], [_pool(padded(x, padding, identity("max", x.dtype).value), ir.max, kernel, stride)]
    )


def avg_pool2d(
    n: int = 1,
    h: int = 112,
    w: int = 112,
    c: int = 64,
    kernel: int = 3,
    stride: int = 2,
    padding: int = 1,
    dtype: str = "float32",
) -> ComputeDAG:
    """The mean of each window of X (n, h, w, c), in which padding counts as zeros."""
    x = float_input((n, h, w, c), dtype, "X")
    total = _pool(padded(x, padding), ir.sum, kernel, stride)
    return ComputeDAG([x], [ir.compute(total.shape, lambda n, h, w, c: total[n, h, w, c] / kernel**2, "out")])
