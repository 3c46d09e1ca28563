"""What candidates are checked and timed on."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ray_msched.codegen.program import Argument, Program
from ray_msched.errors import Error
from ray_msched.ir import ComputeDAG
from ray_msched.ir.bands import Point, edge_points, timed_points
from ray_msched.ir.reference import expect
from ray_msched.ir.reference.expected import sizes_of_inputs
from ray_msched.ir.reference.inputs import (
    EQUAL,
    RANDOM,
    SMALL_INTEGERS,
    Case,
    badly_scaled_cases,
    draw_case,
    has_long_sum,
)
from ray_msched.runtime.call.arguments import as_input, is_tensor


class Problem:
    """A DAG and a seed, or a snapshot of the user's inputs. The reference is never pickled with it."""

    def __init__(
        self, dag: ComputeDAG, seed: int = 0, inputs: Sequence[Any] | None = None, *, _is_brief: bool = False
    ) -> None:
        self.dag, self.seed, self._is_brief = dag, seed, _is_brief
        self.inputs = None if inputs is None else _snapshot(dag, inputs)
        digest = hashlib.sha256(
            f"{dag.structural_hash} {seed} {inputs is None}{' brief' * _is_brief}".encode()
        )
        for array in self.inputs or ():
            digest.update(array.reshape(-1).view(np.uint8).data)
        self.key = digest.hexdigest()[:32]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.endswith("cases")}

    @functools.cached_property
    def sized_cases(self) -> list[tuple[Point, Problem]]:
        """The problems of fixed shapes that it is timed on. Without sizes, that is itself."""
        if not self.dag.sizes:
            return [({}, self)]
        points = timed_points(self.dag) if self.inputs is None else [sizes_of_inputs(self.dag, self.inputs)]
        return [(point, Problem(self.dag.at(point), self.seed, self.inputs)) for point in points]

    def edge_cases(self, program: Program) -> Iterator[tuple[Point, Problem]]:
        """Those on which a winner is only checked, once each."""
        switches = zip(*(band.limits for band in program.bands), strict=True)
        edges = {
            size.name: (*tiles, *limits)
            for size, tiles, limits in zip(program.sizes, program.tile_edges, switches, strict=True)
        }
        for point in edge_points(self.dag.sizes, edges) if self.dag.sizes else ():
            yield point, Problem(self.dag.at(point), self.seed, _is_brief=True)

    @functools.cached_property
    def cases(self) -> list[Case]:
        """The inputs to time with, then small integers: their sums are exact, so one lost term shows."""
        if self.dag.sizes:
            return self.sized_cases[0][1].cases
        if self.inputs is None:
            cases = [draw_case(self.dag, "random inputs", RANDOM, self.seed)]
        else:
            cases = [Case("the given inputs", self.inputs, expect(self.dag, self.inputs))]
        with contextlib.suppress(Error):  # only the user may know which indices are valid
            cases += (
                [] if self._is_brief else [draw_case(self.dag, "small integers", SMALL_INTEGERS, self.seed)]
            )
        return cases

    @functools.cached_property
    def drift_cases(self) -> list[Case]:
        """Equal terms, for a processor's long sums; and badly scaled ones, if a tolerance allows rewrites."""
        if self._is_brief:
            return []
        cases = badly_scaled_cases(self.dag, self.seed) if self.dag.tolerance else []
        with contextlib.suppress(Error):
            cases += [draw_case(self.dag, "equal inputs", EQUAL, self.seed)] if has_long_sum(self.dag) else []
        return cases

    def arrays(self) -> list[np.ndarray]:
        """Copies of the inputs that kernels are timed with."""
        return [array.copy() for array in self.inputs or self.cases[0].inputs]


def _snapshot(dag: ComputeDAG, inputs: Sequence[Any]) -> list[np.ndarray]:
    if not isinstance(inputs, (list, tuple)) or len(inputs) != len(dag.inputs):
        names = ", ".join(str(tensor.name) for tensor in dag.inputs)
        raise Error(f"inputs= must be a list of {len(dag.inputs)} array(s), in this order: {names}.")
    dag = dag.at(sizes_of_inputs(dag, inputs)) if dag.sizes else dag
    arguments = [Argument(tensor.name, tensor.dtype, tuple(tensor.shape)) for tensor in dag.inputs]
    values = [value.detach().cpu() if is_tensor(value) else value for value in inputs]
    return [as_input(values[i], argument, f"inputs[{i}]").copy() for i, argument in enumerate(arguments)]
