"""Cutting an ATen graph into subgraphs: each a layer, and the elementwise work that follows from it."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch.fx import Graph, Node

from ray_msched.errors import Error
from ray_msched.ir import AccessAnalyzer, ComputeDAG, Tensor
from ray_msched.operators.layers.view import Order, View
from ray_msched.pytorch.elementwise import FUNCTIONS, RESHAPES, elementwise, reshaped
from ray_msched.pytorch.importer import Importer, Operand, Unsupported, shape_of
from ray_msched.pytorch.layers import BATCH_NORM, LAYERS

_MOST_STEPS = 24  # in one subgraph
_SHORT_NAMES = {
    BATCH_NORM: "batch_norm",
    "native_layer_norm": "layer_norm",
    "max_pool2d_with_indices": "max_pool2d",
    "_scaled_dot_product_flash_attention_for_cpu": "attention",
}

# The nodes that give one value: an operator; the getitem of its first result; a batch-norm folded in.
Step = Sequence[Node]


@dataclass(frozen=True)
class Subgraph:
    """The last of `nodes` is the only one that the graph goes on to read. `dag` gives it in that `order`."""

    nodes: Sequence[Node]
    operands: Sequence[Operand]
    dag: ComputeDAG
    order: Order


@dataclass(frozen=True)
class Partition:
    subgraphs: list[Subgraph]
    left: dict[Node, str]
    """The operators that do some work and are in no subgraph, with the reason."""
    constants: Collection[Node]


def partition(graph: Graph, weights: Collection[Node]) -> Partition:
    constants = _constants(graph, weights)
    found, layouts, taken = Partition([], {}, constants), dict[Node, Order](), set[Node]()
    for node in graph.nodes:
        if (
            not _name(node)
            or node in taken
            or node in constants
            or node.target.is_view
            or _name(node) in RESHAPES
        ):
            continue
        try:
            subgraph = _grown(node, Importer(constants, layouts), taken)
        except Unsupported as reason:
            found.left[node] = str(reason)
            continue
        found.subgraphs.append(subgraph)
        layouts[subgraph.nodes[-1]] = subgraph.order
        taken.update(subgraph.nodes)
    return found


def _name(node: Node) -> str:
    """An ATen operator's name, without its overload; any other operator's in full."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return ""
    return node.target.overloadpacket.__name__ if node.target.namespace == "aten" else str(node.target)


def _constants(graph: Graph, weights: Collection[Node]) -> set[Node]:
    constants = set(weights)
    for node in graph.nodes:
        # An operator of the user's own may depend on more than its arguments.
        is_aten = _name(node) and node.target.namespace == "aten"
        is_pure = node.target is operator.getitem or (is_aten and not node.is_impure())
        if is_pure and node.all_input_nodes and constants.issuperset(node.all_input_nodes):
            constants.add(node)
    return constants


def _step_at(node: Node, constants: Collection[Node]) -> Step:
    if isinstance(node.meta.get("val"), tuple | list):
        used = [user for user in node.users if user.users]
        if len(used) != 1 or used[0].target is not operator.getitem or used[0].args[1] != 0:
            raise Unsupported("a result other than its first is used")
        return [node, used[0]]
    if _name(node) == "convolution" and len(node.users) == 1:
        (norm,) = node.users
        fixed = (*node.all_input_nodes[1:], *norm.all_input_nodes[1:])
        if _name(norm) == BATCH_NORM and norm.args[0] is node and all(each in constants for each in fixed):
            return [node, *_step_at(norm, constants)]
    return [node]


def _import(step: Step, importer: Importer) -> View:
    node, name = step[0], _name(step[0])
    if name not in (*LAYERS, *FUNCTIONS, *RESHAPES):
        raise Unsupported("this operator is not imported")
    for each in (step[-1], *node.all_input_nodes):
        shape_of(each)
    try:
        if name in LAYERS:
            folded = {"norm": step[1]} if len(step) > 2 else {}
            laid = LAYERS[name](importer, node, *node.args, **node.kwargs, **folded)
        else:
            laid = (elementwise if name in FUNCTIONS else reshaped)(importer, node, name)
    except (Error, TypeError) as error:
        raise Unsupported(f"this form of it is not imported: {error}") from error
    if (laid.shape, laid.tensor.dtype) != (shape_of(step[-1]), "float32"):
        raise Unsupported("this form of it is not imported")
    importer.values[step[-1]] = laid
    return laid


def _grown(first: Node, importer: Importer, taken: Collection[Node]) -> Subgraph:
    """The longest run of steps that fuse with the first, and of which only the last is read outside."""
    steps = [_step_at(first, importer.constants)]
    size = prod(_import(steps[0], importer).shape)
    best, nodes = (1, len(importer.operands)), set(steps[0])
    while len(steps) < _MOST_STEPS:
        users = {user for step in steps for user in step[-1].users if user not in nodes}
        if not users or min(users) in taken:
            break
        user, known = min(users), len(importer.tensors)
        try:
            step = _step_at(user, importer.constants)
            laid = _import(step, importer)
        except Unsupported:
            break
        is_reshape = _name(user) in RESHAPES
        if not is_reshape and (prod(laid.shape) != size or not _fuses(importer.tensors, known)):
            break
        steps.append(step)
        nodes.update(step)
        if not is_reshape and all(nodes.issuperset(each[-1].users) for each in steps[:-1]):
            best = len(steps), len(importer.operands)
    steps, operands = steps[: best[0]], importer.operands[: best[1]]
    result = importer.values[steps[-1][-1]]
    members = [node for step in steps for node in step]
    try:
        dag = ComputeDAG(
            [each.placeholder for each in operands], [result.tensor], _label(members, operands, result)
        )
    except Error as error:
        raise Unsupported(f"this form of it is not imported: {error}") from error
    return Subgraph(members, operands, dag, result.order)


def _label(nodes: Sequence[Node], operands: Sequence[Operand], result: View) -> str:
    words = (
        _SHORT_NAMES.get(name, name).strip("_") for name in map(_name, nodes) if name and name not in RESHAPES
    )
    *given, made = (
        "×".join(map(str, each.shape)) for each in (*(o.placeholder for o in operands[:2]), result.tensor)
    )
    return f"{'+'.join(words)}({', '.join(given)}) -> {made}"


def _fuses(tensors: Sequence[Tensor], known: int) -> bool:
    """Whether the tensors after the first `known` read element for element, so can run on a finished tile."""
    return all(map(AccessAnalyzer(tensors).is_simple_access, tensors[known:]))
