"""A compiled program as a Python function."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ray_msched.codegen.program import Argument
from ray_msched.errors import Error
from ray_msched.ir.dtypes import numpy_dtype
from ray_msched.runtime.call import archive, model
from ray_msched.runtime.call.arguments import array_to_tensor, as_input, as_output, is_tensor
from ray_msched.runtime.call.caller import REFUSED, Caller
from ray_msched.runtime.call.memory import aligned_copy, aligned_empty, size_in_bytes
from ray_msched.runtime.toolchain.build import Artifact
from ray_msched.runtime.toolchain.export import export_program
from ray_msched.target import Target

if TYPE_CHECKING:
    from ray_msched.ir import ComputeDAG

_WORTH_ALIGNING_BYTES = 1 << 14


class Kernel:
    """`kernel(*inputs, out=None)` on NumPy arrays or torch tensors, from any number of threads.

    With `dag`, `with_constants` knows its tensors by identity, whatever their names. `measured` says that
    tuning timed this schedule, for this shape on this target; a default or a transferred one is not.
    """

    def __new__(cls, artifact: Artifact, *_: Any, **__: Any) -> Kernel:
        if artifact.program.sizes:
            from ray_msched.runtime.call.sized import SizedKernel

            return super().__new__(SizedKernel)
        if artifact.program.target.kind == "cuda":
            from ray_msched.runtime.call.cuda.kernel import CudaKernel  # a subclass of this one

            return super().__new__(CudaKernel)
        return super().__new__(cls)

    def __init__(
        self,
        artifact: Artifact,
        dag: ComputeDAG | None = None,
        *,
        measured: bool = False,
        _constants: Mapping[int, np.ndarray] | None = None,
        _caller: Caller | None = None,
    ) -> None:
        self.artifact, self.measured = artifact, measured
        self._dag = dag
        self._constants = dict(_constants or {})
        self._load(_caller)
        self._describe()

    def _describe(self) -> None:
        artifact = self.artifact
        self.positions = tuple(i for i in range(len(artifact.program.inputs)) if i not in self._constants)
        """Which of the DAG's inputs a call takes."""
        self.inputs = tuple(artifact.program.inputs[i] for i in self.positions)
        self.outputs = artifact.program.outputs
        self._allocators = [
            functools.partial(
                aligned_empty if size_in_bytes(output) >= _WORTH_ALIGNING_BYTES else np.empty,
                output.shape,
                numpy_dtype(output.dtype),
            )
            for output in (() if artifact.program.sizes else self.outputs)
        ]

    def _at(self, artifact: Artifact) -> Kernel:
        """The same loaded code and constants, at other sizes."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), artifact=artifact)
        other._refit()
        other._describe()
        return other

    def _refit(self) -> None:
        self._load(self._caller.at(self.artifact.program))

    def _output_shapes(self, shapes: Sequence[Sequence[int]]) -> list[tuple[int, ...]] | None:
        """None unless it takes inputs of those shapes, which may be symbolic."""
        fits = all(tuple(shape) == each.shape for shape, each in zip(shapes, self.inputs, strict=True))
        return [each.shape for each in self.outputs] if fits else None

    def _load(self, caller: Caller | None) -> None:
        self._caller = caller or Caller(self.artifact, self._constants)
        self._on_arrays = self._caller.on_arrays

    @property
    def source(self) -> str:
        return self.artifact.program.source

    @property
    def target(self) -> Target:
        return self.artifact.program.target

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        # Small kernels are decided by this line: keep everything else behind it.
        status = self._on_arrays(inputs, out)
        if status == 0 and type(out) is not tuple:
            return out
        return self._finish_call(inputs, out, status)

    def with_constants(self, values: Mapping[Any, Any]) -> Kernel:
        """A kernel over the other inputs, with a packed snapshot of these. A key is a tensor or its name."""
        if not isinstance(values, Mapping):
            raise Error("with_constants takes a dict from constant inputs to arrays, as in {W: w}.")
        constants = dict(self._constants)
        for key, value in values.items():
            position = self._position_of(key)
            snapshot = value.detach().cpu() if is_tensor(value) else value
            array = as_input(snapshot, self.artifact.program.inputs[position], "The constant")
            constants[position] = aligned_copy(array)
        return Kernel(self.artifact, self._dag, measured=self.measured, _constants=constants)

    def as_torch_op(self, name: str, *others: Kernel, fallback: Callable[..., Any] | None = None) -> Any:
        """Register a `torch.library` operator, and return it. It runs the kernel that fits its inputs.

        `others` are the same computation at other shapes. `fallback`, a function of the same tensors,
        serves all other inputs, and gradients; without it, those raise.
        """
        from ray_msched.runtime.call.torch_op import register  # imports torch

        return register(name, (self, *others), fallback)

    def reset(self) -> None:
        """Put a model's state back as it was when it was compiled."""
        program = self.artifact.program
        if program.model:
            weights, state = (self._constants[len(program.inputs) - back] for back in (2, 1))
            state[: program.model.initial_bytes] = weights[: program.model.initial_bytes]
            state[program.model.initial_bytes :] = 0

    def copy(self) -> Kernel:
        """A kernel that shares this one's weights, and goes on from a copy of its state."""
        program = self.artifact.program
        if not program.model:
            return self
        state = {len(program.inputs) - 1: aligned_copy(self._constants[len(program.inputs) - 1])}
        return Kernel(self.artifact, _constants=self._constants | state)

    def profile(self, *inputs: Any, repeats: int = 10) -> model.Profile:
        """The time of each of a model's subgraphs in its place, as a median. The state stays as it is."""
        return model.profile(self, inputs, repeats)

    def export(self, directory: str | os.PathLike[str], name: str = "kernel") -> list[Path]:
        """Write source that needs only a compiler. A model also gets a file of its weights, and a `main`."""
        program = self.artifact.program
        weights = self._constants[len(program.inputs) - 2].data if program.model else None
        return export_program(program, directory, name, weights)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file that `load_kernel` runs with no compiler, DAG or database."""
        archive.write(path, self.artifact, self._constants, self.measured)

    def __reduce__(self) -> tuple[Any, ...]:
        make = functools.partial(Kernel, measured=self.measured, _constants=self._constants)
        return make, (self.artifact, self._dag)

    def __repr__(self) -> str:
        signature = f"({_listed(self.inputs)}) -> ({_listed(self.outputs)})"
        return f"<Kernel {signature} for {self.target.name}{'' if self.measured else ', unmeasured'}>"

    def _finish_call(self, inputs: tuple[Any, ...], out: Any, status: int) -> Any:
        if out is None:
            outputs = tuple([allocate() for allocate in self._allocators])
            status = self._on_arrays(inputs, outputs)
        else:
            outputs = tuple(out) if isinstance(out, (tuple, list)) else (out,)
        if status == REFUSED:
            status = self._call_on_tensors(inputs, outputs)
            if status == REFUSED:
                status = self._call_on_copies(inputs, outputs)
            if out is None:
                outputs = tuple(map(array_to_tensor, outputs)) if any(map(is_tensor, inputs)) else outputs
            elif written := list(filter(is_tensor, outputs)):
                sys.modules["torch"].autograd.graph.increment_version(written)
        if status:
            self.artifact.program.raise_for(status)
        return outputs[0] if len(outputs) == 1 else outputs

    def _require_counts(self, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
        if len(inputs) != len(self.inputs):
            raise Error(
                f"This kernel takes {len(self.inputs)} input(s) ({_listed(self.inputs)}) and was given "
                f"{len(inputs)}. Outputs go in out=."
            )
        if len(outputs) != len(self.outputs):
            raise Error(
                f"This kernel has {len(self.outputs)} output(s) ({_listed(self.outputs)}) and out= has "
                f"{len(outputs)}. Pass a tuple with one array for each."
            )

    @functools.cached_property
    def _tensor_types(self) -> list[tuple[Any, tuple[int, ...]]]:
        return [(getattr(sys.modules["torch"], a.dtype), a.shape) for a in self.inputs + self.outputs]

    def _call_on_tensors(self, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> int:
        """Pass plain torch tensors by address, which costs far less than viewing them as arrays."""
        torch = sys.modules.get("torch")
        if torch is None:
            return REFUSED
        plain, passed = (torch.Tensor, torch.nn.Parameter), []
        try:
            for value, (dtype, shape) in zip(inputs + outputs, self._tensor_types, strict=True):
                is_ready = (
                    type(value) in plain
                    and value.dtype is dtype
                    and value.is_cpu
                    and value.shape == shape
                    and value.is_contiguous()
                    and not (value.is_neg() or (value.requires_grad and torch.is_grad_enabled()))
                )
                if type(value) is int:  # it would be taken for an address
                    return REFUSED
                passed.append((is_ready and value.data_ptr()) or value)
        except (RuntimeError, ValueError):  # a sparse or nested tensor, or the wrong number of arguments
            return REFUSED
        return self._caller.on_addresses(tuple(passed[: len(inputs)]), tuple(passed[len(inputs) :]))

    def _call_on_trust(self, inputs: list[Any], outputs: list[Any]) -> None:
        """For compiled models, which know that the tensors are dense and fit, and the outputs new."""
        results = tuple([each.data_ptr() for each in outputs])
        status = self._caller.on_addresses(tuple([each.data_ptr() for each in inputs]), results)
        if status == REFUSED:  # an input is misaligned
            copies = [each.clone() for each in inputs]
            status = self._caller.on_addresses(tuple([each.data_ptr() for each in copies]), results)
        if status:
            self.artifact.program.raise_for(status)

    def _call_on_copies(self, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> int:
        self._require_counts(inputs, outputs)
        arrays = tuple(as_input(inputs[i], input_, f"Input {i}") for i, input_ in enumerate(self.inputs))
        views = tuple(as_output(outputs[i], output, f"Output {i}") for i, output in enumerate(self.outputs))
        call = self._caller.on_addresses if any(map(is_tensor, inputs)) else self._on_arrays
        status = call(arrays, views)
        if status != REFUSED:
            return status
        # An output is strided, misaligned, byte-swapped or overlaps another argument.
        if any(np.shares_memory(view, other) for i, view in enumerate(views) for other in views[:i]):
            raise Error("Two arrays in out= share memory. Pass a separate array for each output.")
        results = tuple(allocate() for allocate in self._allocators)
        status = call(arrays, results)
        if status == 0:
            for view, result in zip(views, results, strict=True):
                view[...] = result
        return status

    def _position_of(self, key: Any) -> int:
        declared = self.artifact.program.inputs
        tensors = () if self._dag is None else self._dag.inputs
        name = key if isinstance(key, str) else getattr(key, "name", key)
        found = [i for i, tensor in enumerate(tensors) if tensor is key]
        if type(key) is int and 0 <= key < len(declared):
            found = [key]
        found = found or [i for i, input_ in enumerate(declared) if input_.name == name]
        constant = [i for i in found if declared[i].constant]
        if not found:
            raise Error(f"{name!r} is not an input of this kernel. Its inputs are: {_listed(declared)}.")
        if not constant:
            raise Error(
                f"The input {name!r} is not constant. Declare it with placeholder(..., constant=True)."
            )
        if len(constant) > 1:
            raise Error(f"Several inputs are named {name!r}. Use their positions, {constant}, as keys.")
        return constant[0]


def load_kernel(path: str | os.PathLike[str]) -> Kernel:
    """The kernel that `Kernel.save` wrote. The file holds machine code: load only what you trust."""
    artifact, constants, measured = archive.read(path)
    if artifact.program.model:
        return model.with_weights(artifact, *constants.values())
    aligned = {position: aligned_copy(array) for position, array in constants.items()}
    return Kernel(artifact, measured=measured, _constants=aligned)


def _listed(arguments: tuple[Argument, ...]) -> str:
    return ", ".join(
        f"{a.name}: {a.dtype}{list(a.shape)}" if a.name else f"{a.dtype}{list(a.shape)}" for a in arguments
    )
