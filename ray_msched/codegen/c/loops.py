"""C for the loops, tests and allocations of one nest."""

from __future__ import annotations

from collections.abc import Sequence

from ray_msched.codegen.c.library import Library, stored_as
from ray_msched.codegen.c.names import Names
from ray_msched.codegen.c.stores import store_lines
from ray_msched.codegen.memory import MemoryPlan
from ray_msched.codegen.program import ALIGNMENT
from ray_msched.codegen.statements import Allocate, Block, For, If, Store
from ray_msched.ir.index import Index
from ray_msched.schedule.state import LoopKind


def indented(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]


class LoopPrinter:
    def __init__(self, library: Library, names: Names, plan: MemoryPlan) -> None:
        self.library, self.names, self.plan = library, names, plan

    def block(self, block: Block) -> list[str]:
        lines = []
        for statement in block:
            if isinstance(statement, Store):
                lines += store_lines(statement, self.library, self.names)
            elif isinstance(statement, For):
                lines += self._loop(statement)
            elif isinstance(statement, If):
                lines += self._branch(statement)
            elif len(block) == 1:
                lines += self._allocation(statement)
            else:
                lines += ["{", *indented(self._allocation(statement)), "}"]
        return lines

    def _loop(self, loop: For) -> list[str]:
        if loop.kind is LoopKind.PARALLEL:
            start, stop = "begin", "end"
        else:
            start = self._extreme("maximum", Index.of(0), loop.starts)
            stop = self._extreme("minimum", Index.of(loop.loop.extent), loop.stops)
        name = self.names.enter(loop.loop)
        body = self.block(loop.body)
        body = [*self.names.leave(), *body]
        return [f"for (int64_t {name} = {start}; {name} < {stop}; {name}++) {{", *indented(body), "}"]

    def _extreme(self, op: str, fixed: Index, others: Sequence[Index]) -> str:
        pick = max if op == "maximum" else min
        text = str(pick(index.constant for index in (fixed, *others) if not index.terms))
        for index in others:
            if index.terms:
                text = f"{self.library.helper(op, 'int64')}({text}, {self.names.index(index)})"
        return text

    def _branch(self, branch: If) -> list[str]:
        lines = [f"if ({self.names.conditions(branch.conditions)}) {{", *indented(self.block(branch.body))]
        if branch.otherwise:
            lines += ["} else {", *indented(self.block(branch.otherwise))]
        return [*lines, "}"]

    def _allocation(self, allocate: Allocate) -> list[str]:
        buffer = allocate.buffer
        name, stored = self.names.buffer(buffer), stored_as(buffer.dtype)
        if buffer in self.plan.private:
            return self.block(allocate.body)  # it is a parameter, in the workspace
        if buffer.is_variable:
            declaration = f"{self.library.type(stored, buffer.size)} {name} = {{0}};"
        else:
            declaration = (
                f"{self.library.type(stored)} {name}[{buffer.size}] __attribute__((aligned({ALIGNMENT})));"
            )
        return [declaration, *self.block(allocate.body)]
