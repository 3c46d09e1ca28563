"""Which of a graph's subgraphs a database has kernels for, and those kernels linked."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import sympy
from torch.fx import GraphModule

from ray_msched.codegen.program import Argument
from ray_msched.database import Database
from ray_msched.ir import ComputeDAG
from ray_msched.ir.sizes import solved
from ray_msched.pytorch.calling import Pack
from ray_msched.pytorch.capture import weight_nodes
from ray_msched.pytorch.importer import Scope, dtype_of
from ray_msched.pytorch.linking import Linker
from ray_msched.pytorch.partition import Subgraph, partition
from ray_msched.pytorch.programs import COMPILE_SECONDS, has_records, is_out_of_cache, programs_for
from ray_msched.pytorch.stretches import Stretch
from ray_msched.pytorch.symbols import Ranges
from ray_msched.pytorch.verdicts import Verdicts, read_verdicts
from ray_msched.runtime import compile_program, device_lock
from ray_msched.runtime.call.model import with_weights
from ray_msched.target import Target


class Choice(NamedTuple):
    """Of a graph's subgraphs, so many were tuned, and `chosen` did not lose to PyTorch."""

    tuned: int
    untuned: int
    chosen: list[Subgraph]
    scope: Scope


class Library:
    def __init__(self, db: str | os.PathLike[str], target: Target) -> None:
        self.db, self.target, self.verdicts = Path(db).expanduser().absolute(), target, Verdicts()
        self._sized: list[ComputeDAG] = []
        if self.db.exists():
            with Database(self.db, readonly=True) as database:
                self.verdicts = read_verdicts(database, target)
                dags = (each.with_tolerance(None) for each in database.workloads() if self.verdicts.ranges)
                self._sized = [d for d in dags if d.sizes and d.structural_hash in self.verdicts.reasons]

    def best_choice(self, module: GraphModule, weights: Collection[int], options: Iterable[Ranges]) -> Choice:
        """Among some guesses at the ranges that the graph was tuned for."""
        choices = []
        for ranges in options:
            choices.append(self._choice(module, weights, ranges))
            if not choices[-1].untuned:
                break
        return max(choices, key=lambda each: each.tuned)

    def _choice(self, module: GraphModule, weights: Collection[int], ranges: Ranges) -> Choice:
        found, reasons = (
            partition(module.graph, weight_nodes(module, weights), ranges=ranges),
            self.verdicts.reasons,
        )
        subgraphs, tuned, chosen = list(map(self._as_tuned, found.subgraphs)), 0, []
        if self.db.exists():
            with Database(self.db, readonly=True) as database:
                for subgraph in subgraphs:
                    key = subgraph.dag.structural_hash
                    dag = subgraph.dag.with_tolerance(self.verdicts.tolerances.get(key))
                    if key in reasons or has_records(database, dag, self.target):
                        tuned += 1
                        chosen += [] if reasons.get(key) else [replace(subgraph, dag=dag)]
        return Choice(tuned, len(found.subgraphs) - tuned, chosen, found.scope)

    def _as_tuned(self, subgraph: Subgraph) -> Subgraph:
        """torch.compile fixes the sizes at a model's first call, and a sized kernel serves those too."""
        own = subgraph.dag
        if own.sizes or own.structural_hash in self.verdicts.reasons:
            return subgraph
        for dag in self._sized:
            shapes = [[each.shape for each in (*d.inputs, *d.outputs)] for d in (dag, own)]
            if list(map(len, shapes[0])) != list(map(len, shapes[1])):
                continue
            values = solved(pair for both in zip(*shapes, strict=True) for pair in zip(*both, strict=True))
            if all(each.low <= values.get(each, 0) <= each.high for each in dag.sizes):
                point = {each.name: value for each, value in values.items()}
                if dag.at(point).structural_hash == own.structural_hash:
                    sizes = {name: sympy.Integer(value) for name, value in point.items()}
                    return replace(subgraph, dag=dag, sizes=sizes)
        return subgraph

    def link(self, stretch: Stretch) -> Pack:
        """Calls pass addresses, so an argument needs no more than its type."""
        plan, types = stretch.plan, [each.placeholder.dtype for each in stretch.operands]
        inputs = [Argument("", each, ()) for each in ["int64"] * bool(stretch.symbols) + types]
        outputs = [Argument("", dtype_of(each), ()) for each in stretch.outputs]
        with device_lock().shared():
            dags = (each.dag for each in plan.calls)
            linker = Linker(
                plan, programs_for(dags, self.db, self.target, is_out_of_cache(plan, self.target))
            )
            artifact = compile_program(linker.program(self.target, inputs, outputs), timeout=COMPILE_SECONDS)
        return lambda value_of: with_weights(artifact, linker.weights(artifact, value_of))._call_on_trust
