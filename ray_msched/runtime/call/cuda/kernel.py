"""A GPU's program as a Python function."""

from __future__ import annotations

import copy
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ray_msched.codegen.program import VECTOR_ALIGNMENT, Program
from ray_msched.errors import Error
from ray_msched.runtime.call.arguments import (
    array_to_tensor,
    as_input,
    as_output,
    is_tensor,
    require_gpu_tensor,
)
from ray_msched.runtime.call.caller import Caller
from ray_msched.runtime.call.cuda.device import Device, Memory, Module, device_at, download
from ray_msched.runtime.call.kernel import Kernel
from ray_msched.runtime.call.library import require_runnable
from ray_msched.runtime.call.memory import size_in_bytes
from ray_msched.runtime.toolchain.build import Artifact
from ray_msched.target import probe_gpus
from ray_msched.target.driver import call


def device_for(artifact: Artifact) -> Device:
    """The first GPU that can run it."""
    require_runnable(artifact)
    return device_at(
        next(gpu.ordinal for gpu in probe_gpus() if gpu.target.isa == artifact.program.target.isa)
    )


class _Loaded:
    """A kernel on one device, with its constants, packed if they are all there."""

    def __init__(self, artifact: Artifact, constants: Mapping[int, np.ndarray], device: Device) -> None:
        program = self.program = artifact.program
        self.module = Module(artifact, device)
        self.constants = {position: Memory.holding(device, array) for position, array in constants.items()}
        self.packed: Memory | None = None
        if all(i in constants for i, input_ in enumerate(program.inputs) if input_.constant):
            self.packed, workspace = (
                Memory(device, program.packed_bytes),
                Memory(device, program.workspace_bytes),
            )
            absent = [0] * (len(program.inputs) + len(program.outputs) - len(constants))
            self.module.run(
                [*self._with_constants(absent), self.packed.address, workspace.address], phases=[True]
            )
            call("cuCtxSynchronize")  # calls may come on any stream

    def at(self, program: Program) -> _Loaded:
        other = copy.copy(self)
        other.program, other.module = program, self.module.at(program)
        return other

    @property
    def scratch_bytes(self) -> int:
        """A call's own memory: its workspace, and then room to pack into unless that is done."""
        return self.program.workspace_bytes + (0 if self.packed else self.program.packed_bytes)

    def run(self, passed: Sequence[int], scratch: int, stream: int = 0) -> None:
        packed = self.packed.address if self.packed else scratch + self.program.workspace_bytes
        phases = [False] if self.packed else [True, False]
        self.module.run([*self._with_constants(passed), packed, scratch], stream, phases)

    def _with_constants(self, passed: Sequence[int]) -> list[int]:
        addresses = list(passed)
        for position in sorted(self.constants):
            addresses.insert(position, self.constants[position].address)
        return addresses


class CudaKernel(Kernel):
    """CUDA tensors are used in place, on torch's current stream. Arrays are copied there and back."""

    def _load(self, caller: Caller | None) -> None:
        require_runnable(self.artifact)
        self._loaded: dict[Device, _Loaded] = {}
        self._loading, self._loadable = threading.Lock(), self.artifact

    def _refit(self) -> None:
        """Nothing that it shares with the kernels for other sizes depends on them."""

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        given = None if out is None else tuple(out) if isinstance(out, tuple | list) else (out,)
        self._require_counts(inputs, self.outputs if given is None else given)
        on_gpu = [value for value in (*inputs, *(given or ())) if is_tensor(value) and value.is_cuda]
        outputs = self._in_place(on_gpu[0], inputs, given) if on_gpu else self._by_copies(inputs, given)
        if written := list(filter(is_tensor, given or ())):
            sys.modules["torch"].autograd.graph.increment_version(written)
        return outputs[0] if len(outputs) == 1 else outputs

    def _on(self, device: Device) -> _Loaded:
        with self._loading:
            if device not in self._loaded:
                self._loaded[device] = _Loaded(self._loadable, self._constants, device)
            loaded = self._loaded[device]
        return loaded if self.artifact is self._loadable else loaded.at(self.artifact.program)

    def _in_place(self, like: Any, inputs: tuple[Any, ...], given: tuple[Any, ...] | None) -> tuple[Any, ...]:
        torch, where = sys.modules["torch"], like.device
        for role, values, arguments in (
            ("Input", inputs, self.inputs),
            ("Output", given or (), self.outputs),
        ):
            for i, value in enumerate(values):
                require_gpu_tensor(value, arguments[i], f"{role} {i}", where)
        tensors = [x if _is_ready(x) else x.new_empty(x.shape).copy_(x) for x in inputs]
        for i, argument in enumerate(self.outputs):
            if given and _is_ready(given[i]) and not any(_overlap(given[i], other) for other in tensors):
                tensors.append(given[i])
            elif given and any(
                _overlap(given[i], other)
                for other in given[:i]
                if other.is_contiguous() and given[i].is_contiguous()
            ):
                raise Error("Two tensors in out= share memory. Pass a separate tensor for each output.")
            else:
                tensors.append(like.new_empty(argument.shape, dtype=getattr(torch, argument.dtype)))
        device = device_at(where.index)
        with device.current():
            loaded = self._on(device)
            # torch's allocator gives this block out again only to later work on the same stream.
            scratch = (
                like.new_empty(loaded.scratch_bytes, dtype=torch.uint8) if loaded.scratch_bytes else like
            )
            stream = torch.cuda.current_stream(where).cuda_stream
            loaded.run([tensor.data_ptr() for tensor in tensors], scratch.data_ptr(), stream)
        results = tuple(tensors[len(inputs) :])
        for wanted, result in zip(given or (), results, strict=False):
            if wanted is not result:
                wanted.copy_(result)
        return given or results

    def _by_copies(self, inputs: tuple[Any, ...], given: tuple[Any, ...] | None) -> tuple[Any, ...]:
        arrays = [as_input(inputs[i], input_, f"Input {i}") for i, input_ in enumerate(self.inputs)]
        views = [as_output(value, self.outputs[i], f"Output {i}") for i, value in enumerate(given or ())]
        if any(np.shares_memory(view, other) for i, view in enumerate(views) for other in views[:i]):
            raise Error("Two arrays in out= share memory. Pass a separate array for each output.")
        device = device_for(self.artifact)
        with device.current():
            loaded = self._on(device)
            sent = [Memory.holding(device, array) for array in arrays]
            made = [Memory(device, size_in_bytes(output)) for output in self.outputs]
            scratch = Memory(device, loaded.scratch_bytes)
            loaded.run([memory.address for memory in sent + made], scratch.address)
            results = [
                download(new(), memory.address) for new, memory in zip(self._allocators, made, strict=True)
            ]
        for view, result in zip(views, results, strict=False):
            view[...] = result
        return given or tuple(map(array_to_tensor, results) if any(map(is_tensor, inputs)) else results)


def _is_ready(tensor: Any) -> bool:
    return tensor.is_contiguous() and not tensor.is_neg() and tensor.data_ptr() % VECTOR_ALIGNMENT == 0


def _overlap(first: Any, second: Any) -> bool:
    """Of two contiguous tensors."""
    return (
        first.data_ptr() < second.data_ptr() + second.nbytes
        and second.data_ptr() < first.data_ptr() + first.nbytes
    )
