"""What to compute: expressions, tensors, their analysis, and the reference that kernels are held to."""

from ray_msched.ir.analyzer import AccessAnalyzer
from ray_msched.ir.dag import ComputeDAG
from ray_msched.ir.expr import Axis, Expr, Op, Read, Reduce
from ray_msched.ir.functions import (
    abs,
    argmax,
    argmin,
    cos,
    erf,
    exp,
    floor,
    log,
    max,
    maximum,
    min,
    minimum,
    pow,
    round,
    sin,
    sqrt,
    sum,
    tanh,
    where,
)
from ray_msched.ir.reshape import reshape
from ray_msched.ir.scan import scan
from ray_msched.ir.sizes import Size, size
from ray_msched.ir.tensor import Tensor, compute, placeholder, reduce_axis

__all__ = [
    "AccessAnalyzer",
    "Axis",
    "ComputeDAG",
    "Expr",
    "Op",
    "Read",
    "Reduce",
    "Size",
    "Tensor",
    "abs",
    "argmax",
    "argmin",
    "compute",
    "cos",
    "erf",
    "exp",
    "floor",
    "log",
    "max",
    "maximum",
    "min",
    "minimum",
    "placeholder",
    "pow",
    "reduce_axis",
    "reshape",
    "round",
    "scan",
    "sin",
    "size",
    "sqrt",
    "sum",
    "tanh",
    "where",
]
