"""A whole model as one kernel."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch.fx import Node

from ray_msched.codegen.program import Argument
from ray_msched.errors import Error
from ray_msched.ir.dag import checked_tolerance
from ray_msched.ir.sizes import sizes_in
from ray_msched.pytorch.exported import Traced, exported, planned, traced
from ray_msched.pytorch.fragments import operand_array
from ray_msched.pytorch.importer import dtype_of, example_of
from ray_msched.pytorch.linking import Linker
from ray_msched.pytorch.plan import Call
from ray_msched.pytorch.programs import COMPILE_SECONDS, is_out_of_cache, programs_for
from ray_msched.pytorch.symbols import Formula, Sizes, Unsupported
from ray_msched.pytorch.weights import checked_weights
from ray_msched.runtime import Kernel, compile_program, device_lock
from ray_msched.runtime.call.arguments import tensor_to_array
from ray_msched.runtime.call.model import with_weights
from ray_msched.target import Target, resolve_target


def compile_model(
    model: Any,
    inputs: Any,
    db: str | os.PathLike[str] | None,
    dynamic_shapes: Any,
    tolerance: float | None,
    weights: str | None,
    target: str | Target | None,
    threads: int | None,
) -> Kernel:
    resolved, tolerance, weights = (
        resolve_target(target, threads),
        checked_tolerance(tolerance),
        checked_weights(weights),
    )
    if resolved.kind != "cpu":
        raise Error("Whole models are compiled for CPUs only. Leave out the target.")
    graph = traced(exported(model, inputs, dynamic_shapes))
    plan, state = planned(graph, graph.partition(weights))
    plan.steps = [
        s._replace(dag=s.dag.with_tolerance(tolerance)) if isinstance(s, Call) else s for s in plan.steps
    ]
    initial = {
        memory: tensor_to_array(graph.values[node].contiguous(), "The state")
        for memory, node in state.items()
        if graph.values[node].contiguous().reshape(-1).view(torch.uint8).any()
    }
    arguments = _arguments(graph)
    with device_lock().shared(), torch.no_grad():
        linker = Linker(
            plan,
            programs_for((each.dag for each in plan.calls), db, resolved, is_out_of_cache(plan, resolved)),
            initial,
        )
        try:
            program = linker.program(resolved, *arguments)
        except Unsupported as reason:
            raise Error(
                f"This model cannot be compiled whole: {reason}. Fix the sizes that it depends on."
            ) from None
        artifact = compile_program(program, timeout=COMPILE_SECONDS)
        return with_weights(
            artifact, linker.weights(artifact, lambda each: operand_array(each, graph.values))
        )


def _arguments(graph: Traced) -> tuple[list[Argument], list[Argument], list[Formula]]:
    """The inputs, the outputs, and the symbol of each size in their shapes."""
    sizes = Sizes(graph.ranges)

    def argument(node: Node, name: str) -> Argument:
        return Argument(name, dtype_of(node), tuple(map(sizes.extent, example_of(node).shape)))

    try:
        inputs = [argument(node, name) for node, name in graph.names.items()]
        known = dict(sizes.formulas)
        outputs = [argument(node, f"output{number}") for number, node in enumerate(graph.outputs)]
    except Unsupported as reason:
        raise Error(f"An input or an output of this model cannot be passed to a kernel: {reason}.") from None
    if others := [each for name, each in sizes.formulas.items() if name not in known or not each.is_Symbol]:
        raise Error(
            f"An input or an output has the extent {others[0]}, which is no sum, multiple or quotient of the "
            "inputs' sizes. Return it in another shape, or fix one of its sizes."
        )
    return inputs, outputs, [known[each.name] for each in sizes_in(n for a in inputs for n in a.shape)]
