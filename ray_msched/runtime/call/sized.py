"""A kernel whose shapes vary: it reads the sizes, and calls its code as a kernel of those shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ray_msched.errors import Error
from ray_msched.ir.domain import SizeDomain
from ray_msched.ir.sizes import shape_at, solved
from ray_msched.runtime.call.caller import REFUSED, Caller
from ray_msched.runtime.call.kernel import Kernel

_REMEMBERED_SHAPES = 4096


class SizedKernel(Kernel):
    """A call is first tried at the sizes of the last one, which costs no more than a fixed kernel's check."""

    def _load(self, caller: Caller | None) -> None:
        self._packed = Kernel(self.artifact.at(None), _constants=self._constants)
        self._by_shapes: dict[tuple[Any, ...], Kernel] = {}
        self._on_arrays = lambda inputs, out: REFUSED
        self._is_on_cpu = self.target.kind == "cpu"

    def _describe(self) -> None:
        super()._describe()
        given = solved((extent, 1) for each in self.inputs for extent in each.shape)
        self._needs_outputs = len(given) < len(self.artifact.program.sizes)

    def _finish_call(self, inputs: tuple[Any, ...], out: Any, status: int) -> Any:
        try:
            fixed = self._by_shapes[tuple([each.shape for each in inputs])]
        except (KeyError, AttributeError, TypeError):
            fixed = self._fixed_for(inputs, out)
        if not self._is_on_cpu:
            return fixed(*inputs, out=out)
        self._on_arrays = fixed._on_arrays
        if status == REFUSED and out is not None:
            status = fixed._on_arrays(inputs, out)
        return fixed._finish_call(inputs, out, status)

    def _fixed_for(self, inputs: tuple[Any, ...], out: Any) -> Kernel:
        outputs = () if out is None else tuple(out) if isinstance(out, tuple | list) else (out,)
        self._require_counts(inputs, outputs or self.outputs)
        given = inputs + outputs if self._needs_outputs else inputs
        key = tuple(tuple(getattr(each, "shape", ())) for each in given)
        if (fixed := self._by_shapes.get(key)) is None:
            if len(self._by_shapes) >= _REMEMBERED_SHAPES:
                self._by_shapes.clear()
            values = {size.name: value for size, value in self._sizes_for(key).items()}
            fixed = self._by_shapes[key] = self._packed._at(self.artifact.at(values))
        return fixed

    def _sizes_for(self, shapes: Sequence[Sequence[int]]) -> dict[SizeDomain, int]:
        """`shapes` are the inputs', and perhaps the outputs'."""
        given = list(zip(self.inputs + self.outputs, map(tuple, shapes), strict=False))
        for argument, shape in given:
            if len(shape) != len(argument.shape):
                raise Error(f"{argument.name!r} has shape {shape}. Pass an array of shape {argument.shape}.")
        values = solved(pair for argument, shape in given for pair in zip(argument.shape, shape, strict=True))
        for size in self.artifact.program.sizes:
            if size not in values:
                raise Error(f"The size {size.name} is in no input's shape. Pass the outputs too, in out=.")
            if not size.low <= values[size] <= size.high:
                raise Error(
                    f"These arrays make {size.name} {values[size]}, and this kernel serves {size}. "
                    "Build or tune another for a wider range."
                )
        for argument, shape in given:
            if shape != (wanted := shape_at(argument.shape, values)):
                found = ", ".join(f"{size.name} is {value}" for size, value in values.items())
                raise Error(
                    f"{argument.name!r} has shape {shape}. Its extents are {argument.shape}, and by the "
                    f"shapes before it {found}. Pass one of shape {wanted}."
                )
        return values

    def _output_shapes(self, shapes: Sequence[Sequence[int]]) -> list[tuple[int, ...]] | None:
        try:
            values = self._sizes_for(shapes)
        except Error:
            return None
        return [shape_at(each.shape, values) for each in self.outputs]
