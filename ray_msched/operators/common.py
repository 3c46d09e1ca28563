"""What several operators share: activations, biases and float inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import sqrt

from ray_msched import ir
from ray_msched.errors import Error
from ray_msched.ir import Expr, Tensor
from ray_msched.ir.dtypes import is_float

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


def float_input(shape: Sequence[int], dtype: str, name: str, constant: bool = False) -> Tensor:
    tensor = ir.placeholder(shape, dtype, name, constant=constant)
    if not is_float(tensor.dtype):
        raise Error(f"this operator is defined for floats, not {tensor.dtype}. Use dtype=float32, for one.")
    return tensor
