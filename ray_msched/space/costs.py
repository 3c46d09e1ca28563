"""Rough costs, in cycles, on a current out-of-order core. They rank; measurements decide."""

from __future__ import annotations

from ray_msched.ir.expr import Op

_CHEAP = 0.4
_ACCUMULATE_LATENCY = 4
# Per vector, for the operations that have a vector form.
_VECTOR = {"div": 4, "sqrt": 5, "exp": 7, "log": 9, "tanh": 14, "erf": 16, "floor": 2.5, "round": 2}
# Per element, for those that do not.
_SCALAR = {"sin": 25, "cos": 25, "pow": 40, "floordiv": 10, "mod": 10}


def is_costly(op: Op) -> bool:
    return op.op in _VECTOR or op.op in _SCALAR


def operation_cycles(op: Op, lanes: int) -> float:
    """The cost of an operation on one vector, or with `lanes == 1` on one scalar."""
    if op.op in _SCALAR or (op.op in _VECTOR and op.dtype == "float64" and op.op != "div"):
        return _SCALAR.get(op.op, 20) * lanes
    if op.op in _VECTOR:
        return _VECTOR[op.op] * (1.5 if lanes == 1 else 1)
    return _CHEAP * (4 if op.dtype in ("float16", "bfloat16") else 1)


def step_cycles(arithmetic: float, loads: float, is_reduction: bool) -> float:
    """One pass through a tile: its busiest port or its latency, and a little for whatever else it does."""
    bound = max(arithmetic, loads / 2, _ACCUMULATE_LATENCY if is_reduction else 1)
    return bound + 0.05 * loads + (0.3 if arithmetic <= _ACCUMULATE_LATENCY else 0.1)
