"""Hand-written programs, which can be wrong in ways that generated ones should never be."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from ray_msched.codegen.program import Argument, Program
from ray_msched.runtime import Kernel, compile_program
from ray_msched.target import resolve_target

C_TYPES = {"float32": "float", "float64": "double", "bfloat16": "uint16_t", "bool": "uint8_t"}


def f32(name, *shape, constant=False):
    return Argument(name, "float32", shape, constant)


def program(inputs, outputs, run, *, pack="", target=None, **fields):
    """`run` and `pack` are C statements that see the arguments as a0, a1 and so on."""
    pointers = "".join(
        f"{C_TYPES.get(a.dtype, a.dtype + '_t')} *a{i} = args[{i}];"
        for i, a in enumerate([*inputs, *outputs])
    )
    head = "(void *const *args, void *packed, void *workspace, int threads)"
    source = f"""#include <stdint.h>
    #ifndef MS_ENTRY
    #define MS_ENTRY
    #endif
    int usleep(unsigned);
    MS_ENTRY int ms_pack{head} {{ {pointers}\n{pack}\nreturn 0; }}
    MS_ENTRY int ms_run{head} {{ {pointers}\n{run}\nreturn 0; }}
    """
    return Program(source, target or resolve_target(threads=2), tuple(inputs), tuple(outputs), **fields)


def kernel_of(*args, **options):
    return Kernel(compile_program(program(*args, **options)))


def add_one(*shape, size):
    return program(
        [f32("x", *shape)], [f32("y", *shape)], f"for (int i = 0; i < {size}; i++) a1[i] = a0[i] + 1;"
    )


def weighted(**options):
    """y = x * (2 w) + 1, through packed constants, a workspace and OpenMP."""
    run = """float *p = packed, *t = workspace;
    #pragma omp parallel for num_threads(threads) if (threads > 1)
    for (int i = 0; i < 64; i++) t[i] = a0[i] * p[i];
    usleep(200);
    for (int i = 0; i < 64; i++) a2[i] = t[i] + 1;"""
    pack = "for (int i = 0; i < 64; i++) ((float *)packed)[i] = 2 * a1[i];"
    inputs = [f32("x", 64), f32("w", 64, constant=True)]
    return program(
        inputs,
        [f32("y", 64)],
        run,
        pack=pack,
        workspace_bytes=256,
        packed_bytes=256,
        parallel=True,
        **options,
    )


def gather(message="an index into table is out of range"):
    run = "for (int i = 0; i < 9; i++) { if (a1[i] < 0 || a1[i] > 4) return 1; a2[i] = a0[a1[i]]; }"
    inputs = [f32("table", 5), Argument("ids", "int32", (9,))]
    return program(inputs, [f32("y", 9)], run, index_errors=(message,))


def start_python(script, *arguments, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        text=True,
    )


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return outcome


def is_gone(process):
    import psutil

    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
