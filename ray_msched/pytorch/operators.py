"""One node as an expression: by a function of ours, or else through PyTorch's decomposition of it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch.fx import Node, map_arg

from ray_msched.errors import Error
from ray_msched.operators.layers.view import View
from ray_msched.pytorch.elementwise import FACTORIES, FUNCTIONS, elementwise, made
from ray_msched.pytorch.fragments import functional_graph
from ray_msched.pytorch.importer import Importer, dtype_of, example_of, is_number, name_of
from ray_msched.pytorch.layers import ATTENTION, LAYERS, UPDATES
from ray_msched.pytorch.moves import MOVES, VIEWS, is_view, part
from ray_msched.pytorch.symbols import Unsupported
from ray_msched.pytorch.windows import WINDOWS

_OWN = LAYERS | WINDOWS | MOVES | VIEWS
_DEEPEST = 6  # decompositions within decompositions
_ATEN = torch.ops.aten


def imported(importer: Importer, node: Node, depth: int = 0, **folded: Node) -> View:
    """`node` gives one tensor: it is an operator, or takes one of an operator's results."""
    operation, number = node.args if node.target is operator.getitem else (node, None)
    assert isinstance(operation, Node)
    example_of(node)
    if not name_of(operation) or (operation.is_impure() and name_of(operation) != ATTENTION):
        raise Unsupported("this operator is not imported")
    known = len(importer.operands), len(importer.tensors)
    try:
        try:
            laid = _directly(importer, node, operation, number, folded)
        except (Unsupported, TypeError):
            if folded or depth == _DEEPEST or not _decomposition(operation):
                raise
            importer.forget_since(*known)
            laid = _decomposed(importer, operation, number, depth)
        laid = importer.converted(laid, dtype_of(node))
    except (Error, TypeError) as error:
        raise Unsupported(f"this form of it is not imported: {error}") from error
    traced = example_of(node).shape
    if len(traced) != len(laid.shape) or not all(map(importer.sizes.agrees, laid.shape, traced)):
        raise Unsupported("this form of it is not imported")
    return laid


def _directly(importer: Importer, node: Node, operation: Node, number: Any, folded: dict[str, Node]) -> View:
    name = name_of(operation)
    if node is not operation and is_view(node):
        return part(importer, node, operation, number)
    if number and name in _OWN:
        raise Unsupported("a result other than its first is used")
    if name in _OWN:
        return _OWN[name](importer, operation, *operation.args, **operation.kwargs, **folded)
    if name in FUNCTIONS or name in FACTORIES:
        return (elementwise if name in FUNCTIONS else made)(importer, operation, name)
    raise Unsupported("this operator is not imported")


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    """Ours are for those that PyTorch leaves whole, or takes down to primitives."""
    own: dict[Any, Callable[..., Any]] = {
        _ATEN.max.dim: lambda x, *along: (x.amax(*along), x.argmax(*along)),
        _ATEN.min.dim: lambda x, *along: (x.amin(*along), x.argmin(*along)),
        _ATEN.max.default: lambda x: x.amax(),
        _ATEN.min.default: lambda x: x.amin(),
        _ATEN.var_mean.correction: _variance_and_mean,
    }
    return {**decomposition_table, **dict(core_aten_decompositions().items()), **own}


def _variance_and_mean(x: Any, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    return x.var(dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim)


def _decomposition(operation: Node) -> Callable[..., Any] | None:
    target: Any = operation.target
    is_fit = torch.Tag.nondeterministic_seeded not in target.tags and not target.is_view
    return _decompositions().get(target) if is_fit and name_of(operation) not in UPDATES else None


def _decomposed(importer: Importer, operation: Node, number: Any, depth: int) -> View:
    function, given = _decomposition(operation), operation.all_input_nodes
    assert function is not None

    def call(*values: Any) -> Any:
        value_of = dict(zip(given, values, strict=True)).__getitem__
        results = function(*map_arg(operation.args, value_of), **map_arg(operation.kwargs, value_of))
        return results if number is None else results[number]

    try:
        with example_of(operation).fake_mode:
            graph = functional_graph(call, *(each.meta["val"] for each in given)).graph
    except Exception as error:  # a decomposition declines by any means
        raise Unsupported("this form of it is not imported") from error
    graph.eliminate_dead_code()
    importer.inner.update(graph.nodes)
    for outer, inner in zip(given, graph.find_nodes(op="placeholder"), strict=True):
        if inner.users and not is_number(outer):
            importer.values[inner] = importer.stored(outer)
    for node in graph.nodes:
        if node.op == "get_attr":
            raise Unsupported("this form of it is not imported")
        if node.op == "call_function" and isinstance(node.meta.get("val"), torch.Tensor):
            importer.values[node] = imported(importer, node, depth + 1)
    results = graph.output_node().all_input_nodes
    if len(results) != 1:
        raise Unsupported("this form of it is not imported")
    return importer.values[results[0]]
