"""The right-hand side of a store, as a list of nodes in which each refers to earlier ones.

Every node is safe to evaluate whatever a `where` picks: a load that could leave its buffer carries
its own conditions. So values need no control flow, and vectorise as they are.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from math import copysign
from typing import ClassVar

from ray_msched.ir import dtypes
from ray_msched.ir.index import Index
from ray_msched.schedule.state import Scope

# A conjunction: every index is at least zero.
Conditions = tuple[Index, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Buffer:
    """Flat memory. `kind` is the prefix of its name in the source."""

    kind: str
    dtype: str
    size: int
    scope: Scope = Scope.GLOBAL
    is_variable: bool = False
    length: Index | None = None
    """An argument's number of elements, where that varies. `size` is then the most."""

    @property
    def count(self) -> Index:
        return self.length or Index.of(self.size)

    @property
    def bytes(self) -> int:
        return self.size * dtypes.itemsize(self.dtype)


@dataclass(frozen=True, slots=True)
class Literal:
    value: bool | int | float
    dtype: str
    sign: float = field(init=False)  # tells -0.0 from 0.0
    args: ClassVar[tuple[int, ...]] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "sign", copysign(1, self.value))


@dataclass(frozen=True, slots=True)
class IndexValue:
    index: Index
    dtype: ClassVar[str] = "int64"
    args: ClassVar[tuple[int, ...]] = ()


@dataclass(frozen=True, slots=True)
class Test:
    conditions: Conditions
    dtype: ClassVar[str] = "bool"
    args: ClassVar[tuple[int, ...]] = ()


@dataclass(frozen=True, slots=True)
class Load:
    """`buffer[index + sum(args)]`, or zero where a condition fails."""

    buffer: Buffer
    index: Index
    conditions: Conditions = ()
    args: tuple[int, ...] = ()

    @property
    def dtype(self) -> str:
        return self.buffer.dtype


@dataclass(frozen=True, slots=True)
class Apply:
    """An operation of the expression language, or one of six more.

    `at(offset, value)` is `value`, and moves the store that it ends by `offset`.
    `check(value, failed, number)` is `value`, and reports an index error if `failed`.
    `prefetch(value, load)` is `value`, and asks for the cache line of the load, which is not made.
    `nibble(bits, centre)` is `(bits & 15) - centre`, as a float.
    `blend(new, old)` is `new` in the active lanes of a vector and `old` in the others.
    `shuffle(value, mask)` is the value that a GPU's thread `lane ^ mask` of the same warp gives.
    """

    op: str
    args: tuple[int, ...]
    dtype: str


Node = Literal | IndexValue | Test | Load | Apply
Value = tuple[Node, ...]


class ValueBuilder:
    """Adds nodes by position, sharing equal ones and folding tests on indices."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._positions: dict[Node, int] = {}

    def add(self, node: Node) -> int:
        if isinstance(node, Apply) and (folded := self._folded(node)) is not None:
            return folded
        position = self._positions.setdefault(node, len(self.nodes))
        if position == len(self.nodes):
            self.nodes.append(node)
        return position

    def apply(self, op: str, *args: int, dtype: str | None = None) -> int:
        """The result has the type of the last argument, unless told otherwise."""
        return self.add(Apply(op, args, dtype or self.nodes[args[-1]].dtype))

    def combine(self, combiner: str, first: int, second: int) -> int:
        term = self.nodes[second]
        if combiner == "sum" and isinstance(term, Apply) and term.op in ("dot8", "udot8"):
            return self.apply(f"{term.op}_onto", first, *term.args)  # their instructions accumulate
        return self.apply(combining_op(combiner, self.nodes[first].dtype), first, second)

    def extend(self, value: Value, change: Callable[[Node], Node] = lambda node: node) -> int:
        """Add a whole value, passing each node through `change`."""
        moved: list[int] = []
        for node in value:
            moved.append(self.add(change(_with_args(node, moved))))
        return moved[-1]

    def finish(self, result: int) -> Value:
        """The nodes that `result` needs, ending with itself."""
        needed = {result}
        for position in range(result, -1, -1):
            if position in needed:
                needed.update(self.nodes[position].args)
        if len(needed) == len(self.nodes):
            return tuple(self.nodes)
        moved = {old: new for new, old in enumerate(sorted(needed))}
        return tuple(_with_args(self.nodes[old], moved) for old in moved)

    def _folded(self, node: Apply) -> int | None:
        first, last = self.nodes[node.args[0]], self.nodes[node.args[-1]]
        if first.dtype != "bool":
            return None
        if node.op == "where" and isinstance(first, Literal):
            return node.args[1 if first.value else 2]
        if node.op == "not" and isinstance(first, Literal):
            return self.add(Literal(not first.value, "bool"))
        if node.op == "not" and (opposite := self._negation(first)) is not None:
            return self.add(Test(opposite))
        if node.op in ("and", "or"):
            for side, operand in enumerate((first, last)):
                if isinstance(operand, Literal):
                    return node.args[side if operand.value == (node.op == "or") else 1 - side]
        if node.op == "and" and isinstance(first, Test) and isinstance(last, Test):
            return self.add(Test(first.conditions + last.conditions))
        if node.op == "or" and (a := self._negation(first)) and (b := self._negation(last)):
            return self.apply("not", self.add(Test(a + b)))
        return None

    def _negation(self, node: Node) -> Conditions | None:
        if isinstance(node, Test) and len(node.conditions) == 1:
            return (negated(node.conditions[0]),)
        if isinstance(node, Apply) and node.op == "not":
            inner = self.nodes[node.args[0]]
            return inner.conditions if isinstance(inner, Test) else None
        return None


def negated(condition: Index) -> Index:
    return -condition - 1


def combining_op(combiner: str, dtype: str) -> str:
    if dtype == "bool":
        return "and" if combiner == "min" else "or"
    return {"sum": "add", "max": "maximum", "min": "minimum"}[combiner]


def mapped(value: Value, change: Callable[[Node], Node]) -> Value:
    builder = ValueBuilder()
    return builder.finish(builder.extend(value, change))


def loads_in(value: Value) -> Iterator[Load]:
    return (node for node in value if isinstance(node, Load))


def conditions_in(value: Value) -> Iterator[Index]:
    for node in value:
        if isinstance(node, Test | Load):
            yield from node.conditions


def _with_args(node: Node, moved: list[int] | dict[int, int]) -> Node:
    if isinstance(node, Apply):
        return Apply(node.op, tuple(moved[arg] for arg in node.args), node.dtype)
    if isinstance(node, Load) and node.args:
        return replace(node, args=tuple(moved[arg] for arg in node.args))
    return node
