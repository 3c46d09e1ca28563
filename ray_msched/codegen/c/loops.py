"""C for the loops, tests and allocations of one nest."""

from __future__ import annotations

from collections.abc import Sequence

from ray_msched.codegen.c.library import Library, stored_as
from ray_msched.codegen.c.names import Names
from ray_msched.codegen.c.operations import Operand
from ray_msched.codegen.c.stores import store_lines
from ray_msched.codegen.memory import MemoryPlan
from ray_msched.codegen.program import ALIGNMENT
from ray_msched.codegen.statements import Allocate, Block, Digit, For, If, Intrinsic, Store, walk
from ray_msched.codegen.values import Buffer, Load
from ray_msched.ir.index import Index
from ray_msched.schedule.state import LoopKind


def indented(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _broadcasts_into_accumulator(store: Store) -> bool:
    """A step of a register tile that loads a scalar for all lanes.

    Where windows overlap, as in a convolution, a compiler would keep such scalars from step to step, and
    spill accumulators to make room. Loading them again is up to three times as fast.
    """
    loads = [node for node in store.value if isinstance(node, Load)]
    return (
        store.lanes is not None
        and store.buffer.is_variable
        and any(load.buffer is store.buffer for load in loads)
        and any(load.index.stride(store.lanes.lane) == 0 and _steps_with_reduction(load) for load in loads)
    )


def _steps_with_reduction(load: Load) -> bool:
    return any(loop.is_reduction for loop in load.index.domains)


def _has_tests(allocate: Allocate) -> bool:
    return any(
        isinstance(each, If) or (isinstance(each, For) and bool(each.starts or each.stops))
        for each in walk(allocate.body)
    )


class LoopPrinter:
    def __init__(self, library: Library, names: Names, plan: MemoryPlan) -> None:
        self.library, self.names, self.plan = library, names, plan

    def block(self, block: Block) -> list[str]:
        lines = []
        updated: set[Buffer] = set()
        loaded: dict[str, Operand] = {}
        for statement in block:
            if isinstance(statement, Store):
                if _broadcasts_into_accumulator(statement):
                    if not updated or statement.buffer in updated:
                        lines.append("MS_RELOAD;")
                        updated.clear()
                        loaded.clear()
                    updated.add(statement.buffer)
                lines += store_lines(statement, self.library, self.names, loaded)
                continue
            loaded.clear()
            if isinstance(statement, For):
                lines += self._loop(statement)
            elif isinstance(statement, If):
                lines += self._branch(statement)
            elif isinstance(statement, Intrinsic):  # a prefetch, which may lie beyond its buffer
                (place,) = statement.places
                start, index = self.names.buffer(place.buffer), self.names.index(place.index)
                address = f"(uintptr_t){start} + sizeof *{start} * ({index})"
                lines.append(f"__builtin_prefetch((void *)({address}), 0, 2);")
            else:
                assert isinstance(statement, Allocate)  # the other kinds are a GPU's
                scope = self._allocation(statement)
                lines += scope if len(block) == 1 else ["{", *indented(scope), "}"]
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
        if loop.digits:
            body = [f"const int64_t {name} = {self._iteration_of('job', loop.digits)};", *body]
            name = "job"
        return [f"for (int64_t {name} = {start}; {name} < {stop}; {name}++) {{", *indented(body), "}"]

    def _iteration_of(self, job: str, digits: Sequence[Digit]) -> str:
        """Jobs number only the iterations that have work."""
        *outer, (extent, count) = digits
        if not outer:
            return job
        count_text = self.names.operand(count)
        return f"({self._iteration_of(f'{job} / {count_text}', outer)}) * {extent} + {job} % {count_text}"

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
        # The buffers that the plan puts in the workspace are parameters.
        local = [buffer for buffer in allocate.buffers if buffer not in self.plan.private]
        arrays = [self.names.buffer(buffer) for buffer in local if not buffer.is_variable]
        partly = [f"MS_PARTLY_FILLED({name});" for name in arrays] if arrays and _has_tests(allocate) else []
        return [*map(self._declaration, local), *partly, *self.block(allocate.body)]

    def _declaration(self, buffer: Buffer) -> str:
        name, stored = self.names.buffer(buffer), stored_as(buffer.dtype)
        if buffer.is_variable:
            return f"{self.library.type(stored, buffer.size)} {name} = {{0}};"
        return f"{self.library.type(stored)} {name}[{buffer.size}] __attribute__((aligned({ALIGNMENT})));"
