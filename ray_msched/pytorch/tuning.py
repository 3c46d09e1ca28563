"""Tuning all the subgraphs of a model under one budget, and then racing each against PyTorch."""

from __future__ import annotations

import time
import types
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from ray_msched.database import Database
from ray_msched.errors import Error
from ray_msched.ir.dag import checked_tolerance
from ray_msched.pytorch.capture import activation_shapes, compiled, weight_nodes
from ray_msched.pytorch.partition import Subgraph, partition
from ray_msched.pytorch.race import Values, in_kernel, in_pytorch, least_seconds
from ray_msched.pytorch.summary import ModelSummary, SubgraphSummary
from ray_msched.pytorch.undo import Undo, copied
from ray_msched.pytorch.verdicts import Verdicts, write_verdicts
from ray_msched.runtime import device_lock
from ray_msched.runtime.measure.timing import batch_of
from ray_msched.target import Target, probe_cpu
from ray_msched.tuning.result import TuneResult
from ray_msched.tuning.session import tune_all

_RACE_SECONDS = 0.2  # kept back from the budget for each subgraph


@dataclass
class _Task:
    """Equal subgraphs: the first of them, and what the example inputs gave its graph's nodes."""

    subgraph: Subgraph
    values: Values
    count: int = 0


class _Survey:
    """A backend that runs each graph as it is, and notes its subgraphs."""

    def __init__(self) -> None:
        self.tasks: dict[str, _Task] = {}
        self.left: dict[tuple[str, str], list[tuple[Node, Values]]] = defaultdict(list)
        self.shapes: set[str] = set()
        self._undo = Undo()

    def run(self, model: Callable[..., Any], inputs: Any) -> None:
        """Leaves the model and the inputs as they were."""
        given = copied(inputs)

        def call() -> Any:
            return model(**given) if isinstance(given, Mapping) else model(*given)

        # torch.compile remembers shapes by code object, and the user's own call should start afresh.
        fresh = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
        with self._undo:
            self._undo.watch(model, inputs)
            torch.compile(
                fresh, backend=lambda graph, values: compiled(graph, values, self._noting), dynamic=False
            )()

    def _noting(self, module: GraphModule, weights: Collection[int]) -> Callable[..., Any]:
        found = partition(module.graph, weight_nodes(module, weights))

        def run(*values: Any) -> Any:
            self._undo.watch(*values)
            interpreter = Interpreter(module, garbage_collect_values=False)
            results = interpreter.run(*values)
            self.shapes.add(activation_shapes(values, weights))
            for subgraph in found.subgraphs:
                self.tasks.setdefault(
                    subgraph.dag.structural_hash, _Task(subgraph, interpreter.env)
                ).count += 1
            for node, reason in found.left.items():
                self.left[str(node.target), reason].append((node, interpreter.env))
            return results

        return run


def tune_model(
    started: float,
    model: Callable[..., Any],
    inputs: Any,
    target: str | Target,
    tolerance: float | None,
    options: dict[str, Any],
) -> ModelSummary:
    if not callable(model):
        raise Error(f"tune_model takes a torch.nn.Module or a function, not a {type(model).__name__}.")
    if options["db"] is None:
        raise Error("tune_model needs a db, since that is where torch.compile finds the kernels.")
    if isinstance(model, torch.nn.Module) and any(_acts_on_training(each) for each in model.modules()):
        raise Error("This model is in training mode, in which it computes something else. Call model.eval().")
    survey, tolerance = _Survey(), checked_tolerance(tolerance)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        survey.run(model, inputs if isinstance(inputs, tuple | list | Mapping) else (inputs,))
        tasks, results = list(survey.tasks.values()), []
        if tasks:
            dags, counts = (
                [task.subgraph.dag.with_tolerance(tolerance) for task in tasks],
                [task.count for task in tasks],
            )
            results = tune_all(
                started, dags, counts, [target], "gradient", options, _RACE_SECONDS * len(tasks), True
            )
        else:
            warnings.warn("No part of this model could be imported. The summary says why.", stacklevel=3)
        with device_lock().exclusive():
            rows = [_raced(task, result) for task, result in zip(tasks, results, strict=True)]
            others = [_unimported(*key, uses) for key, uses in survey.left.items()]
    if results:
        reasons = {
            key: row.left_to_pytorch for key, row in zip(survey.tasks, rows, strict=True) if row.speedup
        }
        with Database(options["db"]) as database:
            write_verdicts(
                database,
                results[0].target,
                Verdicts(reasons, survey.shapes, dict.fromkeys(survey.tasks, tolerance)),
            )
    total = sum(row.count * row.torch_seconds for row in rows + others)
    shared = (replace(row, share=row.count * row.torch_seconds / (total or 1)) for row in rows + others)
    return ModelSummary(sorted(shared, key=lambda row: -row.share), time.monotonic() - started)


def _acts_on_training(module: torch.nn.Module) -> bool:
    kinds = torch.nn.modules.batchnorm._BatchNorm, torch.nn.modules.dropout._DropoutNd
    return module.training and isinstance(module, kinds)


def _is_here(target: Target) -> bool:
    """Whether a race on this machine says anything of that target."""
    return target.kind == "cpu" and (target.model, target.isa) == (probe_cpu().model, probe_cpu().isa)


def _raced(task: _Task, result: TuneResult) -> SubgraphSummary:
    subgraph, theirs = task.subgraph, in_pytorch(task.subgraph.nodes, task.values)
    row = SubgraphSummary(
        subgraph.dag.name, task.count, 0, 0, None, None, subgraph.dag.flop_count, result.trials, None
    )
    if result.error or not _is_here(result.target):
        return replace(
            row,
            torch_seconds=least_seconds(theirs)[0],
            left_to_pytorch=result.error and f"untuned: {result.error}",
        )
    ours, is_right = in_kernel(subgraph, result.kernel(), task.values)
    torch_seconds, seconds = least_seconds(theirs, ours)
    reason = "measured slower" if seconds > torch_seconds else None
    reason = reason if is_right else "its result differs from PyTorch's on the example inputs"
    return replace(
        row,
        torch_seconds=torch_seconds,
        kernel_seconds=seconds,
        speedup=torch_seconds / seconds,
        left_to_pytorch=reason,
    )


def _unimported(name: str, reason: str, uses: list[tuple[Node, Values]]) -> SubgraphSummary:
    batches = [batch_of(in_pytorch([node], values), ()) for node, values in uses if not node.is_impure()]
    seconds = sum(min(batch(1) for _ in range(3)) for batch in batches)
    return SubgraphSummary(
        name, len(uses), 0, seconds / len(uses), None, None, None, 0, f"unsupported: {reason}"
    )
