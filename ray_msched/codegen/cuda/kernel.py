"""CUDA for the body of one kernel. Its stores are printed as C prints a scalar one."""

from __future__ import annotations

from collections.abc import Sequence

from ray_msched.codegen.c.library import scalar_type, stored_as
from ray_msched.codegen.c.loops import indented
from ray_msched.codegen.c.names import Names
from ray_msched.codegen.c.stores import store_lines
from ray_msched.codegen.cuda.library import CudaLibrary
from ray_msched.codegen.cuda.lower import GpuNest
from ray_msched.codegen.memory import MemoryPlan
from ray_msched.codegen.program import VECTOR_ALIGNMENT
from ray_msched.codegen.statements import Allocate, Block, For, If, Intrinsic, Store, is_collective
from ray_msched.codegen.values import Buffer
from ray_msched.errors import Error
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.index import Index
from ray_msched.schedule.state import LoopKind, Scope

_MAX_PRIVATE_BYTES = 64 << 10


class _MeasuringNames(Names):
    """Also finds how large any part of an index gets, since 32-bit indices are much cheaper on a GPU."""

    largest = 0

    def index(self, index: Index) -> str:
        parts = (max(map(abs, Index({atom: scale}).bounds())) for atom, scale in index.terms.items())
        self.largest = max(self.largest, abs(index.constant) + sum(parts))
        return super().index(index)

    def enter(self, loop: IterDomain) -> str:
        self.largest = max(self.largest, loop.extent)
        return super().enter(loop)


class KernelPrinter:
    def __init__(
        self,
        nest: GpuNest,
        arguments: tuple[Buffer, ...],
        plan: MemoryPlan,
        library: CudaLibrary,
        sizes: Sequence[str],
    ) -> None:
        self.nest, self.plan, self.library = nest, plan, library
        self.names = _MeasuringNames(arguments, "index", sizes)
        self.shared_bytes = 0

    def lines(self) -> list[str]:
        nest, names = self.nest, self.names
        memory = [
            line for buffer in nest.shared_buffers + nest.private_buffers for line in self._place(buffer)
        ]
        if self.shared_bytes:
            memory.insert(0, f"extern __shared__ __align__({VECTOR_ALIGNMENT}) char shared[];")
        if nest.checks_indices:
            memory.append(f"int *const status = (int *)(workspace + {self.plan.workspace_bytes});")
        block, thread = names.enter(nest.grid.block), names.enter(nest.grid.thread)
        body = self._block(nest.body)
        digits = names.leave()
        return [
            f"typedef int{32 if names.largest < 2**31 else 64}_t index;",
            *(
                f"[[maybe_unused]] const index {name} = size{n};"
                for n, name in enumerate(names.sizes.values())
            ),
            *memory,
            f"const index {block} = blockIdx.x, {thread} = threadIdx.x;",
            *names.leave(),
            *digits,
            *body,
        ]

    def _place(self, buffer: Buffer) -> list[str]:
        """The pointer to a buffer that is neither an argument nor a thread's own."""
        if buffer.scope is Scope.SHARED:
            address = f"shared + {self.shared_bytes}"
            self.shared_bytes += -(-buffer.bytes // VECTOR_ALIGNMENT) * VECTOR_ALIGNMENT
        elif buffer in self.plan.packed:
            address = f"packed + {self.plan.packed[buffer]}"
        elif buffer in self.plan.shared:
            address = f"workspace + {self.plan.shared[buffer]}"
        else:
            return []
        element = scalar_type(stored_as(buffer.dtype))
        # Other threads write to shared memory, and __restrict__ would let loads move across barriers.
        qualifier = "const" if buffer.scope is Scope.SHARED else "__restrict__"
        return [f"{element} *{qualifier} {self.names.buffer(buffer)} = ({element} *)({address});"]

    def _block(self, block: Block) -> list[str]:
        lines = []
        for statement in block:
            if isinstance(statement, Store):
                lines += store_lines(statement, self.library, self.names, {})
            elif isinstance(statement, Intrinsic):
                lines.append(self._intrinsic(statement))
            elif isinstance(statement, For):
                lines += self._loop(statement)
            elif isinstance(statement, If):
                lines += [f"if ({self.names.conditions(statement.conditions)}) {{"]
                lines += indented(self._block(statement.body))
                if statement.otherwise:
                    lines += ["} else {", *indented(self._block(statement.otherwise))]
                lines.append("}")
            else:
                own = statement.buffers if isinstance(statement, Allocate) else ()
                declared = [self._declaration(buffer) for buffer in own if buffer.scope is not Scope.SHARED]
                scope = [*declared, *self._block(statement.body)]
                lines += ["{", *indented(scope), "}"] if declared else scope
        return lines

    def _loop(self, loop: For) -> list[str]:
        digit = self.nest.grid.digits.get(loop.loop)
        value = digit and self.names.index(digit)
        name = self.names.enter(loop.loop)
        body = self._block(loop.body)
        body = indented([*self.names.leave(), *body])
        if value:
            return [f"{{ const index {name} = {value};", *body, "}"]
        pragma = ["#pragma unroll"] * (loop.kind is LoopKind.UNROLLED)
        pragma = pragma or ["#pragma unroll 1"] * is_collective(loop.body)
        return [*pragma, f"for (index {name} = 0; {name} < {loop.loop.extent}; {name}++) {{", *body, "}"]

    def _declaration(self, buffer: Buffer) -> str:
        if buffer.bytes > _MAX_PRIVATE_BYTES:
            raise Error(
                f"this schedule gives each GPU thread a buffer of {buffer.bytes} bytes, and the limit is "
                f"{_MAX_PRIVATE_BYTES}. Compute that stage under a loop further in, or at the root."
            )
        element, name = scalar_type(stored_as(buffer.dtype)), self.names.buffer(buffer)
        start = " = {}" * (buffer.kind in ("acc", "sum"))  # threads beyond an edge skip their own reset
        return f"__align__({VECTOR_ALIGNMENT}) {element} {name}[{max(buffer.size, 1)}]{start};"

    def _intrinsic(self, call: Intrinsic) -> str:
        names = self.names
        arguments = [f"{names.buffer(place.buffer)} + ({names.index(place.index)})" for place in call.places]
        if call.conditions is not None:
            arguments.append(names.conditions(call.conditions) or "true")
        constants = f"<{', '.join(map(str, call.constants))}>" if call.constants else ""
        return f"{self.library.instruction(call.name)}{constants}({', '.join(arguments)});"
