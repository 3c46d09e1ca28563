"""The user's own function: checked against the expression, and raced against the kernel."""

from __future__ import annotations

import dataclasses
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ray_msched.errors import Error
from ray_msched.ir import ComputeDAG
from ray_msched.ir.dtypes import is_float, numpy_dtype
from ray_msched.ir.reference import Expected
from ray_msched.runtime.call.arguments import array_to_tensor, is_tensor, tensor_to_array
from ray_msched.runtime.call.kernel import Kernel
from ray_msched.runtime.measure.lock import device_lock
from ray_msched.runtime.measure.problem import Problem
from ray_msched.runtime.measure.timing import batch_of, time_calls

_ROUNDS = 5
_PAUSE_SECONDS = 0.1  # OpenBLAS's and OpenMP's idle threads spin, and would slow the other contestant
_ROUNDING = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 1e-5, "float64": 1e-13}


def check_reference(dag: ComputeDAG, function: Callable[..., Any], problem: Problem) -> None:
    """Raise Error unless `function`, on NumPy arrays or else on torch tensors, computes what `dag` does."""
    if problem.dag.structural_hash != dag.structural_hash:
        problem = Problem(dag, problem.seed, problem.inputs)
    case, dag = problem.cases[0], problem.sized_cases[0][1].dag
    _, returned = _first_call(function, case.inputs)
    results = list(returned) if isinstance(returned, (tuple, list)) else [returned]
    if len(results) != len(dag.outputs):
        raise Error(f"reference= returned {len(results)} result(s). It must return {len(dag.outputs)}.")
    for tensor, expected, result in zip(dag.outputs, case.expected, results, strict=True):
        array = tensor_to_array(result.detach(), "The result") if is_tensor(result) else np.asarray(result)
        fault: str | None
        if result is None or array.dtype.kind in "OSUc":
            fault = f"the function returned {type(result).__name__}, which is no array of real numbers"
        elif array.shape != tuple(tensor.shape):
            fault = f"the function's shape is {array.shape}, and the expression's is {tuple(tensor.shape)}"
        elif is_float(tensor.dtype):
            fault = _for_another_formula(expected, tensor.dtype).mismatch(
                array.astype(numpy_dtype(tensor.dtype))
            )
        else:
            fault = (
                None if np.array_equal(array, expected.value) else expected.mismatch(array) or "they differ"
            )
        if fault:
            raise Error(
                f"The expression and reference= disagree on the output {tensor.name!r}: {fault}. "
                "Correct the expression, or the function."
            )


def race(kernel: Kernel, function: Callable[..., Any], inputs: Sequence[Any]) -> tuple[float, float]:
    """Median seconds of a call of each, in alternating rounds. Both allocate their outputs.

    `inputs` are the function's; a kernel with bound constants gets the others.
    """
    passed, _ = _first_call(function, inputs)
    ours = passed if len(passed) == len(kernel.inputs) else tuple(passed[i] for i in kernel.positions)
    batches = batch_of(kernel, ours), batch_of(function, passed)
    times: tuple[list[float], list[float]] = [], []
    for _ in range(_ROUNDS):
        with device_lock().exclusive():
            for batch, seconds in zip(batches, times, strict=True):
                time.sleep(_PAUSE_SECONDS)
                seconds.append(time_calls(batch).seconds or 0.0)
    return statistics.median(times[0]), statistics.median(times[1])


def _first_call(function: Callable[..., Any], inputs: Sequence[Any]) -> tuple[tuple[Any, ...], Any]:
    """Copies of the inputs in the form that the function accepts, and what it returned."""
    forms: list[Callable[[Any], Any]] = [lambda x: x.detach().clone() if is_tensor(x) else np.array(x)]
    if "torch" in sys.modules and not any(map(is_tensor, inputs)):
        forms.append(lambda x: array_to_tensor(np.array(x)))
    failures = []
    for form in forms:
        passed = tuple(map(form, inputs))
        try:
            return passed, function(*passed)
        except Exception as error:
            failures.append(f"{type(error).__name__}: {error}")
    raise Error(
        f"reference= raised {'; and on torch tensors, '.join(failures)}. "
        f"It must take the {len(inputs)} input(s) in order and return the output(s)."
    )


def _for_another_formula(expected: Expected, dtype: str) -> Expected:
    """The tolerance covers any order of the same operations, and a user's function may use others."""
    magnitude = np.where(np.isfinite(expected.value), np.abs(expected.value), 0)
    slack = _ROUNDING[dtype] * (magnitude + (magnitude.mean() if magnitude.size else 0))
    return dataclasses.replace(expected, tolerance=expected.tolerance + slack)
