"""Cutting an ATen graph into subgraphs: each a layer, and the elementwise work that follows from it."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from ray_msched.errors import Error
from ray_msched.ir import AccessAnalyzer, ComputeDAG, Tensor
from ray_msched.operators.layers.view import Order, View
from ray_msched.pytorch.importer import Importer, Operand, Scope, is_number, name_of
from ray_msched.pytorch.layers import ATTENTION
from ray_msched.pytorch.moves import RESHAPES, is_view
from ray_msched.pytorch.operators import imported
from ray_msched.pytorch.symbols import Formula, Unsupported
from ray_msched.pytorch.windows import BATCH_NORM

_MOST_STEPS = 24  # in one subgraph
_SHORT_NAMES = {
    BATCH_NORM: "batch_norm",
    "native_layer_norm": "layer_norm",
    "native_group_norm": "group_norm",
    "max_pool2d_with_indices": "max_pool2d",
    ATTENTION: "attention",
}

# The nodes that give one value: an operator; the getitem of one of its results; a batch-norm folded in.
Step = Sequence[Node]


@dataclass(frozen=True)
class Subgraph:
    """The last of `nodes` is the only one that the graph goes on to read. `dag` gives it in that `order`."""

    nodes: Sequence[Node]
    operands: Sequence[Operand]
    dag: ComputeDAG
    order: Order
    sizes: Mapping[str, Formula]
    masks: Mapping[Formula, Node]
    """The masks whose filled lengths are among the sizes."""


@dataclass(frozen=True)
class Partition:
    subgraphs: list[Subgraph]
    left: dict[Node, str]
    """The operators that do some work and are in no subgraph, with the reason."""
    scope: Scope


def partition(graph: Graph, parameters: Collection[Node], **options: Any) -> Partition:
    """`options` are those of a Scope."""
    scope = Scope(_constants(graph, parameters), **options)
    found, taken = Partition([], {}, scope), set[Node]()
    for node in graph.nodes:
        if (
            not name_of(node)
            or node in scope.constants
            or is_view(node)
            or is_number(node)
            or _is_check(node)
        ):
            continue
        for step in _steps_at(node, scope.constants) if node not in taken else ():
            try:
                subgraph = _grown(step, Importer(scope), taken)
            except Unsupported as reason:
                found.left[node] = str(reason)
                continue
            found.subgraphs.append(subgraph)
            scope.layouts[subgraph.nodes[-1]] = subgraph.order
            taken.update(subgraph.nodes)
    return found


def _is_check(node: Node) -> bool:
    return name_of(node).startswith(("_assert", "sym_constrain"))


def _constants(graph: Graph, weights: Collection[Node]) -> set[Node]:
    constants = set(weights)
    for node in graph.nodes:
        # An operator of the user's own may depend on more than its arguments.
        is_aten = name_of(node) and node.target.namespace == "aten"
        is_pure = node.target is operator.getitem or (is_aten and not node.is_impure())
        is_made = node.op == "get_attr" or (is_pure and "empty" not in name_of(node))
        if (
            is_made
            and "val" in node.meta
            and not free_symbols(node.meta["val"])
            and constants.issuperset(node.all_input_nodes)
        ):
            constants.add(node)
    return constants


def _steps_at(node: Node, constants: Collection[Node]) -> list[Step]:
    if isinstance(node.meta.get("val"), tuple | list):
        return [[node, user] for user in node.users if user.users]
    if name_of(node) == "convolution" and len(node.users) == 1 and not node.args[6]:
        (norm,) = node.users
        fixed = (*node.all_input_nodes[1:], *norm.all_input_nodes[1:])
        if name_of(norm) == BATCH_NORM and norm.args[0] is node and all(each in constants for each in fixed):
            steps = _steps_at(norm, constants)
            if len(steps) == 1 and not steps[0][1].args[1] and node.meta["val"].dtype is torch.float32:
                return [[node, *steps[0]]]
    return [[node]]


def _import(step: Step, importer: Importer) -> View:
    laid = imported(importer, step[0], norm=step[1]) if len(step) > 2 else imported(importer, step[-1])
    importer.values[step[-1]] = laid
    return laid


def _grown(first: Step, importer: Importer, taken: Collection[Node]) -> Subgraph:
    """The longest run of steps that fuse with the first, and of which only the last is read outside."""
    steps, size = [first], prod(_import(first, importer).tensor.capacity)
    best, nodes = (1, len(importer.operands)), set(first)
    while len(steps) < _MOST_STEPS:
        users = {user for step in steps for user in _readers(step[-1]) if user not in nodes}
        if not users or min(users) in taken:
            break
        user, known = min(users), len(importer.tensors)
        is_reshape, options = name_of(user) in RESHAPES, _steps_at(user, importer.constants)
        if len(options) != 1 or (is_view(user) and not is_reshape):
            break
        try:
            laid = _import(options[0], importer)
        except Unsupported:
            break
        if not is_reshape and (prod(laid.tensor.capacity) != size or not _fuses(importer.tensors, known)):
            break
        steps.append(options[0])
        nodes.update(options[0])
        if not is_reshape and all(nodes.issuperset(_readers(each[-1])) for each in steps[:-1]):
            best = len(steps), len(importer.operands)
    members = [node for step in steps[: best[0]] for node in step]
    return subgraph_of(importer, members, importer.values[members[-1]], best[1])


def _readers(node: Node) -> list[Node]:
    return [user for user in node.users if name_of(user) != "sym_size" and not _is_check(user)]


def subgraph_of(
    importer: Importer, nodes: Sequence[Node], result: View, count: int | None = None
) -> Subgraph:
    """With the importer's first `count` operands."""
    operands = importer.operands[:count]
    try:
        dag = ComputeDAG(
            [each.placeholder for each in operands], [result.tensor], _label(nodes, operands, result)
        )
    except Error as error:
        raise Unsupported(f"this form of it is not imported: {error}") from error
    sizes = {each.name: importer.sizes.formulas[each.name] for each in dag.sizes}
    masks = {symbol: mask for symbol, mask in importer.masks.items() if symbol in sizes.values()}
    return Subgraph(nodes, operands, dag, result.order, sizes, masks)


def _label(nodes: Sequence[Node], operands: Sequence[Operand], result: View) -> str:
    words = (
        _SHORT_NAMES.get(name, name).strip("_")
        for name in map(name_of, nodes)
        if name and name not in RESHAPES
    )
    *given, made = (
        "×".join(map(str, each.shape)) for each in (*(o.placeholder for o in operands[:2]), result.tensor)
    )
    return f"{'+'.join(words) or 'copy'}({', '.join(given)}) -> {made}"


def _fuses(tensors: Sequence[Tensor], known: int) -> bool:
    """Whether the tensors after the first `known` read element for element, so can run on a finished tile."""
    return all(map(AccessAnalyzer(tensors).is_simple_access, tensors[known:]))
