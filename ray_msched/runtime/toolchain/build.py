"""From generated source to a library that can travel to another machine."""

from __future__ import annotations

import functools
import hashlib
import os
import shlex
import signal
import subprocess
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path

from ray_msched.codegen.program import Program
from ray_msched.errors import Error, tells_of_the_machine
from ray_msched.runtime.toolchain import cache
from ray_msched.runtime.toolchain.compiler import Compiler, find_compiler
from ray_msched.runtime.toolchain.scratch import scratch_folder

_BASELINE = {"x86_64": "x86-64", "aarch64": "armv8-a"}
_USES_OPENMP = "#include <omp.h>\nint probe(void) { return omp_get_max_threads(); }\n"
TIMEOUT_SECONDS = 120.0


class BuildError(Error):
    """The compiler refused the source or ran out of time."""


@dataclass(frozen=True)
class Artifact:
    """All that running a program takes, so that the machine that runs it needs no compiler."""

    program: Program
    library: bytes = field(repr=False)
    caller: bytes = field(repr=False)
    """caller.c, compiled for the same architecture. A GPU has none, and its library is a cubin."""
    openmp: bool
    system: str = sys.platform
    spilled_bytes: int = 0
    """What each thread of a GPU keeps in local memory, for want of registers."""

    def at(self, values: Mapping[str, int] | None) -> Artifact:
        """With its program's sizes fixed."""
        return replace(self, program=self.program.at(values)) if self.program.sizes else self


def compile_program(program: Program, *, timeout: float = TIMEOUT_SECONDS) -> Artifact:
    """Compile, or fetch from the cache. The caller holds the device lock if it wants one."""
    compiler = find_compiler(program.target)
    if program.target.kind == "cuda":
        image = _compile(compiler, program.source, program.target.isa, False, timeout)
        return Artifact(program, image[4:], b"", openmp=False, spilled_bytes=int.from_bytes(image[:4]))
    baseline = _BASELINE[program.target.architecture]
    openmp = program.parallel and _has_openmp(compiler, baseline)
    library = _compile(compiler, program.source, program.isa, openmp, timeout)
    return Artifact(program, library, _caller(compiler, baseline), openmp)


@functools.cache
def _caller(compiler: Compiler, isa: str) -> bytes:
    folder = resources.files("ray_msched.runtime") / "call"
    source = "".join(folder.joinpath(name).read_text("utf-8") for name in ("pool.c", "caller.c"))
    return _compile(compiler, source, isa, False, TIMEOUT_SECONDS)


@functools.cache
def _has_openmp(compiler: Compiler, isa: str) -> bool:
    try:
        _compile(compiler, _USES_OPENMP, isa, True, TIMEOUT_SECONDS)
    except BuildError as error:
        if tells_of_the_machine(str(error)):  # which must not be remembered as the compiler's lack
            raise
        warnings.warn(
            f"{compiler.command[0]} has no OpenMP, so kernels will run on one thread. "
            "To use every core, install libomp, or set CC to a gcc.",
            stacklevel=3,
        )
        return False
    return True


def _compile(compiler: Compiler, source: str, isa: str, openmp: bool, timeout: float) -> bytes:
    given, made = compiler.files
    command = compiler.library_command(given, made, isa, openmp=openmp)
    key = hashlib.sha256(repr((compiler.version, command, source)).encode()).hexdigest()[:32]
    if (library := cache.fetch(key)) is not None:
        return library
    with scratch_folder() as folder:
        Path(folder, given).write_text(source, "utf-8")
        failure = _run(command, folder, timeout)
        if failure is None:
            library = Path(folder, made).read_bytes()
            cache.store(key, library)
            return library
    kept = cache.keep_source(key, source, Path(given).suffix)
    if kept is None:
        raise BuildError(f"{failure}\nTo keep the source, set RAY_MSCHED_CACHE to a writable folder.")
    again = compiler.library_command(str(kept), made, isa, openmp=openmp)
    raise BuildError(f"{failure}\nSource: {kept}\nReproduce: {shlex.join(again)}")


def _run(command: list[str], folder: str, timeout: float) -> str | None:
    """Why the command failed, or None. It gets its own process group, so that cc1 and ld end with it."""
    with subprocess.Popen(
        command,
        cwd=folder,
        env=os.environ | {"TMPDIR": folder},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        process_group=0,
    ) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            return f"The compiler did not finish in {timeout:g} s."
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode == 0:
        return None
    return f"The compiler failed with status {process.returncode}:\n{output.strip()[:2000]}"
