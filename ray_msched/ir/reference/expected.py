"""A computation's outputs, and how far from them a right kernel may be."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ray_msched.errors import Error
from ray_msched.ir.dag import ComputeDAG
from ray_msched.ir.dtypes import numpy_dtype
from ray_msched.ir.reference.estimate import Estimate, distance, widened
from ray_msched.ir.reference.evaluator import evaluate_tensor
from ray_msched.ir.sizes import solved
from ray_msched.ir.tensor import Tensor
from ray_msched.ir.walk import reads


@dataclass(frozen=True, eq=False)
class Expected:
    """One output: floats as float64, and for each element an absolute bound that every right kernel meets.

    The bound is zero where the result is exact, and infinite where any value is right, NaN included.
    """

    value: np.ndarray
    tolerance: np.ndarray
    name: str = "the output"

    def mismatch(self, actual: np.ndarray) -> str | None:
        """Describe how `actual` is wrong, if it is."""
        actual = np.asarray(actual)
        if actual.shape != self.value.shape:
            return f"{self.name} has shape {actual.shape}, not {self.value.shape}"
        with np.errstate(all="ignore"):
            wrong = distance(widened(actual), widened(self.value)) > self.tolerance
            if self.value.dtype.kind in "iu":  # float64 cannot tell large integers apart
                wrong = wrong | ((self.tolerance == 0) & (actual != self.value))
        if not wrong.any():
            return None
        at = np.unravel_index(np.argmax(wrong), wrong.shape)
        return (
            f"{np.count_nonzero(wrong):,} of {wrong.size:,} elements of {self.name} are wrong: the first, at "
            f"{list(map(int, at))}, is {actual[at].item()}, not {self.value[at].item()} "
            f"± {self.tolerance[at]:.3g}"
        )


def evaluate(dag: ComputeDAG, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The outputs, each in its own dtype."""
    with np.errstate(all="ignore"):
        return [
            expected.value.astype(numpy_dtype(output.dtype))
            for output, expected in zip(dag.outputs, expect(dag, inputs), strict=True)
        ]


def expect(dag: ComputeDAG, inputs: Sequence[np.ndarray], *, rounds_tensors: bool = False) -> list[Expected]:
    """The outputs with their tolerances. An index from data that is out of range raises Error.

    With `rounds_tensors`, each tensor is rounded to its type as a kernel's would be, and no bound is kept.
    """
    if dag.sizes:
        dag = dag.at(sizes_of_inputs(dag, inputs))
    known = _bind(dag, inputs)
    last_reader = {
        read.tensor: tensor
        for tensor in dag.tensors
        if tensor.body is not None
        for read in reads(tensor.body)
    }
    outputs = set(dag.outputs)
    with np.errstate(all="ignore"):
        for tensor in dag.tensors:
            if tensor.body is None:
                continue
            known[tensor] = evaluate_tensor(tensor, known)
            if rounds_tensors:
                known[tensor] = Estimate(known[tensor].value.astype(numpy_dtype(tensor.dtype)))
            for producer in {read.tensor for read in reads(tensor.body)} - outputs - {tensor.previous}:
                if last_reader[producer] is tensor:
                    del known[producer]
    return [_expected(output, known[output], dag.tolerance) for output in dag.outputs]


def sizes_of_inputs(dag: ComputeDAG, inputs: Sequence[Any]) -> dict[str, int]:
    shapes = zip(dag.inputs, map(np.shape, inputs), strict=False)
    values = solved(pair for tensor, shape in shapes for pair in zip(tensor.shape, shape, strict=False))
    if unknown := [each.name for each in dag.sizes if each not in values]:
        raise Error(
            f"these inputs do not give the size {unknown[0]}. Check their shapes, or fix it with dag.at."
        )
    return {each.name: values[each] for each in dag.sizes}


def _bind(dag: ComputeDAG, inputs: Sequence[np.ndarray]) -> dict[Tensor, Estimate]:
    if len(inputs) != len(dag.inputs):
        raise Error(f"{dag.name} takes {len(dag.inputs)} inputs, {list(dag.inputs)}, not {len(inputs)}.")
    known = {}
    for tensor, given in zip(dag.inputs, inputs, strict=True):
        array = np.asarray(given)
        if array.shape != tensor.shape or array.dtype != numpy_dtype(tensor.dtype):
            raise Error(
                f"the input {tensor.name} must be {tensor.dtype} of shape {tensor.shape}, "
                f"not {array.dtype} of shape {array.shape}."
            )
        known[tensor] = Estimate(array)
    return known


def _expected(output: Tensor, estimate: Estimate, share: float | None) -> Expected:
    value = estimate.value if estimate.value.dtype.kind in "biu" else widened(estimate.value)
    bound = np.zeros(output.shape) if estimate.error is None else estimate.error
    if share and value.dtype.kind == "f":
        bound = np.maximum(bound, share * np.abs(value).max(initial=0, where=np.isfinite(value)))
    return Expected(value, bound, output.name)
