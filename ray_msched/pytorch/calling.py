"""A subgraph's kernel in the place of its nodes, with weights that are packed again when they change."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from math import prod
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ray_msched.pytorch.freshness import state_of
from ray_msched.pytorch.importer import Order
from ray_msched.pytorch.partition import Subgraph
from ray_msched.runtime import Kernel

_CPU = torch.device("cpu")


def extracted(outputs: Sequence[Node], inputs: Sequence[Node]) -> GraphModule:
    """The part of a graph that leads from those inputs to those outputs, as a module that gives a tuple."""
    graph, needed, pending = Graph(), set[Node](), list(outputs)
    copies = {node: graph.placeholder(node.name) for node in inputs}
    while pending:
        if (node := pending.pop()) not in needed and node not in copies:
            needed.add(node)
            pending += node.all_input_nodes
    for node in sorted(needed):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return GraphModule(torch.nn.Module(), graph)


def weights_behind(nodes: Sequence[Node]) -> list[Node]:
    found = (
        each
        for node in nodes
        for each in ([node] if node.op == "placeholder" else weights_behind(node.all_input_nodes))
    )
    return list(dict.fromkeys(found))


class SubgraphCall:
    """Takes the values of `arguments`: the subgraph's activations, then its constants' weights."""

    def __init__(self, subgraph: Subgraph, kernel: Kernel) -> None:
        self._kernel = kernel
        self._passed = [each for each in subgraph.operands if not each.placeholder.constant]
        self._fixed = {
            place: each for place, each in enumerate(subgraph.operands) if each.placeholder.constant
        }
        constants = [node for operand in self._fixed.values() for node in operand.nodes]
        activations, weights = (
            [node for each in self._passed for node in each.nodes],
            weights_behind(constants),
        )
        self.arguments, self._first_weight = [*activations, *weights], len(activations)
        self._constants = extracted(constants, weights)
        self._shape, self._strides = _as_torch_sees(subgraph.dag.outputs[0].shape, subgraph.order)
        self._ready_strides = [
            None if each.derive else _as_torch_sees(each.placeholder.shape, each.order)[1]
            for each in self._passed
        ]
        # The weights are kept, so that no other tensor can come to have the same address.
        self._bound: tuple[Any, Kernel, Sequence[torch.Tensor]] = None, kernel, ()

    def __call__(self, *values: torch.Tensor) -> torch.Tensor:
        weights = values[self._first_weight :]
        state = state_of(weights)
        known, kernel, _ = self._bound
        if state != known:
            constants = iter(self._constants(*weights))
            packed = {
                i: each.value(*(next(constants) for _ in each.nodes)) for i, each in self._fixed.items()
            }
            kernel = self._kernel.with_constants(packed)
            self._bound = state, kernel, [weight.detach() for weight in weights]
        # Kernels leave the interpreter's caches cold, so every call into torch here costs microseconds.
        out = torch.empty_strided(self._shape, self._strides, dtype=torch.float32, device=_CPU)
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
    """Edits the module. Its results keep their strides, though their sources may now be channels-last."""
    graph, aten = module.graph, torch.ops.aten
    calls = [(subgraph.nodes[-1], SubgraphCall(subgraph, kernel)) for subgraph, kernel in chosen]
    replaced: dict[Node, Node] = {}
    for last, call in sorted(calls, key=lambda pair: pair[0]):
        with graph.inserting_after(last):
            replaced[last] = graph.call_function(
                _named(call), tuple(replaced.get(n, n) for n in call.arguments)
            )
        replaced[last].meta = last.meta
        last.replace_all_uses_with(replaced[last])
    for node in list(graph.nodes):
        if node.target in (aten.view.default, aten._unsafe_view.default) and not _of_an_input(node):
            node.target = aten.reshape.default
        elif node.op == "output" or _depends_on_strides(node):
            _restore_strides(graph, node)
    graph.eliminate_dead_code()
    module.recompile()
    return module


def _named(call: SubgraphCall) -> Any:
    def ray_msched_kernel(*values: torch.Tensor) -> torch.Tensor:
        return call(*values)

    return ray_msched_kernel


def _of_an_input(node: Node) -> bool:
    return node.op == "placeholder" or (
        getattr(node.target, "is_view", False) and _of_an_input(node.all_input_nodes[0])
    )


def _depends_on_strides(node: Node) -> bool:
    """Or may: only ATen's operators are known to take any."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return node.op == "call_function" and isinstance(node.target, torch._ops.HigherOrderOperator)
    return node.target.namespace != "aten" or any(
        word in node.target.name() for word in ("as_strided", "view_as", "view.dtype")
    )


def _restore_strides(graph: Graph, user: Node) -> None:
    for node in user.all_input_nodes:
        example = node.meta.get("val")
        if isinstance(example, torch.Tensor) and example.ndim > 1 and not _of_an_input(node):
            with graph.inserting_before(user):
                user.replace_input_with(node, graph.call_function(_with_strides, (node, example.stride())))


def _with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    if tensor.stride() == tuple(strides) or 0 in strides:
        return tensor
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
