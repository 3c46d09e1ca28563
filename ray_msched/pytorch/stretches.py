"""The subgraphs that run in kernels, grouped into stretches with none of PyTorch's work between them."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from torch.fx import Graph, Node

from ray_msched.operators.layers.view import Order
from ray_msched.pytorch.importer import Operand, Scope, name_of
from ray_msched.pytorch.moves import is_view, source_of
from ray_msched.pytorch.partition import Subgraph
from ray_msched.pytorch.plan import Address, Memory
from ray_msched.pytorch.symbols import Formula, Unsupported
from ray_msched.pytorch.wiring import Wiring


class Stretch:
    """Its plan's first input holds the values of `symbols`, if there are any. `operands` are the others."""

    def __init__(self, scope: Scope, symbols: Sequence[Formula]) -> None:
        self._wiring, self.symbols = Wiring(scope), symbols
        self.plan, self.subgraphs, self.operands = self._wiring.plan, list[Subgraph](), list[Operand]()
        self.outputs: dict[Node, Order] = {}
        self.plan.inputs = [Memory("input", 8 * len(symbols))] if symbols else []
        for place, symbol in enumerate(symbols):
            self._wiring.read_symbol(symbol, Address(self.plan.inputs[0], 8 * place), *scope.ranges[symbol])

    def holds(self, node: Node) -> bool:
        """Whether it is one of the results, or a view of one."""
        while is_view(node):
            node = source_of(node)
        return node in self._wiring.places

    def joined_by(self, subgraph: Subgraph) -> bool:
        """False, and nothing changes, if it reads a result in a way that only PyTorch can prepare."""
        wiring = self._wiring
        outer = [each for each in subgraph.operands if not any(map(self.holds, each.nodes))]
        inner = [each for each in subgraph.operands if any(map(self.holds, each.nodes))]
        if any(each.derive for each in inner):
            return False
        steps, given = len(self.plan.steps), dict(wiring.given)
        try:
            for operand in inner:
                wiring.address(operand.nodes[0], operand.order)
        except (Unsupported, LookupError):
            self.plan.steps[steps:], wiring.given = [], given
            return False
        for operand in outer:
            if operand.key not in wiring.given and any(
                n not in wiring.scope.constants for n in operand.nodes
            ):
                self.operands.append(operand)
                self.plan.inputs.append(Memory("input", 0))
                wiring.given[operand.key] = Address(self.plan.inputs[-1])
        wiring.add(subgraph)
        self.subgraphs.append(subgraph)
        return True

    def end(self) -> None:
        """Its outputs are the results that something else reads."""
        members = {node for each in self.subgraphs for node in each.nodes}
        for subgraph in self.subgraphs:
            if _is_read(result := subgraph.nodes[-1], members):
                memory = self._wiring.places[result].address.memory
                memory.role, self.outputs[result] = "output", subgraph.order
                self.plan.outputs.append(memory)


def _is_read(node: Node, members: Collection[Node]) -> bool:
    readers = (user for user in node.users if user not in members and needs_values(user))
    return any(not is_view(user) or _is_read(user, members) for user in readers)


def needs_values(node: Node) -> bool:
    return name_of(node) not in ("sym_size", "_assert_tensor_metadata")


def stretches_of(
    graph: Graph, subgraphs: Collection[Subgraph], scope: Scope, symbols: Sequence[Formula]
) -> list[Stretch]:
    ends = {each.nodes[-1]: each for each in subgraphs}
    members = {node for each in subgraphs for node in each.nodes}
    stretches = [Stretch(scope, symbols)]
    for node in graph.nodes:
        if node in ends and not stretches[-1].joined_by(ends[node]):
            stretches.append(Stretch(scope, symbols))
            stretches[-1].joined_by(ends[node])
        is_outside = node not in members and not is_view(node) and needs_values(node)
        if is_outside and any(map(stretches[-1].holds, node.all_input_nodes)):
            stretches.append(Stretch(scope, symbols))
    for each in stretches:
        each.end()
    return [each for each in stretches if each.outputs]
