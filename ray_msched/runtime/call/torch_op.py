"""Kernels as a `torch.library` operator."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ray_msched.errors import Error
from ray_msched.runtime.call.kernel import Kernel


def register(name: str, kernels: Sequence[Kernel], fallback: Callable[..., Any] | None) -> Any:
    if not isinstance(name, str) or not re.fullmatch(r"([A-Za-z_]\w*::)?[A-Za-z_]\w*", name, re.ASCII):
        raise Error(f"{name!r} cannot name an operator. Write an identifier, or namespace::identifier.")
    if not all(isinstance(each, Kernel) for each in kernels) or not (fallback is None or callable(fallback)):
        raise Error("as_torch_op takes a name, any more kernels, and a function as fallback=.")
    counts = {(len(each.inputs), len(each.outputs)) for each in kernels}
    if len(counts) > 1:
        raise Error("The kernels of one operator must take, and give, the same number of tensors.")
    ((inputs, outputs),) = counts
    name, operator = name if "::" in name else f"ray_msched::{name}", _Operator(name, kernels, fallback)
    results = "Tensor" if outputs == 1 else f"({', '.join(['Tensor'] * outputs)})"
    schema = f"({', '.join(f'Tensor in{i}' for i in range(inputs))}) -> {results}"
    op = torch.library.custom_op(name, operator.run, mutates_args=(), schema=schema)
    op.register_fake(operator.fake)
    op.register_autograd(
        operator.backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
    )
    return op


class _Operator:
    def __init__(self, name: str, kernels: Sequence[Kernel], fallback: Callable[..., Any] | None) -> None:
        self._name, self._kernels, self._fallback = name, kernels, fallback

    def run(self, *inputs: torch.Tensor) -> Any:
        if kernel := self._fitting(inputs):
            return kernel(*(each.detach() for each in inputs), out=_empty_results(kernel, inputs))
        return self._fallen_back(inputs)

    def fake(self, *inputs: torch.Tensor) -> Any:
        if kernel := self._fitting(inputs):
            results = _empty_results(kernel, inputs)
            return results[0] if len(results) == 1 else results
        return self._fallen_back(inputs)

    def backward(self, ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        fallback, inputs = self._fallback, list(ctx.saved_tensors)
        if fallback is None:
            raise Error(
                f"The operator {self._name} has no gradient. Give as_torch_op a fallback= that has one."
            )
        places = [place for place, needed in enumerate(ctx.needs_input_grad) if needed]

        def of_those(*varied: torch.Tensor) -> tuple[torch.Tensor, ...]:
            given = dict(zip(places, varied, strict=True))
            return _as_tuple(fallback(*(given.get(place, each) for place, each in enumerate(inputs))))

        found = torch.func.vjp(of_those, *(inputs[place] for place in places))[1](gradients)
        return tuple(map(dict(zip(places, found, strict=True)).get, range(len(inputs))))

    def _fitting(self, inputs: Sequence[torch.Tensor]) -> Kernel | None:
        for kernel in self._kernels:
            if all(
                each.dtype is getattr(torch, wanted.dtype) and each.device.type == kernel.target.kind
                for each, wanted in zip(inputs, kernel.inputs, strict=True)
            ) and kernel._output_shapes([each.shape for each in inputs]):
                return kernel
        return None

    def _fallen_back(self, inputs: Sequence[torch.Tensor]) -> Any:
        if self._fallback is None:
            given = ", ".join(f"{each.dtype}{list(each.shape)} on {each.device}" for each in inputs)
            known = "".join(f"\n  {kernel!r}" for kernel in self._kernels)
            raise Error(
                f"The operator {self._name} has no kernel for ({given}). "
                f"Add one, or a fallback=. It has:{known}"
            )
        # An operator may not return its input, nor a view of it.
        results = tuple(
            each.clone(memory_format=torch.contiguous_format) for each in _as_tuple(self._fallback(*inputs))
        )
        return results[0] if len(results) == 1 else results


def _empty_results(kernel: Kernel, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    device = inputs[0].device if inputs else kernel.target.kind
    shapes = kernel._output_shapes([each.shape for each in inputs]) or ()
    return tuple(
        torch.empty(shape, dtype=getattr(torch, each.dtype), device=device)
        for each, shape in zip(kernel.outputs, shapes, strict=True)
    )


def _as_tuple(results: Any) -> tuple[torch.Tensor, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)
