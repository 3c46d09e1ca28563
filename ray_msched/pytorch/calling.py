"""A graph with one call in the place of each stretch, whose weights are packed again when they change."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import numpy as np
import sympy
import torch
from torch.fx import Graph, GraphModule, Node

from ray_msched.operators.layers.view import Order
from ray_msched.pytorch.fragments import behind, operand_array
from ray_msched.pytorch.freshness import Fresh
from ray_msched.pytorch.importer import Operand, Scope, example_of, name_of
from ray_msched.pytorch.moves import is_view
from ray_msched.pytorch.partition import Subgraph
from ray_msched.pytorch.stretches import Stretch, needs_values, stretches_of
from ray_msched.pytorch.strides import keep_traced_strides
from ray_msched.pytorch.symbols import Formula, evaluator, formula_of

Run: TypeAlias = Callable[[list[torch.Tensor], list[torch.Tensor]], None]
"""Takes a plan's inputs and outputs, which are dense."""
Pack: TypeAlias = Callable[[Callable[[Operand], np.ndarray]], Run]
"""Takes the source of a plan's weights."""

_CPU = torch.device("cpu")


class StretchCall:
    """Takes the values of `arguments`: the symbols, the stretch's activations, and then its weights."""

    def __init__(self, stretch: Stretch, symbols: Sequence[Node], pack: Pack) -> None:
        self._operands, self._symbol_count = stretch.operands, len(symbols)
        given = [*symbols, *(node for each in stretch.operands for node in each.nodes)]
        constants = [node for m in stretch.plan.memories("weight") if m.operand for node in m.operand.nodes]
        weights = [node for node in behind(constants) if node.op == "placeholder"]
        self.arguments, self._first_weight = [*given, *weights], len(given)
        self._outputs = [
            (evaluator(_shape(node), stretch.symbols), order, example_of(node).dtype)
            for node, order in stretch.outputs.items()
        ]

        def packed(values: Sequence[torch.Tensor]) -> Run:
            return pack(lambda operand: operand_array(operand, dict(zip(weights, values, strict=True))))

        self._run_for = Fresh(packed)

    def __call__(self, *values: Any) -> list[torch.Tensor]:
        run, sizes = self._run_for(values[self._first_weight :]), values[: self._symbol_count]
        inputs, given = [torch.tensor(sizes, device=_CPU)] if sizes else [], iter(values[len(sizes) :])
        inputs += [each.value(*[next(given) for _ in each.nodes]) for each in self._operands]
        outputs = [
            torch.empty_permuted(shape(*sizes), order, dtype=dtype, device=_CPU)
            for shape, order, dtype in self._outputs
        ]
        run(inputs, outputs)
        return outputs


def _shape(node: Node) -> list[Formula]:
    return list(map(formula_of, example_of(node).shape))


def _dense_strides(node: Node, order: Order) -> list[Formula]:
    shape = _shape(node)
    return [sympy.Mul(*(shape[a] for a in order[order.index(axis) + 1 :])) for axis in range(len(order))]


def symbol_inputs(graph: Graph) -> dict[Formula, Node]:
    given = (
        node for node in graph.find_nodes(op="placeholder") if type(node.meta.get("val")) is torch.SymInt
    )
    return {symbol: node for node in given if (symbol := formula_of(node.meta["val"])).is_Symbol}


def with_kernels(
    module: GraphModule, chosen: Collection[Subgraph], scope: Scope, link: Callable[[Stretch], Pack]
) -> GraphModule:
    graph, symbols = Graph(), symbol_inputs(module.graph)
    stretches = stretches_of(module.graph, chosen, scope, list(symbols))
    ending = {each.subgraphs[-1].nodes[-1]: each for each in stretches}
    members = {node for each in chosen for node in each.nodes}
    copies: dict[Node, Node] = {}
    strides: dict[Node, Sequence[Formula] | None] = {}

    def numbers(formulas: Sequence[Formula]) -> Any:
        if all(each.is_Integer for each in formulas):
            return tuple(map(int, formulas))
        return graph.call_function(evaluator(formulas, list(symbols)), tuple(map(copy_of, symbols.values())))

    def copy_of(node: Node) -> Node:
        """What depends on a stretch is copied only when it is needed, and so after the call."""
        if node not in copies:
            size = formula_of(node.meta["val"]) if name_of(node) == "sym_size" else None
            if size is not None and size.free_symbols <= symbols.keys():
                copies[node] = graph.call_function(operator.getitem, (numbers([size]), 0))
            else:
                copies[node] = graph.node_copy(node, copy_of)
        return copies[node]

    for node in module.graph.nodes:
        if stretch := ending.get(node):
            call = StretchCall(stretch, list(symbols.values()), link(stretch))
            made = graph.call_function(_named(call), tuple(map(copy_of, call.arguments)))
            strides[made] = None
            for place, (result, order) in enumerate(stretch.outputs.items()):
                copies[result] = graph.call_function(operator.getitem, (made, place))
                copies[result].meta, strides[copies[result]] = result.meta, _dense_strides(result, order)
        elif node not in members and not is_view(node) and needs_values(node):
            copy_of(node)
    rewritten = GraphModule(module, graph)
    graph.eliminate_dead_code()
    keep_traced_strides(graph, strides, symbols.keys(), numbers)
    rewritten.recompile()
    return rewritten


def _named(call: StretchCall) -> Any:
    def ray_msched_kernel(*values: Any) -> list[torch.Tensor]:
        return call(*values)

    return ray_msched_kernel
