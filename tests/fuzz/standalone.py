"""Many programs in one executable, which can be sanitized or emulated, and whose crash harms nobody."""

import functools
import os
import subprocess
import tempfile
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np

from ray_msched.ir.dtypes import itemsize, numpy_dtype
from ray_msched.runtime import kernel_flags
from ray_msched.target import Target, can_run, probe_cpu
from tests.toolchains import COMPILERS, CROSS_COMPILERS, EMULATORS, SANITIZERS, require

_ENVIRONMENT = {"OMP_WAIT_POLICY": "passive", "ASAN_OPTIONS": "detect_leaks=0"}
# A float that does not fit an integer type gives an unspecified value, as it does in NumPy.
_SANITIZERS = [
    "-fsanitize=address,undefined",
    "-fno-sanitize=float-cast-overflow",
    "-fno-sanitize-recover=all",
]


class Failure(AssertionError):
    pass


@dataclass(frozen=True)
class Toolchain:
    """Source for an instruction set that this processor lacks is portable, so it is built for this one."""

    isa: str
    compiler: str | None = None  # gcc, or clang where there is no gcc
    sanitize: bool = False

    @property
    def is_emulated(self):
        return self.architecture != probe_cpu().architecture

    @property
    def architecture(self):
        return Target(isa=self.isa.partition("+")[0]).architecture

    @property
    def built_for(self):
        return self.isa if self.is_emulated or can_run(Target(isa=self.isa)) else probe_cpu().isa

    @property
    def native_compiler(self):
        if self.built_for != self.isa and not self.sanitize:
            return "clang"  # gcc 12 can crash on arithmetic in vectors twice as wide as the processor's
        return self.compiler or next((name for name, tool in COMPILERS.items() if tool.is_present), "gcc")

    def tools(self):
        if self.is_emulated:
            return [CROSS_COMPILERS[self.architecture], EMULATORS[self.architecture]]
        name = self.native_compiler
        return [COMPILERS[name], *([SANITIZERS[name]] if self.sanitize else [])]

    def command(self):
        flags = [*kernel_flags(self.built_for, openmp=True), "-pipe", "-Wall", "-Wextra", "-Werror"]
        if self.is_emulated:
            return [f"{self.architecture}-linux-gnu-gcc", *flags]
        if self.sanitize:  # unoptimised, every access that the source makes is checked
            flags += [*_SANITIZERS, "-DSANITIZED", "-O0", "-ftrivial-auto-var-init=pattern"]
        return [self.native_compiler, *flags]

    def launcher(self):
        root = f"/usr/{self.architecture}-linux-gnu"
        return [f"qemu-{self.architecture}", "-L", root] if self.is_emulated else []


def call(command, data=b"", timeout=120):
    try:
        done = subprocess.run(
            command, input=data, capture_output=True, timeout=timeout, env=os.environ | _ENVIRONMENT
        )
    except subprocess.TimeoutExpired:
        raise Failure(f"{command[0]} did not finish in {timeout} s") from None
    if done.returncode:
        raise Failure(f"{command[0]} exited with {done.returncode}:\n{done.stderr.decode()[:1500]}")
    return done.stdout


@functools.cache
def _driver(toolchain):
    with tempfile.TemporaryDirectory() as folder:
        compiled = Path(folder, "driver.o")
        call([*toolchain.command(), "-c", str(Path(__file__).with_name("driver.c")), "-o", str(compiled)])
        return compiled.read_bytes()


class Executable:
    """Compiles, with warnings as errors. Use it as a context manager."""

    def __init__(self, programs, toolchain):
        require(*toolchain.tools())
        self.programs, self.toolchain, self.launcher = programs, toolchain, toolchain.launcher()
        sources = [program.source.replace("ms_", f"p{n}_") for n, program in enumerate(programs)]
        table = ", ".join(f"{{p{n}_pack, p{n}_run}}" for n in range(len(programs)))
        sources.append(f"int (*const entries[][2])(void *const *, void *, void *, int) = {{{table}}};")
        self.source = "\n".join(sources)

    def build(self, folder, path):
        driver = Path(folder, "driver.o")
        driver.write_bytes(_driver(self.toolchain))
        call(
            [*self.toolchain.command(), str(driver), "-x", "c", "-", "-o", str(path), "-lm"],
            self.source.encode(),
        )

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory()
        self._path = Path(self._folder.name, "programs")
        try:
            self.build(self._folder.name, self._path)
        except Failure:
            self._folder.cleanup()
            raise
        return self

    def __exit__(self, *_):
        self._folder.cleanup()

    def run(self, number, inputs, threads=1, poison=0xFF, values=None):
        """The status and the outputs. Bools come as the bytes that were stored."""
        program = self.programs[number].at(values) if values else self.programs[number]
        sizes = [prod(a.shape) * itemsize(a.dtype) for a in program.inputs + program.outputs]
        header = [len(inputs), len(program.outputs), len(program.size_values), *sizes]
        header += [program.packed_bytes, program.workspace_bytes, *program.size_values]
        job = b"".join(array.tobytes() for array in [np.array(header, np.uint64), *inputs])
        command = [*self.launcher, str(self._path), str(number), str(threads), str(poison)]
        results = call(command, job, timeout=60)
        offset, outputs = 4, []
        for output, size in zip(program.outputs, sizes[len(inputs) :], strict=True):
            dtype = numpy_dtype("uint8" if output.dtype == "bool" else output.dtype)
            outputs.append(np.frombuffer(results[offset : offset + size], dtype).reshape(output.shape))
            offset += size
        return int.from_bytes(results[:4], "little"), outputs
