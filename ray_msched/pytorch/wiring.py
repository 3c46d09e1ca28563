"""From subgraphs to a plan: where each value lies, and the copies that views and layouts make necessary."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node, map_arg

from ray_msched import ir
from ray_msched.ir.dtypes import itemsize
from ray_msched.operators.layers.view import Order, View
from ray_msched.pytorch.importer import (
    Importer,
    Operand,
    Scope,
    dtype_of,
    example_of,
    is_number,
    name_of,
    order_in_memory,
    order_of,
)
from ray_msched.pytorch.layers import filled_length
from ray_msched.pytorch.moves import is_view, source_of
from ray_msched.pytorch.operators import imported
from ray_msched.pytorch.partition import Subgraph, subgraph_of
from ray_msched.pytorch.plan import Address, Call, Memory, Plan, ReadSymbol, StoreNumber, Update
from ray_msched.pytorch.symbols import Formula, bounds_of, formula_of, sample_of


class Place(NamedTuple):
    """A value that is dense at an address, with its axes in that order."""

    address: Address
    order: Order


class Wiring:
    def __init__(self, scope: Scope) -> None:
        self.scope, self.plan = scope, Plan()
        self.places: dict[Node, Place] = {}
        self.given: dict[Hashable, Address] = {}
        """Operands that are ready, by their keys."""
        self._symbols: set[Formula] = set()

    def add(self, subgraph: Subgraph) -> None:
        for symbol, mask in subgraph.masks.items():
            self._read_filled_length(symbol, mask)
        self.places[subgraph.nodes[-1]] = Place(self._call(subgraph), subgraph.order)

    def address(self, node: Node, order: Order) -> Address:
        """Of the value, dense in that order. It is copied there if it lies otherwise."""
        key = (node,), order, None
        if node in self.scope.constants and key not in self.given:
            placeholder = ir.placeholder([example_of(node).shape[axis] for axis in order], dtype_of(node))
            return self._operand(Operand(placeholder, (node,), order))
        place = self.place(node)
        if place and _moving(node, place.order) == _moving(node, order):
            return place.address
        return self.given.get(key) or self.given.setdefault(key, self.copy(node, order))

    def place(self, node: Node) -> Place | None:
        """None for a view that is not dense."""
        if node in self.places or node in self.scope.constants or not is_view(node):
            return self.places.get(node)
        source = self.place(source_of(node))
        return source and place_of_view(node, source)

    def copy(self, node: Node, order: Order) -> Address:
        """The value in new memory, read through any views from the nearest one that is dense."""
        chain, base = list[Node](), node
        while self.place(base) is None and base not in self.scope.constants:
            if not is_view(base):
                raise LookupError(f"{base} has no place")
            chain, base = [base, *chain], source_of(base)
        place = self.place(base)
        importer = Importer(dataclasses.replace(self.scope, layouts={base: place.order} if place else {}))
        laid = importer.stored(base)
        for view in chain:
            laid = importer.values[view] = imported(importer, view)
        result = importer.compute(laid.shape, order, lambda *i: laid[i], "copy")
        return self._call(subgraph_of(importer, chain, result))

    def temporary(self, node: Node) -> Address:
        return Address(Memory("temporary", bounds_of(bytes_of(node), self.scope.ranges)[1]))

    def move(self, target: Address, source: Address, size: Formula) -> None:
        one = sympy.Integer(1)
        self.plan.steps.append(Update(target, source, size, one, one, one, sympy.Integer(0)))

    def read_symbol(self, symbol: Formula, source: Address, low: int, high: int) -> None:
        self._symbols.add(symbol)
        self.plan.steps.append(ReadSymbol(symbol, source, low, high))

    def _call(self, subgraph: Subgraph) -> Address:
        (result,) = subgraph.dag.outputs
        output = Address(Memory("temporary", math.prod(result.capacity) * itemsize(result.dtype)))
        self.plan.steps.append(
            Call(subgraph.dag, [*map(self._operand, subgraph.operands), output], subgraph.sizes)
        )
        return output

    def _operand(self, operand: Operand) -> Address:
        if operand.key in self.given:
            return self.given[operand.key]
        tensor = operand.placeholder
        size = math.prod(tensor.capacity) * itemsize(tensor.dtype)
        if not operand.nodes:  # only its shape matters
            return Address(Memory("temporary", size))
        if all(each in self.scope.constants for each in operand.nodes):
            return self.given.setdefault(operand.key, Address(Memory("weight", size, operand)))
        (node,) = operand.nodes
        if not is_number(node):
            return self.address(node, operand.order)
        self.plan.steps.append(
            StoreNumber(target := Address(Memory("temporary", size)), formula_of(node.meta["val"]))
        )
        return self.given.setdefault(operand.key, target)

    def _read_filled_length(self, symbol: Formula, node: Node) -> None:
        if symbol not in self._symbols:
            importer = Importer(self.scope)
            mask = importer.read(node)
            length = View(ir.compute((), lambda: filled_length(mask), "filled"), ())
            self.read_symbol(symbol, self._call(subgraph_of(importer, [], length)), 1, mask.shape[-1])


def bytes_of(node: Node) -> Formula:
    return elements_in(example_of(node).shape) * itemsize(dtype_of(node))


def elements_in(shape: Sequence[Any]) -> Formula:
    return sympy.Mul(*map(formula_of, shape))


def _moving(node: Node, order: Order) -> list[int]:
    return [axis for axis in order if formula_of(example_of(node).shape[axis]) != 1]


def dense_like(node: Node, order: Order) -> torch.Tensor:
    """A tensor without data, in that order, at a sample of the node's shape."""
    return torch.empty_permuted(list(map(sample_of, example_of(node).shape)), order, device="meta")


def place_of_view(view: Node, source: Place) -> Place | None:
    """torch works out the view's strides from those of its source."""
    whole, base = dense_like(source_of(view), source.order), source_of(view)
    operation = view if name_of(view) else view.all_input_nodes[0]
    is_as_traced = _moving(base, source.order) == _moving(base, order_of(base)) and not is_view(base)
    if dtype_of(view) != dtype_of(base) or (name_of(operation) == "as_strided" and not is_as_traced):
        return None
    try:
        arguments = map_arg(operation.args[1:], lambda each: sample_of(each.meta["val"]))
        seen: Any = operation.target(whole, *arguments, **operation.kwargs)  # type: ignore[operator]
    except (RuntimeError, ValueError):  # a reshape that these strides do not allow
        return None
    seen = seen if operation is view else seen[view.args[1]]
    order = order_in_memory(seen)
    # A part that is dense, and where it starts, must not depend on the sizes.
    is_fixed = not (bytes_of(base).free_symbols or len(operation.all_input_nodes) > 1)
    if not seen.permute(order).is_contiguous() or not (is_fixed or bytes_of(view) == bytes_of(base)):
        return None
    memory, offset = source.address
    return Place(Address(memory, offset + seen.storage_offset() * itemsize(dtype_of(view))), order)
