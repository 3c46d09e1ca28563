"""A plan as one C program: each distinct subgraph once, and a function that takes the steps in order."""

from __future__ import annotations

import ctypes
import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ray_msched.codegen.c.sharing import TEAM
from ray_msched.codegen.program import Argument, Band, Model, Program
from ray_msched.ir.sizes import sizes_in
from ray_msched.pytorch.importer import Operand
from ray_msched.pytorch.layout import Layout, packing
from ray_msched.pytorch.plan import (
    Address,
    Call,
    Memory,
    Plan,
    ReadSymbol,
    Require,
    Step,
    StoreNumber,
)
from ray_msched.pytorch.symbols import C_HELPERS, Formula, in_c
from ray_msched.runtime.call.library import Library
from ray_msched.runtime.call.memory import address, aligned_bytes
from ray_msched.runtime.toolchain.build import Artifact
from ray_msched.target import Target

_ERRORS = (
    "A write to a part of a tensor, such as a cache, lies outside it. Pass positions within its length.",
    "A length that the model takes from its data is outside the bounds that it was exported with.",
)
_HELPERS = """\
/* Returns whether a row lies outside its block, in which case it writes nothing. */
static __attribute__((noinline, unused)) int ms_update(char *target, const char *source, int64_t bytes,
    int64_t blocks, int64_t rows, int64_t length, int64_t start, const int64_t *picks) {
  for (int64_t i = 0; picks && i < rows; i++)
    if (picks[i] < -length || picks[i] >= length) return 1;
  if (start < 0 || (!picks && start + rows > length)) return 1;
  for (int64_t block = 0; block < blocks; block++, target += length * bytes, source += rows * bytes) {
    if (!picks) __builtin_memcpy(target + start * bytes, source, rows * bytes);
    for (int64_t i = 0; picks && i < rows; i++)
      __builtin_memcpy(target + (picks[i] + (picks[i] < 0) * length) * bytes, source + i * bytes, bytes);
  }
  return 0;
}

/* The state begins with a clock. While its first number is not zero, each step adds its nanoseconds. */
static __attribute__((noinline)) void ms_lap(int64_t *clock, int step) {
  struct timespec time;
  timespec_get(&time, TIME_UTC);
  const int64_t now = time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
  if (step) clock[step] += now - clock[0];
  clock[0] = now;
}"""
_AS_STATIC = """\
#include <stdint.h>
#include <time.h>
#ifndef MS_ENTRY
#define MS_ENTRY
#endif
#pragma push_macro("MS_ENTRY")
#undef MS_ENTRY
#define MS_ENTRY static __attribute__((noinline, unused))"""
_ENTRIES = """\
MS_ENTRY int ms_pack_part(void *const *args, void *packed, void *workspace, int threads, int part) {{
  static int (*const parts[])(void *const *, void *, void *, int) = {{{packers}0}};
  return parts[part](args, packed, workspace, threads);
}}

MS_ENTRY int ms_pack(void *const *args, void *packed, void *workspace, int threads) {{ return 0; }}

MS_ENTRY int ms_run_with(void *const *args, void *packed, void *workspace, int threads,
    ms_launcher *launch) {{
  char *const weights = args[{weights}], *const state = args[{weights} + 1], *const arena = workspace;
  int64_t *const clock = (int64_t *)state;
  int status = 0;
  (void)packed, (void)weights, (void)arena, (void)threads, (void)launch;
  if (*clock) ms_lap(clock, 0);
  {steps}
  return status;
}}

MS_ENTRY int ms_run(void *const *args, void *packed, void *workspace, int threads) {{
  return ms_run_with(args, packed, workspace, threads, ms_openmp);
}}
"""


