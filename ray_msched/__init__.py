"""An auto-scheduler for tensor programs, on Ray."""

import importlib
from typing import TYPE_CHECKING, Any

from ray_msched.errors import Error, IllegalStep, NotTuned
from ray_msched.ir import (
    ComputeDAG,
    Size,
    Tensor,
    abs,
    argmax,
    argmin,
    compute,
    cos,
    erf,
    exp,
    floor,
    log,
    max,
    maximum,
    min,
    minimum,
    placeholder,
    pow,
    reduce_axis,
    reshape,
    round,
    scan,
    sin,
    size,
    sqrt,
    sum,
    tanh,
    where,
)
from ray_msched.operators import workload
from ray_msched.operators.layers import attention, avg_pool, conv, layer_norm, max_pool, softmax

if TYPE_CHECKING:
    from ray_msched.pytorch.api import compile_model, tune_model
    from ray_msched.pytorch.freshness import refresh_weights
    from ray_msched.runtime import Kernel, load_kernel
    from ray_msched.schedule import Schedule
    from ray_msched.target import Target
    from ray_msched.tuning.api import tune, tune_many
    from ray_msched.tuning.kernels import build, load
    from ray_msched.tuning.result import TuneResult

__all__ = [
    "ComputeDAG",
    "Error",
    "IllegalStep",
    "Kernel",
    "NotTuned",
    "Schedule",
    "Size",
    "Target",
    "Tensor",
    "TuneResult",
    "abs",
    "argmax",
    "argmin",
    "attention",
    "avg_pool",
    "build",
    "compile_model",
    "compute",
    "conv",
    "cos",
    "erf",
    "exp",
    "floor",
    "layer_norm",
    "load",
    "load_kernel",
    "log",
    "max",
    "max_pool",
    "maximum",
    "min",
    "minimum",
    "placeholder",
    "pow",
    "reduce_axis",
    "refresh_weights",
    "reshape",
    "round",
    "scan",
    "sin",
    "size",
    "softmax",
    "sqrt",
    "sum",
    "tanh",
    "tune",
    "tune_many",
    "tune_model",
    "where",
    "workload",
]

# These load on first use, so that stating a computation costs no more than importing NumPy.
_FOLDERS = ("analysis", "cluster", "codegen", "database", "runtime", "schedule", "search", "space", "target")
_HOMES = {
    "Kernel": "runtime",
    "Schedule": "schedule",
    "Target": "target",
    "TuneResult": "tuning.result",
    "build": "tuning.kernels",
    "load": "tuning.kernels",
    "load_kernel": "runtime",
    "refresh_weights": "pytorch.freshness",
    "tune": "tuning.api",
    "tune_many": "tuning.api",
    "tune_model": "pytorch.api",
    "compile_model": "pytorch.api",
}


def __getattr__(name: str) -> Any:
    if name in _FOLDERS:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_FOLDERS])
