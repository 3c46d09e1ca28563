"""Pooling over square windows of a channels-last image."""

from __future__ import annotations

from ray_msched import ir
from ray_msched.ir import ComputeDAG
from ray_msched.operators import layers
from ray_msched.operators.common import float_input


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
    return ComputeDAG([x], [layers.max_pool(x, kernel, stride=stride, padding=padding)])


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
    return ComputeDAG([x], [layers.avg_pool(x, kernel, stride=stride, padding=padding, name="out")])
