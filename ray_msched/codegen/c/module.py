"""The whole C file: a function per nest, and the entry points that run them on one team of threads."""

from __future__ import annotations

from collections.abc import Sequence

from ray_msched.codegen.c import sharing
from ray_msched.codegen.c.library import Library, scalar_type, stored_as
from ray_msched.codegen.c.loops import LoopPrinter, indented
from ray_msched.codegen.c.names import Names
from ray_msched.codegen.lower import Lowered, Nest
from ray_msched.codegen.memory import MemoryPlan
from ray_msched.codegen.program import Band
from ray_msched.codegen.values import Buffer
from ray_msched.ir.index import ZERO

_PRELUDE = """\
#include <stdint.h>

#ifndef MS_ENTRY
#define MS_ENTRY
#endif
#define MS_HELPER static inline __attribute__((always_inline, unused))
#ifdef __has_builtin
#define MS_HAS(builtin) __has_builtin(builtin)
#else
#define MS_HAS(builtin) 0
#endif
#ifdef __clang__
#define MS_NEST static __attribute__((noinline))
#define MS_SHUFFLE(mask, x, ...) __builtin_shufflevector(x, x, __VA_ARGS__)
#define MS_BLEND(mask, x, y, ...) __builtin_shufflevector(x, y, __VA_ARGS__)
#else
/* With mere noinline, gcc 12 can take a nest for one that writes nothing, and drop the call. */
#define MS_NEST static __attribute__((noipa))
#define MS_SHUFFLE(mask, x, ...) __builtin_shuffle(x, (mask){__VA_ARGS__})
#define MS_BLEND(mask, x, y, ...) __builtin_shuffle(x, y, (mask){__VA_ARGS__})
/* The first pass reads and writes back elements beyond a short loop's end, which may be another thread's.
   The second is slow to compile long blocks of addresses. */
#pragma GCC optimize("no-predictive-commoning", "no-tree-bit-ccp", "wrapv", "no-strict-aliasing")
#endif
#define MS_RELOAD __asm__ volatile("" ::: "memory")
#define MS_PARTLY_FILLED(array) __asm__("" : "=m"(array)) /* or a compiler warns that the rest may be read */

/* These warn of style, and of no fault. Each compiler lacks some, hence the first two lines. */
#pragma GCC diagnostic ignored "-Wpragmas"
#pragma GCC diagnostic ignored "-Wunknown-warning-option"
#pragma GCC diagnostic ignored "-Wbitwise-instead-of-logical"
#pragma GCC diagnostic ignored "-Wpsabi"
#pragma GCC diagnostic ignored "-Waggressive-loop-optimizations" /* of iterations that bounds rule out */
#pragma GCC diagnostic ignored "-Wunused-parameter" /* a read may be off in every lane */\
"""

_MEMORY = "void *const *args, void *packed, void *workspace"


def emit_c(parts: Sequence[tuple[Lowered, MemoryPlan]], bands: Sequence[Band], threads: int) -> str:
    """One part, or one for each band. The last is for the whole range of sizes."""
    return _Module(parts[-1][0], threads).source(parts, bands)


