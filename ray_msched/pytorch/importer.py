"""One subgraph's expression as it is built: what it reads of the graph, and the tensors so far."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ray_msched import ir
from ray_msched.ir import Tensor
from ray_msched.operators.layers.view import Order, View


class Unsupported(Exception):
    """Why a node stays with PyTorch."""


def example_of(node: Node) -> Any:
    """The fake tensor that tracing left on a node; for an operator with several results, the first."""
    value = node.meta.get("val")
    value = value[0] if isinstance(value, tuple | list) and value else value
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or not value.is_cpu:
        raise Unsupported("not a dense tensor on the CPU")
    if value.dtype is not torch.float32:
        raise Unsupported(f"{value.dtype} is not imported")
    if not all(type(size) is int and size > 0 for size in (*value.shape, *(n + 1 for n in value.stride()))):
        raise Unsupported("its shape is dynamic or empty")
    return value


def shape_of(node: Node) -> tuple[int, ...]:
    return tuple(example_of(node).shape)


def order_of(node: Node) -> Order:
    """An axis of one element, or a broadcast one, keeps its place."""
    value = example_of(node)
    moving = [axis for axis in range(value.ndim) if value.shape[axis] > 1 and value.stride(axis)]
    by_stride = iter(sorted(moving, key=lambda axis: -value.stride(axis)))
    return tuple(next(by_stride) if axis in moving else axis for axis in range(value.ndim))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


@dataclass(frozen=True)
class Operand:
    """A placeholder, and how to make its value from those of some nodes."""

    placeholder: Tensor
    nodes: tuple[Node, ...]
    order: Order
    derive: Callable[..., torch.Tensor] | None = None

    def value(self, *tensors: torch.Tensor) -> torch.Tensor:
        return (self.derive(*tensors) if self.derive else tensors[0]).permute(self.order).contiguous()


class Importer:
    """`constants` follow from the weights alone. `layouts` has the order of what earlier subgraphs give."""

    def __init__(self, constants: Collection[Node], layouts: Mapping[Node, Order]) -> None:
        self.constants, self._layouts = constants, layouts
        self.values: dict[Node, View] = {}
        self.operands: list[Operand] = []
        self.tensors: list[Tensor] = []
        self._read: dict[tuple[Node, Order], View] = {}

    def layout(self, node: Node) -> Order:
        return self.values[node].order if node in self.values else self._layouts.get(node) or order_of(node)

    def is_free(self, node: Node) -> bool:
        """Whether it has no layout yet: a constant, or a later layer's result, such as a shortcut's."""
        is_view = getattr(node.target, "is_view", False)
        return node in self.constants or (not is_view and any(own < node for own in self.values))

    def read(self, node: Node, order: Order | None = None) -> View:
        """A value from outside comes in that `order`, which costs a copy unless it is constant or has it."""
        if node in self.values:
            return self.values[node]
        key = node, self.layout(node) if order is None else order
        if key not in self._read:
            self._read[key] = self.derived(shape_of(node), key[1], None, node)
        return self._read[key]

    def derived(
        self, shape: Sequence[int], order: Order, derive: Callable[..., torch.Tensor] | None, *nodes: Node
    ) -> View:
        """What torch makes of some nodes outside the subgraph; once only, if they are constants."""
        is_constant = all(node in self.constants for node in nodes)
        placeholder = ir.placeholder(
            [shape[axis] for axis in order], name=nodes[0].name, constant=is_constant
        )
        self.operands.append(Operand(placeholder, nodes, order, derive))
        self.tensors.append(placeholder)
        return View(placeholder, order)

    def compute(self, shape: Sequence[int], order: Order, element: Callable[..., Any], name: str) -> View:
        """`element` takes torch's axes."""
        made = View.made(shape, element, name, order)
        self.tensors.append(made.tensor)
        return made
