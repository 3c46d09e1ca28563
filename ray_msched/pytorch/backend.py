"""The torch.compile backend `ray_msched`. It reads a database, and starts no Ray."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from ray_msched.database import Database
from ray_msched.errors import Error, NotTuned
from ray_msched.pytorch.calling import with_kernels
from ray_msched.pytorch.capture import activation_shapes, compiled, weight_nodes
from ray_msched.pytorch.partition import partition
from ray_msched.pytorch.verdicts import Verdicts, read_verdicts
from ray_msched.runtime import Kernel
from ray_msched.target import Target, resolve_target
from ray_msched.tuning.kernels import DEFAULT_DB, load

_OPTIONS = ("db", "threads")


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    options = options or {}
    if unknown := options.keys() - set(_OPTIONS):
        raise Error(f"The ray_msched backend has no option {min(unknown)!r}. It takes {', '.join(_OPTIONS)}.")
    library = _Library(options.get("db", DEFAULT_DB), resolve_target(None, options.get("threads")))
    advice = (
        "ray_msched has no kernels for gradients, so PyTorch runs this graph. Call it under torch.no_grad()."
    )
    return compiled(module, inputs, library.rewrite, lambda: warnings.warn(advice, stacklevel=1))


class _Library:
    def __init__(self, db: str | os.PathLike[str], target: Target) -> None:
        self._db, self._target, self._verdicts = Path(db).expanduser().absolute(), target, Verdicts()
        if self._db.exists():
            with Database(self._db, readonly=True) as database:
                self._verdicts = read_verdicts(database, target)

    def rewrite(self, module: GraphModule, weights: Collection[int]) -> Callable[..., Any]:
        examples = (node.meta.get("val") for node in module.graph.find_nodes(op="placeholder"))
        is_dynamic = any(isinstance(each, torch.SymInt) for each in examples)
        return self._by_shape(module, weights) if is_dynamic else self._with_kernels(module, weights)

    def _by_shape(self, module: GraphModule, weights: Collection[int]) -> Callable[..., Any]:
        """After a second shape, torch.compile sends all to one dynamic graph. Tuned ones keep kernels."""
        versions: dict[Any, Callable[..., Any]] = {}

        def run(*values: Any) -> Any:
            if activation_shapes(values, weights) not in self._verdicts.shapes:
                return module(*values)
            key = tuple((v.shape, v.stride()) if isinstance(v, torch.Tensor) else v for v in values)
            if key not in versions:
                versions[key] = self._with_kernels(_specialised(module, values), weights)
            return versions[key](*values)

        return run

    def _with_kernels(self, module: GraphModule, weights: Collection[int]) -> GraphModule:
        subgraphs = partition(module.graph, weight_nodes(module, weights)).subgraphs
        dags = {subgraph.dag.structural_hash: subgraph.dag for subgraph in subgraphs}
        dags = {key: dag.with_tolerance(self._verdicts.tolerances.get(key)) for key, dag in dags.items()}
        kernels: dict[str, Kernel] = {}
        if self._db.exists():
            with Database(self._db, readonly=True) as database:
                tuned = [
                    key for key, dag in dags.items() if database.top_k(dag.structural_hash, self._target, 1)
                ]
        else:
            tuned = []
        for key in tuned:
            if not self._verdicts.reasons.get(key):
                with suppress(NotTuned):
                    kernels[key] = load(dags[key], self._db, target=self._target)
        if subgraphs and not tuned:
            warnings.warn(
                f"{self._db} has no kernel for this graph's {len(dags)} subgraphs on {self._target}, so "
                "PyTorch runs them all. Run ms.tune_model with these shapes and that database.",
                stacklevel=1,
            )
        chosen = [(each, kernels[key]) for each in subgraphs if (key := each.dag.structural_hash) in kernels]
        return with_kernels(module, chosen) if chosen else module


def _specialised(module: GraphModule, values: Sequence[Any]) -> GraphModule:
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fakes = [mode.from_tensor(v) if isinstance(v, torch.Tensor) else v for v in values]
        return make_fx(module)(*fakes)
