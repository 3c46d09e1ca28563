"""Workloads drawn at random, so that the cost model learns from more than anyone would list."""

from __future__ import annotations

import functools
from collections.abc import Callable
from random import Random

from ray_msched.corpus.drawn import expressions, specs
from ray_msched.ir import ComputeDAG
from ray_msched.operators import workload
from ray_msched.operators.registry import SUITE

FAMILIES: dict[str, Callable[[Random], ComputeDAG | str]] = {**specs.FAMILIES, **expressions.FAMILIES}

_FLOPS = (1e5, 6e8)  # less is all overhead, and more takes long to time
_TWIN = 1.3


def drawn(family: str, seed: int) -> ComputeDAG:
    """Always the same one. It is never a near twin of an operator of the benchmark."""
    rng = Random(f"{family} {seed}")
    while True:
        made = FAMILIES[family](rng)
        if isinstance(made, str):
            dag = workload(made)
            if _FLOPS[0] < dag.flop_count < _FLOPS[1] and not any(are_twins(dag, each) for each in _suite()):
                return dag
        else:
            return ComputeDAG(made.inputs, made.outputs, f"{family}:seed={seed}", tolerance=made.tolerance)


@functools.cache
def _suite() -> list[ComputeDAG]:
    return [workload(name) for name in SUITE]


def are_twins(first: ComputeDAG, second: ComputeDAG) -> bool:
    """Whether all extents of their main operands and results are nearly the same."""
    ones, others = ([each.capacity for each in (*dag.inputs[:2], *dag.outputs)] for dag in (first, second))
    return list(map(len, ones)) == list(map(len, others)) and all(
        max(a, b) <= _TWIN * min(a, b)
        for one, other in zip(ones, others, strict=True)
        for a, b in zip(one, other, strict=True)
    )
