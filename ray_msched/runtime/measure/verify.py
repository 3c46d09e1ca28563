"""Running a kernel into poisoned, guarded memory and comparing what it wrote with the reference."""

from __future__ import annotations

import dataclasses
import mmap
from collections.abc import Callable, Sequence
from time import perf_counter

import numpy as np

from ray_msched.codegen.program import Argument
from ray_msched.errors import Error, MachineFault
from ray_msched.ir import ComputeDAG
from ray_msched.ir.dtypes import numpy_dtype
from ray_msched.ir.reference import Expected
from ray_msched.ir.reference.inputs import Case
from ray_msched.runtime.call.caller import Caller
from ray_msched.runtime.call.memory import aligned_empty, size_in_bytes
from ray_msched.runtime.toolchain.build import Artifact

# Large NumPy arrays start this far into a cache line, so that is where kernels are timed.
NUMPY_OFFSET = 16
# All ones is NaN in every float type. The second is for results that are rightly NaN or -1.
POISONS = (0xFF, 0x7B)
GUARD_BYTES = mmap.PAGESIZE
GUARD = 0xFE
_SAMPLE_SIZE = 1 << 14


class WrongResult(Error):
    """A kernel disagrees with the reference, or wrote where it must not."""


@dataclasses.dataclass(frozen=True)
class Sample:
    """Some elements of an output, by flat position, and what they should be."""

    positions: np.ndarray
    expected: Expected


class GuardedRun:
    """One artifact's outputs, workspace and packed constants, each between two guard bands."""

    def __init__(self, artifact: Artifact, threads: int | None = None) -> None:
        self._artifact, self._threads = artifact, threads
        self._poison = POISONS[0]
        self._blocks: list[tuple[str, np.ndarray]] = []
        self._caller: Caller | None = None
        self.outputs = tuple(self._output(output) for output in artifact.program.outputs)

    def bind(self, inputs: Sequence[np.ndarray]) -> tuple[Caller, tuple[np.ndarray, ...]]:
        """A caller with the constant inputs packed, and the inputs that it still takes."""
        declared = self._artifact.program.inputs
        constants = {i: inputs[i] for i, argument in enumerate(declared) if argument.constant}
        if constants or self._caller is None:
            self._caller = Caller(
                self._artifact, constants, allocate=self._scratch, threads=self._threads, is_limited=False
            )
            self._caller.reserve_scratch()
        return self._caller, tuple(array for i, array in enumerate(inputs) if i not in constants)

    def check(
        self,
        case: Case,
        inputs: Sequence[np.ndarray],
        poison: int,
        samples: Sequence[Sample | None] | None = None,
        on_return: Callable[[], object] = lambda: None,
    ) -> float:
        """Call once on `inputs`, which are copies of the case's, and return the seconds that it took."""
        self._poison = poison
        try:
            caller, passed = self.bind(inputs)
            for array in (*self.outputs, *caller.idle_scratch):
                as_bytes(array).fill(poison)
            start = perf_counter()
            status = caller.on_arrays(passed, self.outputs)
            seconds = perf_counter() - start
            self._artifact.program.raise_for(status)
        except MachineFault:
            raise
        except Error as error:
            raise WrongResult(f"On {case.name}, which are valid, the kernel reported: {error}") from None
        on_return()
        self.check_guards()
        require_unchanged(self._artifact.program.inputs, inputs, case)
        require_expected(self.outputs, case, samples, poison)
        return seconds

    def check_guards(self) -> None:
        for what, block in self._blocks:
            if (block[:GUARD_BYTES] != GUARD).any() or (block[-GUARD_BYTES:] != GUARD).any():
                raise WrongResult(f"The kernel wrote outside {what}.")

    def _output(self, output: Argument) -> np.ndarray:
        block = self._guarded(f"its output {output.name!r}", size_in_bytes(output), NUMPY_OFFSET)
        return block.view(numpy_dtype(output.dtype)).reshape(output.shape)

    def _scratch(self, size: int) -> np.ndarray:
        block = self._guarded("its workspace or packed constants", size, 0)
        block.fill(self._poison)
        return block

    def _guarded(self, what: str, size: int, offset: int) -> np.ndarray:
        block = aligned_empty((size + 2 * GUARD_BYTES,), np.dtype(np.uint8), offset)
        block[:GUARD_BYTES] = block[-GUARD_BYTES:] = GUARD
        self._blocks.append((what, block))
        return block[GUARD_BYTES:-GUARD_BYTES]


def require_unchanged(arguments: Sequence[Argument], inputs: Sequence[np.ndarray], case: Case) -> None:
    for argument, given, original in zip(arguments, inputs, case.inputs, strict=True):
        if not np.array_equal(_as_bits(given), _as_bits(original)):
            raise WrongResult(f"The kernel changed its input {argument.name!r}.")


def require_expected(
    outputs: Sequence[np.ndarray], case: Case, samples: Sequence[Sample | None] | None, poison: int
) -> None:
    for i, output in enumerate(outputs):
        if fault := _fault(output, case.expected[i], samples[i] if samples else None, poison):
            raise WrongResult(f"On {case.name}, {fault}.")


def require_signature(artifact: Artifact, dag: ComputeDAG) -> None:
    program = artifact.program
    found = [[(a.dtype, tuple(a.shape)) for a in side] for side in (program.inputs, program.outputs)]
    wanted = [[(t.dtype, tuple(t.shape)) for t in side] for side in (dag.inputs, dag.outputs)]
    if found != wanted:
        raise Error(f"This kernel takes and gives {found}, and {dag.name} {wanted}. Build it from that DAG.")


def choose_sample(expected: Expected, rng: np.random.Generator) -> Sample | None:
    """Random elements, and more on the first and last indices of each axis, where tails and padding are."""
    shape = np.shape(expected.value)
    if np.size(expected.value) <= 4 * _SAMPLE_SIZE:
        return None
    coordinates: list[np.ndarray] = []
    for extent in shape:
        anywhere = rng.integers(0, extent, _SAMPLE_SIZE)
        edge = rng.choice([0, 1, -1, -1, -2, -3], _SAMPLE_SIZE) % extent
        on_edge = rng.random(_SAMPLE_SIZE) < np.linspace(-0.5, 1, _SAMPLE_SIZE)
        coordinates.append(np.append(np.where(on_edge, edge, anywhere), [0, extent - 1]))
    positions = np.unique(np.ravel_multi_index(coordinates, shape))
    index = np.unravel_index(positions, shape)
    tolerance = np.broadcast_to(expected.tolerance, shape)[index]
    return Sample(positions, dataclasses.replace(expected, value=expected.value[index], tolerance=tolerance))


def as_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _as_bits(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(f"u{array.itemsize}")


def _fault(actual: np.ndarray, expected: Expected, sample: Sample | None, poison: int) -> str | None:
    if actual.dtype == bool and (as_bytes(actual) > 1).any():
        return f"elements of {expected.name} are unwritten, or neither true nor false"
    if sample is not None:
        unwritten = int.from_bytes(bytes([poison]) * actual.itemsize)
        is_plausible = not (_as_bits(actual) == unwritten).any()
        if is_plausible and sample.expected.mismatch(actual.reshape(-1)[sample.positions]) is None:
            return None
    return expected.mismatch(actual)
