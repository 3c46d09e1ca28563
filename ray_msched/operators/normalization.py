"""Operators that scale by a statistic of each row."""

from __future__ import annotations

from ray_msched import ir
from ray_msched.ir import ComputeDAG
from ray_msched.operators import layers
from ray_msched.operators.common import float_input
from ray_msched.operators.layers.rows import wide


def softmax(m: int = 256, n: int = 256, dtype: str = "float32") -> ComputeDAG:
    """Softmax of each row of X (m, n)."""
    x = float_input((m, n), dtype, "X")
    return ComputeDAG([x], [layers.softmax(x)])


def norm(batch: int = 1, m: int = 256, n: int = 256, dtype: str = "float32") -> ComputeDAG:
    """The Frobenius norm of each matrix in X (batch, m, n)."""
    x = float_input((batch, m, n), dtype, "X")
    i, j = ir.reduce_axis(m, "i"), ir.reduce_axis(n, "j")
    squares = ir.compute((batch,), lambda b: ir.sum(wide(x[b, i, j]) * wide(x[b, i, j]), [i, j]), "squares")
    return ComputeDAG([x], [ir.compute((batch,), lambda b: ir.sqrt(squares[b]).astype(dtype), "norm")])


def layer_norm(
    m: int = 128, n: int = 768, eps: float = 1e-5, dtype: str = "float32", constant: bool = False
) -> ComputeDAG:
    """Layer normalisation of each row of X (m, n), with a scale and an offset (n)."""
    x = float_input((m, n), dtype, "X")
    scale, offset = (float_input((n,), dtype, name, constant) for name in ("scale", "offset"))
    return ComputeDAG([x, scale, offset], [layers.layer_norm(x, scale, offset, eps=eps, name="out")])


def rms_norm(
    m: int = 128, n: int = 768, eps: float = 1e-5, dtype: str = "float32", constant: bool = False
) -> ComputeDAG:
    """Each row of X (m, n) divided by its root mean square, times a scale (n)."""
    x = float_input((m, n), dtype, "X")
    scale = float_input((n,), dtype, "scale", constant)
    k = ir.reduce_axis(n, "k")
    gain = ir.compute((m,), lambda i: 1 / ir.sqrt(ir.sum(wide(x[i, k]) * wide(x[i, k]), k) / n + eps), "gain")
    out = ir.compute((m, n), lambda i, j: (x[i, j] * gain[i] * scale[j]).astype(dtype), "out")
    return ComputeDAG([x, scale], [out])
