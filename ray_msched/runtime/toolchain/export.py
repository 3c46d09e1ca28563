"""A program as a source file and a header that need only a compiler."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from pathlib import Path

from ray_msched.codegen.program import Program
from ray_msched.errors import Error
from ray_msched.runtime.toolchain.compiler import kernel_flags
from ray_msched.runtime.toolchain.cuda_export import cuda_files
from ray_msched.runtime.toolchain.interface import Interface
from ray_msched.runtime.toolchain.model_export import main_source, model_notes

_SYSTEM_HEADERS = {"features", "float", "limits", "math", "omp", "stddef", "stdint", "stdlib", "string"}
_SYSTEM_HEADERS |= {"cuda", "cuda_runtime", "cuda_runtime_api"}


def export_program(
    program: Program, directory: str | os.PathLike[str], name: str, weights: memoryview | None = None
) -> list[Path]:
    """Write NAME.c or NAME.cu, and NAME.h. They define NAME_run, NAME_error and, for constants, NAME_pack.

    A model also has NAME.weights and NAME_main.c.
    """
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name):
        raise Error(f"{name!r} cannot name a C function. Use a letter, then letters, digits or underscores.")
    if name.lower() in _SYSTEM_HEADERS or name.lower().split("_")[0] == "ms":
        raise Error(f"The name {name!r} is taken by C or by the generated source. Try 'my_{name}'.")
    folder = Path(directory).expanduser()
    texts = cuda_files(program, name) if program.target.kind == "cuda" else _c_files(program, name)
    files: dict[Path, bytes | memoryview] = {
        folder / f"{name}{suffix}": text.encode() for suffix, text in texts.items()
    }
    if weights is not None:
        files |= {
            folder / f"{name}_main.c": main_source(program, name).encode(),
            folder / f"{name}.weights": weights,
        }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, contents in files.items():
            path.write_bytes(contents)
    except OSError as error:
        raise Error(f"Cannot write to {folder}: {error.strerror}. Choose a writable folder.") from None
    return list(files)


def _c_files(program: Program, name: str) -> dict[str, str]:
    interface, macro, limit = Interface(program, name, "int threads"), name.upper(), program.target.threads
    flags = " ".join(kernel_flags(program.isa, openmp=program.parallel))
    link = "-fopenmp -lm (without OpenMP it runs on one thread)" if program.parallel else "-lm"

    def body(entry: str, passed: Collection[str]) -> str:
        pointers = [f"(void *){each}" if each in passed else "0" for each in interface.arguments]
        pointers += [f"(void *)(intptr_t){each}" if entry == "ms_run" else "0" for each in interface.sizes]
        packed = "(void *)packed" if interface.constants else "0"
        return f"""    void *const args[] = {{{", ".join(pointers)}}};
    return {entry}(args, {packed}, workspace, threads < 1 || threads > {limit} ? {limit} : threads);"""

    return {
        ".c": interface.source(
            "#define MS_ENTRY static __attribute__((unused))",
            body("ms_pack", interface.constants),
            body("ms_run", interface.arguments),
            other_errors='status == -1 ? "a size is outside its bounds" : ' * bool(program.sizes)
            + '"unknown status"',
        ),
        ".h": interface.header(
            building=f" * Compile: cc {flags} -c {name}.c\n * Link:    {link}",
            notes=f" * `threads` runs from 1 to {macro}_THREADS, and any other value means {macro}_THREADS."
            + (model_notes(program, name) if program.model else ""),
            include="",
            definitions=f"#define {macro}_THREADS {limit}\n",
            statuses="an index taken from data was out of range",
        ),
    }
