"""The torch.compile backend `ray_msched`. It reads a database, and starts no Ray."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import sympy
import torch
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from ray_msched.errors import Error
from ray_msched.pytorch.calling import symbol_inputs, with_kernels
from ray_msched.pytorch.capture import activation_shapes, compiled
from ray_msched.pytorch.choosing import Choice, Library
from ray_msched.pytorch.symbols import Ranges
from ray_msched.target import resolve_target
from ray_msched.tuning.kernels import DEFAULT_DB

_OPTIONS = ("db", "threads")
_GUESSES = 32


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    options = options or {}
    if unknown := options.keys() - set(_OPTIONS):
        raise Error(f"The ray_msched backend has no option {min(unknown)!r}. It takes {', '.join(_OPTIONS)}.")
    library = Library(options.get("db", DEFAULT_DB), resolve_target(None, options.get("threads")))
    advice = (
        "ray_msched has no kernels for gradients, so PyTorch runs this graph. Call it under torch.no_grad()."
    )
    return compiled(module, inputs, partial(_rewrite, library), lambda: warnings.warn(advice, stacklevel=1))


def _rewrite(library: Library, module: GraphModule, weights: Collection[int]) -> Callable[..., Any]:
    examples = (node.meta.get("val") for node in module.graph.find_nodes(op="placeholder"))
    if any(isinstance(each, torch.SymInt) for each in examples):
        return _Versions(library, module, weights)
    # Any range at all has the weights laid out as sized kernels read them.
    options: list[Ranges] = [{}, {sympy.Dummy(): (1, 1)}] if library.verdicts.ranges else [{}]
    return _with_kernels(library, module, library.best_choice(module, weights, options))


class _Versions:
    """torch.compile sends all shapes to one graph, which has a version for each tuned shape or range."""

    def __init__(self, library: Library, module: GraphModule, weights: Collection[int]) -> None:
        self._library, self._module, self._weights = library, module, weights
        inputs = module.graph.find_nodes(op="placeholder")
        self._places = {symbol: inputs.index(node) for symbol, node in symbol_inputs(module.graph).items()}
        self._versions: dict[Any, Callable[..., Any]] = {}
        self._tuned: list[tuple[Ranges, Callable[..., Any]]] = []

    def __call__(self, *values: Any) -> Any:
        library, module, weights = self._library, self._module, self._weights
        if library.verdicts.shapes and activation_shapes(values, weights) in library.verdicts.shapes:
            key = tuple((v.shape, v.stride()) if isinstance(v, torch.Tensor) else v for v in values)
            if key not in self._versions:
                self._versions[key] = _rewrite(library, _specialised(module, values), weights)
            return self._versions[key](*values)
        candidates = tuple(
            tuple(each for each in library.verdicts.ranges if each[0] <= values[place] <= each[1])
            for place in self._places.values()
        )
        if candidates not in self._versions:
            self._versions[candidates] = self._sized(candidates)
        return self._versions[candidates](*values)

    def _sized(self, candidates: Sequence[Sequence[tuple[int, int]]]) -> Callable[..., Any]:
        """`candidates` are the tuned ranges that hold each symbol's value."""
        for ranges, version in self._tuned:
            if all(own in each for own, each in zip(ranges.values(), candidates, strict=True)):
                return version
        guesses = (each for each in itertools.product(*candidates) if any(low < high for low, high in each))
        options = [dict(zip(self._places, each, strict=True)) for each in itertools.islice(guesses, _GUESSES)]
        if not options:
            return self._module
        choice = self._library.best_choice(self._module, self._weights, options)
        version = _with_kernels(self._library, self._module, choice)
        self._tuned += [(choice.scope.ranges, version)] if choice.tuned else []
        return version


def _with_kernels(library: Library, module: GraphModule, choice: Choice) -> GraphModule:
    if choice.untuned and not choice.tuned:
        warnings.warn(
            f"{library.db} has no kernel for this graph's {choice.untuned} subgraphs on {library.target}, so "
            "PyTorch runs them all. Run ms.tune_model with these shapes and that database.",
            stacklevel=1,
        )
    return with_kernels(module, choice.chosen, choice.scope, library.link) if choice.chosen else module


def _specialised(module: GraphModule, values: Sequence[Any]) -> GraphModule:
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fakes = [mode.from_tensor(v) if isinstance(v, torch.Tensor) else v for v in values]
        return make_fx(module)(*fakes)
