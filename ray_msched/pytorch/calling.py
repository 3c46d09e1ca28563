"""A subgraph's kernel in the place of its nodes, with weights that are packed again when they change."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from math import prod
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ray_msched.operators.layers.view import Order
from ray_msched.pytorch.freshness import Fresh
from ray_msched.pytorch.partition import Subgraph
from ray_msched.pytorch.strides import keep_traced_strides
from ray_msched.runtime import Kernel

_CPU = torch.device("cpu")


def behind(outputs: Sequence[Node], inputs: Collection[Node] = ()) -> list[Node]:
    """Those nodes and all that they follow from, as far back as `inputs`, in the graph's order."""
    found, pending = set[Node](), list(outputs)
    while pending:
        if (node := pending.pop()) not in found and node not in inputs:
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)


def extracted(outputs: Sequence[Node], inputs: Sequence[Node]) -> GraphModule:
    """The part of a graph that leads from those inputs to those outputs, as a module that gives a tuple."""
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in behind(outputs, set(inputs)):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return GraphModule(torch.nn.Module(), graph)


class SubgraphCall:
    """Takes the values of `arguments`: the subgraph's activations, then its constants' weights."""

    def __init__(self, subgraph: Subgraph, kernel: Kernel) -> None:
        self._passed = [each for each in subgraph.operands if not each.placeholder.constant]
        fixed = {place: each for place, each in enumerate(subgraph.operands) if each.placeholder.constant}
        constants = [node for operand in fixed.values() for node in operand.nodes]
        activations = [node for each in self._passed for node in each.nodes]
        weights = [node for node in behind(constants) if node.op == "placeholder"]
        self.arguments, self._first_weight = [*activations, *weights], len(activations)
        self._shape, self.strides = _as_torch_sees(subgraph.dag.outputs[0].shape, subgraph.order)
        self._ready_strides = [
            None if each.derive else _as_torch_sees(each.placeholder.shape, each.order)[1]
            for each in self._passed
        ]
        derive = extracted(constants, weights)

        def packed(values: Sequence[torch.Tensor]) -> Kernel:
            derived = iter(derive(*values))
            return kernel.with_constants(
                {place: each.value(*(next(derived) for _ in each.nodes)) for place, each in fixed.items()}
            )

        self._kernel_for = Fresh(packed)

    def __call__(self, *values: torch.Tensor) -> torch.Tensor:
        kernel = self._kernel_for(values[self._first_weight :])
        # Kernels leave the interpreter's caches cold, so every call into torch here costs microseconds.
        out = torch.empty_strided(self._shape, self.strides, dtype=torch.float32, device=_CPU)
        inputs, given = [], iter(values)
        for operand, strides in zip(self._passed, self._ready_strides, strict=True):
            value = operand.value(*[next(given) for _ in operand.nodes]) if operand.derive else next(given)
            if strides is not None and value.stride() != strides:
                value = operand.value(value)
            inputs.append(value.resolve_neg() if value.is_neg() else value)
        kernel._call_on_trust(inputs, out)
        return out


def _as_torch_sees(shape: Sequence[int], order: Order) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and strides of a dense array that has torch's axes in that order."""
    places = [order.index(axis) for axis in range(len(order))]
    return tuple(shape[place] for place in places), tuple(prod(shape[place + 1 :]) for place in places)


def with_kernels(module: GraphModule, chosen: Collection[tuple[Subgraph, Kernel]]) -> GraphModule:
    """Edits the module."""
    graph = module.graph
    calls = [(subgraph.nodes[-1], SubgraphCall(subgraph, kernel)) for subgraph, kernel in chosen]
    replaced: dict[Node, Node] = {}
    for last, call in sorted(calls, key=lambda pair: pair[0]):
        with graph.inserting_after(last):
            replaced[last] = graph.call_function(
                _named(call), tuple(replaced.get(n, n) for n in call.arguments)
            )
        replaced[last].meta = last.meta
        last.replace_all_uses_with(replaced[last])
    graph.eliminate_dead_code()
    keep_traced_strides(graph, {replaced[last]: call.strides for last, call in calls})
    module.recompile()
    return module


def _named(call: SubgraphCall) -> Any:
    def ray_msched_kernel(*values: torch.Tensor) -> torch.Tensor:
        return call(*values)

    return ray_msched_kernel