class Linker:
    """`programs` has one for each subgraph, by its hash. `initial` has the state that starts not at zero."""

    def __init__(
        self, plan: Plan, programs: Mapping[str, Program], initial: Mapping[Memory, np.ndarray] | None = None
    ) -> None:
        self.plan, self._programs, self._initial = plan, programs, initial or {}
        self._numbers = {key: number for number, key in enumerate(programs)}
        self._labels = list(dict.fromkeys(map(_label, plan.steps)))
        self._layout = Layout(plan, programs, self._initial, 8 * (1 + len(self._labels)))
        self._offsets = self._layout.offsets

    def _program(self, call: Call) -> Program:
        return self._programs[call.dag.structural_hash]

    def program(
        self,
        target: Target,
        inputs: Sequence[Argument],
        outputs: Sequence[Argument],
        symbols: Sequence[Formula] = (),
    ) -> Program:
        """`symbols` stand for the sizes in the arguments' shapes, in the order of their first use."""
        blocks = (("weights", self._layout.weights_bytes), ("state", self._layout.state_bytes))
        inputs = (*inputs, *(Argument(name, "uint8", (size,), constant=True) for name, size in blocks))
        sizes = sizes_in(extent for each in (*inputs, *outputs) for extent in each.shape)
        errors = list(
            itertools.accumulate(
                (len(each.index_errors) for each in self._programs.values()), initial=len(_ERRORS)
            )
        )
        self._variables = {
            each: f"(intptr_t)args[{len(inputs) + len(outputs) + n}]" for n, each in enumerate(symbols)
        }
        steps = [
            f"{self._statement(number, step, errors)}\n"
            f"  if (*clock) ms_lap(clock, {1 + self._labels.index(_label(step))});"
            for number, step in enumerate(self.plan.steps)
        ]
        packers = "".join(f"ms{number}_pack, " for number in self._numbers.values())
        sections = [
            _AS_STATIC,
            *(each.source.replace("ms_", f"ms{n}_") for n, each in enumerate(self._programs.values())),
            '#pragma pop_macro("MS_ENTRY")',
            TEAM,
            C_HELPERS,
            _HELPERS,
            _ENTRIES.format(packers=packers, weights=len(inputs) - 2, steps="\n  ".join(steps)),
        ]
        counts = Counter(map(_label, self.plan.steps))
        return Program(
            "\n\n".join(sections),
            target,
            inputs,
            tuple(outputs),
            workspace_bytes=self._layout.arena_bytes,
            parallel=any(each.parallel for each in self._programs.values()),
            index_errors=(
                *_ERRORS,
                *(error for each in self._programs.values() for error in each.index_errors),
            ),
            sizes=sizes,
            bands=(Band(tuple(each.high for each in sizes), self._layout.arena_bytes),) if sizes else (),
            tile_edges=((),) * len(sizes),
            model=Model(tuple(counts.items()), self._layout.initial_bytes),
        )

    def _pointer(self, at: Address | None) -> str:
        if at is None:
            return "0"
        memory, inputs = at.memory, self.plan.inputs
        if memory.role in ("input", "output"):
            place = (
                inputs.index(memory)
                if memory.role == "input"
                else len(inputs) + 2 + self.plan.outputs.index(memory)
            )
            return f"(char *)args[{place}] + {at.offset}"
        block = {"weight": "weights", "state": "state", "temporary": "arena"}[memory.role]
        return f"{block} + {self._offsets[memory] + at.offset}" if memory in self._offsets else "0"

    def _statement(self, number: int, step: Step, errors: Sequence[int]) -> str:
        def c(formula: Formula) -> str:
            return in_c(formula, self._variables)

        def check(formula: Formula, low: int, high: int) -> str:
            return f"if ({c(formula)} < {low} || {c(formula)} > {high}) return 2;"

        if isinstance(step, Call):
            program, part = self._program(step), self._numbers[step.dag.structural_hash]
            sizes = [(step.sizes[each.name], each) for each in step.dag.sizes]
            arguments = [
                *map(self._pointer, step.arguments),
                *(f"(void *)(intptr_t){c(formula)}" for formula, _ in sizes),
            ]
            memory = (
                f"weights + {self._offsets.get(packing(step), 0)}, arena + {self._offsets[number]}, threads"
            )
            listed = f"(void *[]){{{', '.join(arguments)}}}, {memory}"
            call = f"ms{part}_run_with({listed}, launch)" if program.parallel else f"ms{part}_run({listed})"
            checks = [check(formula, size.low, size.high) for formula, size in sizes]
            return "\n  ".join([*checks, f"if ((status = {call})) return {errors[part]} + status;"])
        if isinstance(step, StoreNumber):
            return f"*(int64_t *)({self._pointer(step.target)}) = {c(step.formula)};"
        if isinstance(step, ReadSymbol):
            self._variables[step.symbol] = f"symbol{number}"
            read = f"const int64_t symbol{number} = *(int64_t *)({self._pointer(step.source)});"
            return f"{read}\n  {check(step.symbol, step.low, step.high)}"
        if isinstance(step, Require):
            return check(*step)
        numbers = ", ".join(map(c, (step.row_bytes, step.blocks, step.rows, step.length, step.start)))
        target, source, picks = map(self._pointer, (step.target, step.source, step.picks))
        return f"if (ms_update({target}, {source}, {numbers}, (int64_t *)({picks}))) return 1;"

    def weights(self, artifact: Artifact, value_of: Callable[[Operand], np.ndarray]) -> np.ndarray:
        """The block that holds them, each as the steps read it."""
        block, library = aligned_bytes(self._layout.weights_bytes), Library(artifact)
        block.fill(0)

        def write(memory: Memory, array: np.ndarray) -> None:
            block[self._offsets[memory] :][: array.nbytes] = array.reshape(-1).view(np.uint8)

        for memory, array in self._initial.items():
            write(memory, array)
        for memory in self.plan.memories("weight"):
            if memory in self._offsets and memory.operand:
                write(memory, value_of(memory.operand))
        pack = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3, ctypes.c_int, ctypes.c_int)(
            library.address_of("ms_pack_part")
        )
        for key, call in {
            packing(each): each for each in self.plan.calls if self._program(each).packed_bytes
        }.items():
            program, count = self._program(call), len(call.arguments) + len(call.sizes)
            given = zip(call.dag.inputs, call.arguments, strict=False)
            arrays = [
                value_of(at.memory.operand) if tensor.constant and at.memory.operand else None
                for tensor, at in given
            ]
            arguments = (ctypes.c_void_p * count)(
                *(None if each is None else address(each) for each in arrays)
            )
            workspace, part = aligned_bytes(program.workspace_bytes), self._numbers[call.dag.structural_hash]
            program.raise_for(
                pack(arguments, address(block) + self._offsets[key], address(workspace), 1, part)
            )
        return block


def _label(step: Step) -> str:
    return step.dag.name if isinstance(step, Call) else "updates and lengths"
