"""Generated CUDA, unchanged, as programs for a processor. The `threads` of a run picks their order."""

import functools
import re
import tempfile
from pathlib import Path

from ray_msched.codegen import generate
from ray_msched.codegen.program import ALIGNMENT, Band
from ray_msched.ir.reference import expect
from ray_msched.runtime import Problem
from ray_msched.target import resolve_target
from tests.fuzz.standalone import Executable, Failure, call
from tests.toolchains import CHECKED_GXX, COMPILERS, require

HERE = Path(__file__).parent
HOPPER = resolve_target("cuda:sm_90,model=emulated")
FORWARDS, BACKWARDS = ORDERS = 1, 2
COMPILE = ["g++", "-pipe", "-fPIC", "-fno-strict-aliasing", f"-I{HERE}", "-Wall", "-Werror"]
COMPILE += ["-Wno-unused", "-Wno-unknown-pragmas", "-Wno-bool-compare", "-Wno-tautological-compare"]
_CHECKS = [
    "-fsanitize=bounds,signed-integer-overflow,shift,integer-divide-by-zero",
    "-fno-sanitize-recover=all",
]


@functools.cache
def compiled(source, *flags):
    with tempfile.TemporaryDirectory() as folder:
        call([*flags, "-c", str(source), "-o", f"{folder}/part.o"])
        return Path(folder, "part.o").read_bytes()


def emulator_object():
    return compiled(HERE / "emulator.cpp", *COMPILE, "-O2")


def with_launches(source, shapes, count):
    """The source, its shared memory, and an `emulator::Launch` for each kernel, of `count` parameters."""
    sizes = len(set(re.findall(r"int64_t size\d+", source)))
    arguments = ", ".join(f"{'(int64_t)(char *)' * (i >= count - sizes)}p[{i}]" for i in range(count))
    launches = (
        f"emulator::Launch launch_{name} = {{[](const auto *p) {{ {name}({arguments}); }}, {shape}}};"
        for name, shape in shapes.items()
    )
    return "\n".join(["alignas(16) char shared[emulator::SHARED_BYTES];", source, *launches])


def _namespace(program, number):
    shapes = {each.name: f"{each.blocks}, {each.threads}, {each.shared_bytes}" for each in program.launches}
    source = with_launches(
        program.source, shapes, len(program.inputs) + len(program.outputs) + 2 + len(program.sizes)
    )
    return "\n".join([f"namespace p{number} {{", source, _entry(program, True), _entry(program, False), "}"])


def _entry(program, packs):
    count = len(program.inputs) + len(program.outputs)
    sizes = [f"args[{count + i}]" for i in range(len(program.sizes))]
    pointers = ", ".join(
        f"{{{each}}}" for each in (*(f"args[{i}]" for i in range(count)), "packed", "workspace", *sizes)
    )
    lines = [f"const emulator::Pointer p[] = {{{pointers}}};", "int status;"]
    for number, band in enumerate(program.bands or [Band((), program.workspace_bytes)]):
        place = f"*(int *)((char *)workspace + {band.workspace_bytes - ALIGNMENT})"
        status = place if program.index_errors else "status"
        lines += [f"if ({band.test([f'(intptr_t){each}' for each in sizes]) or 1}) {{", f"{status} = 0;"]
        lines += [
            f"emulator::run(launch_{each.name}, p, shared, order == {BACKWARDS});"
            for each in program.launches
            if (each.packs, each.band) == (packs, number)
        ]
        lines.append(f"return {status}; }}")
    head = f"int {'pack' if packs else 'run'}(void *const *args, void *packed, void *workspace, int order) {{"
    return "\n".join([head, *lines, "return -1;", "}"])


class Emulation(Executable):
    def __init__(self, programs):
        require(COMPILERS["gcc"], CHECKED_GXX)
        self.programs, self.launcher = programs, []
        sources = [_namespace(program, number) for number, program in enumerate(programs)]
        table = ", ".join(f"{{p{n}::pack, p{n}::run}}" for n in range(len(programs)))
        entries = f'extern "C" int (*const entries[][2])(void *const *, void *, void *, int) = {{{table}}};'
        self.source = "\n".join(['#include "emulator.h"', *sources, entries])

    def build(self, folder, path):
        driver = compiled(HERE.parent / "fuzz" / "driver.c", "gcc", "-DALIGNMENT=16")
        Path(folder, "driver.o").write_bytes(driver)
        Path(folder, "emulator.o").write_bytes(emulator_object())
        objects = [f"{folder}/driver.o", f"{folder}/emulator.o"]
        flags = [*_CHECKS, "-ftrivial-auto-var-init=pattern"]
        call([*COMPILE, *flags, *objects, "-x", "c++", "-", "-o", str(path)], self.source.encode())


def assert_right(schedules, target=HOPPER, change=lambda program: program):
    """Each matches the reference on random inputs, with its threads run in either order."""
    references = {}
    with Emulation([change(generate(sch, target)) for sch in schedules]) as emulation:
        for number, sch in enumerate(schedules):
            if sch.dag not in references:
                inputs = Problem(sch.dag).arrays()
                references[sch.dag] = inputs, expect(sch.dag, inputs)
            inputs, expected = references[sch.dag]
            for order in ORDERS:
                status, outputs = emulation.run(number, inputs, order)
                faults = [each.mismatch(output) for each, output in zip(expected, outputs, strict=True)]
                if status or any(faults):
                    raise Failure(f"status {status}, {faults}\n{sch.dag}\n{sch.trace.simplified()}\n{sch}")
