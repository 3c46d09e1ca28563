"""A GPU in this process: its context, its memory, and the kernels loaded on it."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ray_msched.codegen.program import Program
from ray_msched.errors import Error
from ray_msched.runtime.call.memory import address
from ray_msched.runtime.toolchain.build import Artifact
from ray_msched.target import driver
from ray_msched.target.driver import CudaError, call


class Device:
    """Uses the primary context, as torch does, so that each can work on the other's memory and streams."""

    def __init__(self, ordinal: int) -> None:
        call("cuInit", 0)
        handle = call("cuDeviceGet", ordinal)
        self.architecture = driver.architecture_of(handle)
        self._context = call("cuDevicePrimaryCtxRetain", handle)
        self._unowned: list[tuple[str, Any]] = []

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """All that follows in this module needs it. The thread's own context is restored afterwards."""
        call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            with contextlib.suppress(CudaError):  # a fault would be reported again, in place of its cause
                call("cuCtxPopCurrent")

    def release_with(self, owner: object, function: str, handle: Any) -> None:
        """A finaliser may run anywhere, as in a graph's capture, which releasing would break.

        So it only notes.
        """
        weakref.finalize(owner, self._unowned.append, (function, handle)).atexit = False

    def release_unowned(self) -> None:
        """For where the driver is about to allocate, which no capture allows either."""
        batch = []
        with contextlib.suppress(IndexError):
            while True:
                batch.append(self._unowned.pop())
        if batch:
            call("cuCtxSynchronize")  # some stream may still be using them
        for function, handle in batch:
            call(function, handle)


device_at = functools.cache(Device)


class Memory:
    def __init__(self, device: Device, size: int) -> None:
        device.release_unowned()
        self.address = int(call("cuMemAlloc", max(size, 1)))
        device.release_with(self, "cuMemFree", self.address)

    @classmethod
    def holding(cls, device: Device, array: np.ndarray) -> Memory:
        memory = cls(device, array.nbytes)
        upload(memory.address, array)
        return memory


def upload(to: int, array: np.ndarray) -> None:
    if array.size:
        call("cuMemcpyHtoD", to, address(array), array.nbytes)


def download(array: np.ndarray, source: int) -> np.ndarray:
    if array.size:
        call("cuMemcpyDtoH", address(array), source, array.nbytes)
    return array


class Module:
    """A program's kernels on one device. Stream 0 is the default one."""

    _owner: Module  # of one that `at` made: it keeps the code loaded

    def __init__(self, artifact: Artifact, device: Device) -> None:
        self.program = program = artifact.program
        if device.architecture != program.target.isa:
            raise Error(
                f"This kernel was built for {program.target.isa}, and that GPU is {device.architecture}. "
                "Use another GPU, or build the kernel for this one."
            )
        handle = call("cuModuleLoadData", artifact.library)
        device.release_with(self, "cuModuleUnload", handle)
        limit = driver.api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._functions = {
            each: call("cuModuleGetFunction", handle, each.name.encode()) for each in program.launches
        }
        for launch, function in self._functions.items():
            call("cuFuncSetAttribute", function, limit, launch.shared_bytes)  # 48 KiB otherwise

    def at(self, program: Program) -> Module:
        """The same loaded kernels, for other sizes."""
        other = copy.copy(self)
        other.program, other._owner = program, self
        return other

    def launch(self, addresses: Sequence[int], stream: Any = 0, *, packs: bool = False) -> None:
        """`addresses` are the inputs', the outputs', that of `packed` and that of the workspace."""
        values = (*addresses, *self.program.size_values)
        parameters = values, (ctypes.c_void_p,) * len(values)
        for each in self.program.launches:
            if each.packs == packs:
                shape = each.blocks, 1, 1, each.threads, 1, 1
                call(
                    "cuLaunchKernel", self._functions[each], *shape, each.shared_bytes, stream, parameters, 0
                )

    def run(self, addresses: Sequence[int], stream: Any = 0, phases: Sequence[bool] = (False,)) -> None:
        """Launch each phase: True packs. It waits only if an index from data may have to be reported."""
        status, place = np.zeros(1, np.int32), addresses[-1] + self.program.status_offset
        if self.program.index_errors:
            call("cuMemsetD8Async", place, 0, status.nbytes, stream)
        for packs in phases:
            self.launch(addresses, stream, packs=packs)
        if self.program.index_errors:
            call("cuStreamSynchronize", stream)
            self.program.raise_for(int(download(status, place)[0]))