class _Module:
    lowered: Lowered
    plan: MemoryPlan

    def __init__(self, widest: Lowered, threads: int) -> None:
        self.threads, self.sizes = threads, [each.name for each in widest.sizes]
        self.library, self.names = Library(), Names(widest.arguments, sizes=self.sizes)
        self.functions: list[str] = []
        self._reading_sizes = [
            f"const int64_t {name} __attribute__((unused)) = (intptr_t)args[{place}];"
            for place, name in enumerate(self.names.sizes.values(), len(widest.arguments))
        ]

    def source(self, parts: Sequence[tuple[Lowered, MemoryPlan]], bands: Sequence[Band]) -> str:
        self.is_parallel = any(lowered.is_parallel for lowered, _ in parts)
        for phase in ("pack", "run"):
            bodies = []
            for number, (self.lowered, self.plan) in enumerate(parts):
                nests = [nest for nest in self.lowered.nests if nest.is_constant == (phase == "pack")]
                bodies.append(self._body(f"{phase}{number or ''}", nests))
            self._entry(phase, self._dispatch(phase, bodies, bands) if len(bodies) > 1 else bodies[0])
        call_type = sharing.call_type(len(self.lowered.arguments) + len(self.sizes), self.threads)
        threading = [sharing.TEAM, call_type] * self.is_parallel
        sections = [_PRELUDE, *threading, self.library.source(), *self.functions]
        return "\n\n".join(section for section in sections if section) + "\n"

    def _dispatch(self, phase: str, bodies: Sequence[list[str]], bands: Sequence[Band]) -> list[str]:
        """A call takes the narrowest band that holds it. Sizes of zero ask for all of them to be packed."""
        lines, variables = [*self._reading_sizes, "int status = 0;"], list(self.names.sizes.values())
        launch = ", launch" * self.is_parallel
        for number, (body, band) in enumerate(zip(bodies, bands, strict=True)):
            name = f"ms_{phase}_band{number}"
            self._define(
                f"static int {name}({_MEMORY}, int threads{', ms_launcher *launch' if launch else ''})", body
            )
            call, holds = f"{name}(args, packed, workspace, threads{launch})", band.test(variables)
            if phase == "pack":
                lines.append(f"if (!n0 && !status) status = {call};")
            lines.append(f"if (n0 && {holds}) return {call};")
        return [*lines, "return status;"]

    def _entry(self, name: str, lines: list[str]) -> None:
        if self.is_parallel:
            self._define(f"MS_ENTRY int ms_{name}_with({_MEMORY}, int threads, ms_launcher *launch)", lines)
            lines = [f"return ms_{name}_with(args, packed, workspace, threads, ms_openmp);"]
        self._define(f"MS_ENTRY int ms_{name}({_MEMORY}, int threads)", lines)

    def _body(self, name: str, nests: Sequence[Nest]) -> list[str]:
        """Serial nests at either end run outside the one parallel region."""
        shared = [position for position, nest in enumerate(nests) if nest.parallel_extent]
        first, last = (shared[0], shared[-1] + 1) if shared else (0, 0)
        lines = [
            "(void)args, (void)packed, (void)workspace, (void)threads;",
            *self._reading_sizes,
            "int status = 0;",
        ]
        lines += [self._call(nest, "0") for nest in nests[:first]]
        if shared:
            team = self._team(f"ms_{name}_team", nests[first:last])
            lines += [
                "ms_call call = {.status = status, .packed = packed, .workspace = workspace};",
                "__builtin_memcpy(call.args, args, sizeof call.args);",
                f"if (threads > 1) launch({team}, &call, threads);",
                f"else {team}(&call, 0, 1);",
                "status = call.status;",
            ]
        return [*lines, *(self._call(nest, "0") for nest in nests[last:]), "return status;"]

    def _team(self, name: str, nests: Sequence[Nest]) -> str:
        lines = [
            "ms_call *const call = context;",
            "void *const *const args = call->args, *const packed = call->packed, "
            "*const workspace = call->workspace;",
            "(void)args, (void)packed, (void)workspace;",
            *self._reading_sizes,
            "int status = 0;",
        ]
        before = ZERO
        for nest in nests:
            loop = sharing.sharing_loop(nest, before, self.threads, nest is nests[-1], self.names)
            lines.append(f"{loop} {self._call(nest, 'thread')}")
            before += nest.jobs
        lines.append("if (status) __atomic_store_n(&call->status, status, __ATOMIC_RELAXED);")
        self._define(f"static void {name}(void *context, int64_t thread, int64_t threads)", lines)
        return name

    def _call(self, nest: Nest, thread: str) -> str:
        """Define a nest's function, and return the statement that calls it."""
        buffers = nest.shared_buffers + [
            buffer for buffer in nest.private_buffers if buffer in self.plan.private
        ]
        parameters = [self._parameter(buffer, nest) for buffer in buffers]
        arguments = [self._address(buffer, thread) for buffer in buffers]
        sizes = [self.names.sizes[each.name] for each in self.lowered.sizes]
        parameters += [f"int64_t {name}" for name in sizes]
        arguments += sizes
        if nest.parallel_extent:
            parameters += ["int64_t begin", "int64_t end"]
            arguments += ["jobs.begin", "jobs.end"]
        if nest.checks_indices:
            parameters.append("int *restrict status")
            arguments.append("&status")
        name = self.names.fresh("ms_nest")
        body = LoopPrinter(self.library, self.names, self.plan).block(nest.body)
        self._define(f"MS_NEST void {name}({', '.join(parameters) or 'void'})", body)
        return f"{name}({', '.join(arguments)});"

    def _parameter(self, buffer: Buffer, nest: Nest) -> str:
        is_written = buffer is nest.result or buffer in self.plan.private
        element = scalar_type(stored_as(buffer.dtype))
        return f"{'' if is_written else 'const '}{element} *restrict {self.names.buffer(buffer)}"

    def _address(self, buffer: Buffer, thread: str) -> str:
        plan = self.plan
        if buffer in plan.packed:
            return f"(void *)((char *)packed + {plan.packed[buffer]})"
        if buffer in plan.shared:
            return f"(void *)((char *)workspace + {plan.shared[buffer]})"
        if buffer in plan.private:
            start = plan.shared_bytes + plan.private[buffer]
            return f"(void *)((char *)workspace + {start} + {thread} * {plan.private_bytes})"
        return f"args[{self.lowered.arguments.index(buffer)}]"

    def _define(self, signature: str, body: Sequence[str]) -> None:
        self.functions.append("\n".join([f"{signature} {{", *indented(body), "}"]))
