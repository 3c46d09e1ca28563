"""One subgraph's expression as it is built: what it reads of the graph, and the tensors so far."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from ray_msched import ir
from ray_msched.ir import Tensor
from ray_msched.ir.dtypes import DTYPES, HALF_FLOATS, dtype_name
from ray_msched.ir.sizes import Extent
from ray_msched.ir.walk import reads
from ray_msched.operators.layers.view import Order, View
from ray_msched.pytorch.symbols import Formula, Ranges, Sizes, Unsupported, formula_of, sample_of


def example_of(node: Node) -> Any:
    """The fake tensor that tracing left on a node; for an operator with several results, the first."""
    value = node.meta.get("val")
    value = value[0] if isinstance(value, tuple | list) and value else value
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or not value.is_cpu:
        raise Unsupported("not a dense tensor on the CPU")
    if str(value.dtype).removeprefix("torch.") not in DTYPES:
        raise Unsupported(f"{value.dtype} is not imported")
    if any(type(size) is int and not size for size in value.shape):
        raise Unsupported("it is empty")
    return value


def dtype_of(node: Node) -> str:
    return dtype_name(example_of(node).dtype)


def rank_of(node: Node) -> int:
    return example_of(node).ndim


def is_number(node: Any) -> bool:
    """Whether it is a node that gives a number, and no tensor."""
    return isinstance(node, Node) and isinstance(
        node.meta.get("val"), int | float | torch.SymInt | torch.SymFloat | torch.SymBool
    )


def name_of(node: Node) -> str:
    """An ATen operator's name, without its overload; any other operator's in full."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return ""
    is_plain = node.target.namespace == "aten" and node.target is not torch.ops.aten.view.dtype  # no reshape
    return node.target.overloadpacket.__name__ if is_plain else str(node.target)


def order_of(node: Node) -> Order:
    return order_in_memory(example_of(node))


def order_in_memory(value: torch.Tensor) -> Order:
    """An axis of one element, or a broadcast one, keeps its place."""
    shape, strides = (list(map(sample_of, each)) for each in (value.shape, value.stride()))
    moving = [axis for axis in range(value.ndim) if shape[axis] > 1 and strides[axis]]
    by_stride = iter(sorted(moving, key=lambda axis: -strides[axis]))
    return tuple(next(by_stride) if axis in moving else axis for axis in range(value.ndim))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


@dataclass(frozen=True)
class Scope:
    """What importing knows of the whole graph. `constants` follow from the weights alone."""

    constants: Collection[Node]
    ranges: Ranges = field(default_factory=dict)
    weights: str | None = None
    """The type that matrices are stored in, if not their own."""
    state: Collection[Node] | None = None
    """In a whole model, the inputs that it updates. Nothing is left to PyTorch there."""
    layouts: dict[Node, Order] = field(default_factory=dict)
    """The order of what earlier subgraphs give."""


@dataclass(frozen=True)
class Operand:
    """A placeholder, and how to make its value from those of some nodes."""

    placeholder: Tensor
    nodes: tuple[Node, ...]
    order: Order
    derive: Callable[..., torch.Tensor] | None = None

    @property
    def key(self) -> Hashable:
        """Equal for operands that hold the same bytes."""
        return self.nodes, self.order, self.derive

    def value(self, *tensors: Any) -> torch.Tensor:
        made = self.derive(*tensors) if self.derive else tensors[0]
        return torch.as_tensor(made).permute(self.order).contiguous().resolve_neg()


class Importer:
    def __init__(self, scope: Scope) -> None:
        self.scope, self.constants, self.sizes = scope, scope.constants, Sizes(scope.ranges)
        self.values: dict[Node, View] = {}
        self.operands: list[Operand] = []
        self.tensors: list[Tensor] = []
        self.masks: dict[Formula, Node] = {}
        """The attention masks whose filled lengths it has as sizes, by their symbols."""
        self.inner: set[Node] = set()
        """The nodes of decompositions, which the graph does not have."""
        self._read: dict[tuple[Node, Order], View] = {}

    def shape(self, node: Node) -> tuple[Any, ...]:
        return tuple(map(self.sizes.extent, example_of(node).shape))

    def layout(self, node: Node) -> Order:
        return (
            self.values[node].order if node in self.values else self.scope.layouts.get(node) or order_of(node)
        )

    def is_free(self, node: Node) -> bool:
        """Whether it has no layout yet: a constant, or a later layer's result, such as a shortcut's."""
        is_view = getattr(node.target, "is_view", False)
        return node in self.constants or (not is_view and any(own < node for own in self.values))

    def read(self, node: Node, order: Order | None = None) -> View:
        """As `stored`, but 16-bit floats come as float32, in which torch computes with them."""
        laid = self.stored(node, order)
        return self.converted(laid, "float32") if laid.tensor.dtype in HALF_FLOATS else laid

    def stored(self, node: Node, order: Order | None = None) -> View:
        """A value from outside comes in that `order`, which costs a copy unless it is constant or has it."""
        if node in self.values:
            return self.values[node]
        key = node, self.layout(node) if order is None else order
        if key not in self._read:
            self._read[key] = self.derived(self.shape(node), key[1], None, node, dtype=dtype_of(node))
        return self._read[key]

    def number(self, given: Any) -> Any:
        """An argument that may be a symbolic number: in terms of the sizes, or else as an operand."""
        if not isinstance(given, Node):
            return given
        value = given.meta["val"]
        if (found := self.sizes.expressed(formula_of(value))) is not None:
            return found
        if not isinstance(value, torch.SymInt) or given in self.inner:
            raise Unsupported("this symbolic number is not imported")
        return self.derived((), (), None, given, dtype="int64")[()]

    def derived(
        self,
        shape: Sequence[Extent],
        order: Order,
        derive: Callable[..., torch.Tensor] | None,
        *nodes: Node,
        dtype: str = "float32",
        may_pack: bool = True,
    ) -> View:
        """What torch makes of some nodes outside the subgraph; once only, if they are constants."""
        is_constant = bool(nodes) and all(node in self.constants for node in nodes)
        if (
            derive
            and nodes
            and any(
                node in self.values or (self.scope.state is not None and not is_constant) for node in nodes
            )
        ):
            raise Unsupported("its parameters are computed beside it")
        name = nodes[0].name if nodes else None
        placeholder = ir.placeholder(
            [shape[axis] for axis in order], dtype, name, constant=is_constant and may_pack
        )
        self.operands.append(Operand(placeholder, nodes, order, derive))
        self.tensors.append(placeholder)
        return View(placeholder, order)

    def forget_since(self, operands: int, tensors: int) -> None:
        """Take back an attempt that began when there were so many."""
        del self.operands[operands:], self.tensors[tensors:]
        self._read = {key: laid for key, laid in self._read.items() if laid.tensor in self.tensors}

    def compute(self, shape: Sequence[Extent], order: Order, element: Callable[..., Any], name: str) -> View:
        """`element` takes torch's axes."""
        made = View.made(shape, element, name, order)
        self.tensors.append(made.tensor)
        return made

    def converted(self, laid: View, dtype: str) -> View:
        if laid.tensor.dtype == dtype:
            return laid
        return self.compute(laid.shape, laid.order, lambda *i: laid[i].astype(dtype), dtype)

    def adopted(self, tensor: Tensor, order: Order) -> View:
        """Take note of a layer's result, and of the tensors that the layer made on the way."""
        if tensor not in self.tensors:
            for read in reads(tensor.body) if tensor.body is not None else ():
                if read.tensor is not tensor.previous:
                    self.adopted(read.tensor, order)
            self.tensors.append(tensor)
        return View(tensor, order)
