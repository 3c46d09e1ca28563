"""A model, or a stretch of one, as steps over blocks of memory. It holds no schedule and no address yet."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ray_msched.ir import ComputeDAG
from ray_msched.pytorch.importer import Operand
from ray_msched.pytorch.symbols import Formula


@dataclass(eq=False)
class Memory:
    """`bytes` are enough at any size. A weight has the operand that gives its contents."""

    role: Literal["input", "output", "state", "weight", "temporary"]
    bytes: int
    operand: Operand | None = None


class Address(NamedTuple):
    memory: Memory
    offset: int = 0


class Call(NamedTuple):
    """`arguments` are the DAG's inputs, then its output."""

    dag: ComputeDAG
    arguments: Sequence[Address]
    sizes: Mapping[str, Formula]


class Update(NamedTuple):
    """Writes `rows` rows into each of `blocks` blocks of `length` rows: at the `picks`, or from `start`."""

    target: Address
    source: Address
    row_bytes: Formula
    blocks: Formula
    rows: Formula
    length: Formula
    start: Formula
    picks: Address | None = None


class StoreNumber(NamedTuple):
    target: Address
    formula: Formula


class ReadSymbol(NamedTuple):
    """From here on, the symbol is the int64 at `source`, which must lie within its bounds."""

    symbol: Formula
    source: Address
    low: int
    high: int


class Require(NamedTuple):
    """A formula that tracing took to lie within these bounds."""

    formula: Formula
    low: int
    high: int


Step = Call | Update | StoreNumber | ReadSymbol | Require


def addresses_in(step: Step) -> list[Address]:
    return (
        list(step.arguments)
        if isinstance(step, Call)
        else [each for each in step if isinstance(each, Address)]
    )


@dataclass
class Plan:
    steps: list[Step] = field(default_factory=list)
    inputs: list[Memory] = field(default_factory=list)
    outputs: list[Memory] = field(default_factory=list)

    @property
    def calls(self) -> list[Call]:
        return [step for step in self.steps if isinstance(step, Call)]

    def memories(self, role: str) -> list[Memory]:
        used = (address.memory for step in self.steps for address in addresses_in(step))
        return [memory for memory in dict.fromkeys(used) if memory.role == role]
