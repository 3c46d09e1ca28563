"""Running a GPU's kernel into poisoned, guarded memory and comparing what it wrote with the reference."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ray_msched.errors import Error
from ray_msched.ir.dtypes import numpy_dtype
from ray_msched.ir.reference.inputs import Case
from ray_msched.runtime.call.cuda.device import Device, Memory, Module, download, upload
from ray_msched.runtime.call.memory import size_in_bytes
from ray_msched.runtime.measure.verify import (
    GUARD,
    GUARD_BYTES,
    Sample,
    WrongResult,
    require_expected,
    require_unchanged,
)
from ray_msched.runtime.toolchain.build import Artifact
from ray_msched.target.driver import CudaError, call


class _Guarded:
    """Device memory between two guard bands. As floats they are huge, so a stray read shows too."""

    def __init__(self, device: Device, size: int, what: str) -> None:
        self._memory = Memory(device, size + 2 * GUARD_BYTES)
        self.address, self._size, self._what = self._memory.address + GUARD_BYTES, size, what
        call("cuMemsetD8", self._memory.address, GUARD, size + 2 * GUARD_BYTES)

    def fill(self, byte: int) -> None:
        if self._size:
            call("cuMemsetD8", self.address, byte, self._size)

    def check_guards(self) -> None:
        for start in (self._memory.address, self.address + self._size):
            if (download(np.empty(GUARD_BYTES, np.uint8), start) != GUARD).any():
                raise WrongResult(f"The kernel wrote outside {self._what}.")


class DeviceCase:
    """A case whose inputs are on the GPU."""

    def __init__(self, case: Case, device: Device) -> None:
        self.case = case
        self.inputs = [_Guarded(device, array.nbytes, "an input") for array in case.inputs]
        for block, array in zip(self.inputs, case.inputs, strict=True):
            upload(block.address, np.require(array, requirements="C"))


class DeviceRun:
    def __init__(self, artifact: Artifact, device: Device) -> None:
        program = self._program = artifact.program
        self.module = Module(artifact, device)
        self._outputs = [
            _Guarded(device, size_in_bytes(o), f"its output {o.name!r}") for o in program.outputs
        ]
        sizes = program.packed_bytes, program.workspace_bytes
        self._scratch = [_Guarded(device, size, "its workspace or packed constants") for size in sizes]

    def addresses(self, case: DeviceCase) -> list[int]:
        return [block.address for block in (*case.inputs, *self._outputs, *self._scratch)]

    def check(
        self,
        case: DeviceCase,
        poison: int,
        samples: Sequence[Sample | None] | None = None,
        on_return: Callable[[], object] = lambda: None,
    ) -> None:
        """Without `samples` it compares all, and also fetches the inputs to see that they are unchanged."""
        for block in (*self._outputs, *self._scratch):
            block.fill(poison)
        try:
            self.module.run(self.addresses(case), phases=[True, False])
        except CudaError:
            raise
        except Error as error:
            raise WrongResult(f"On {case.case.name}, which are valid, the kernel reported: {error}") from None
        call("cuCtxSynchronize")
        on_return()
        self.check_guards()
        program, arrays = self._program, []
        for argument, block in zip(
            program.outputs + program.inputs, self._outputs + case.inputs, strict=True
        ):
            if samples is None or block in self._outputs:
                arrays.append(download(np.empty(argument.shape, numpy_dtype(argument.dtype)), block.address))
        if samples is None:
            require_unchanged(program.inputs, arrays[len(program.outputs) :], case.case)
        require_expected(arrays[: len(program.outputs)], case.case, samples, poison)

    def check_guards(self) -> None:
        for block in (*self._outputs, *self._scratch):
            block.check_guards()
