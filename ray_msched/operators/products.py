"""Matrix products, and attention."""

from __future__ import annotations

from ray_msched import ir
from ray_msched.ir import ComputeDAG
from ray_msched.operators import layers
from ray_msched.operators.common import epilogue, float_input


def matmul(
    m: int = 512, n: int = 512, k: int = 512, dtype: str = "float32", constant: bool = False
) -> ComputeDAG:
    """A (m, k) times B (k, n)."""
    a = ir.placeholder((m, k), dtype, "A")
    b = ir.placeholder((k, n), dtype, "B", constant=constant)
    r = ir.reduce_axis(k, "k")
    return ComputeDAG([a, b], [ir.compute((m, n), lambda i, j: ir.sum(a[i, r] * b[r, j], r), "C")])


def batch_matmul(
    batch: int = 1, m: int = 128, n: int = 128, k: int = 128, dtype: str = "float32", constant: bool = False
) -> ComputeDAG:
    """A (batch, m, k) times B (batch, k, n)."""
    x = ir.placeholder((batch, m, k), dtype, "A")
    y = ir.placeholder((batch, k, n), dtype, "B", constant=constant)
    r = ir.reduce_axis(k, "k")
    product = ir.compute((batch, m, n), lambda b, i, j: ir.sum(x[b, i, r] * y[b, r, j], r), "C")
    return ComputeDAG([x, y], [product])


def dense(
    m: int = 128,
    n: int = 768,
    k: int = 768,
    bias: bool = True,
    activation: str = "relu",
    dtype: str = "float32",
    constant: bool = False,
) -> ComputeDAG:
    """A linear layer: X (m, k) times the transpose of W (n, k), then a bias and an activation."""
    x = ir.placeholder((m, k), dtype, "X")
    weight = ir.placeholder((n, k), dtype, "W", constant=constant)
    offsets = ir.placeholder((n,), dtype, "bias", constant=constant) if bias else None
    r = ir.reduce_axis(k, "k")
    product = ir.compute((m, n), lambda i, j: ir.sum(x[i, r] * weight[j, r], r), "product")
    return ComputeDAG(
        [x, weight, offsets] if offsets else [x, weight], [epilogue(product, offsets, activation)]
    )


def transpose_batch_matmul(
    batch: int = 1, seq: int = 128, heads: int = 12, dim: int = 64, dtype: str = "float32"
) -> ComputeDAG:
    """Scores (batch, heads, seq, seq) from Q and V (batch, seq, heads, dim), both transposed first."""
    q, v = (ir.placeholder((batch, seq, heads, dim), dtype, name) for name in "QV")
    qt = ir.compute((batch, heads, seq, dim), lambda b, h, i, k: q[b, i, h, k], "QT")
    vt = ir.compute((batch, heads, dim, seq), lambda b, h, k, j: v[b, j, h, k], "VT")
    r = ir.reduce_axis(dim, "k")
    scores = ir.compute(
        (batch, heads, seq, seq), lambda b, h, i, j: ir.sum(qt[b, h, i, r] * vt[b, h, r, j], r), "scores"
    )
    return ComputeDAG([q, v], [scores])


def attention(
    batch: int = 1,
    heads: int = 12,
    seq: int = 128,
    dim: int = 64,
    causal: bool = False,
    dtype: str = "float32",
) -> ComputeDAG:
    """Scaled dot-product attention on Q, K and V (batch, heads, seq, dim)."""
    query, key, value = (float_input((batch, heads, seq, dim), dtype, name) for name in "QKV")
    return ComputeDAG([query, key, value], [layers.attention(query, key, value, causal=causal, name="out")])
