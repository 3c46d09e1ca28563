"""The tools that some tests need beyond one C compiler.

`require(tool)` skips the test and says what to install. With REQUIRE_TOOLCHAINS set, as in .ci/run,
it fails the test instead. A tool is present if it builds a tiny program, since a compiler is often
installed without its OpenMP or sanitizer runtime.
"""

import functools
import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

_PROBE = """
#include <stdio.h>
int main(int argc, char **argv) {
#pragma omp parallel
  puts(argv[argc - 1]);
}
"""


@dataclass(frozen=True)
class Tool:
    name: str
    install: str
    probe: str  # a shell command, run in a folder that holds probe.c

    @functools.cached_property
    def fault(self):
        """Why the probe failed, or None."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "probe.c").write_text(_PROBE)
            done = subprocess.run(self.probe, shell=True, cwd=folder, capture_output=True, errors="replace")
        return done.stderr.strip().rpartition("\n")[2] or "its probe failed" if done.returncode else None

    @property
    def is_present(self):
        return self.fault is None


def require(*tools):
    for tool in tools:
        if not tool.is_present:
            stop = pytest.fail if os.environ.get("REQUIRE_TOOLCHAINS") else pytest.skip
            stop(f"needs {tool.name}: {tool.install} ({tool.fault})")


def _python(code):
    return shlex.join([sys.executable, "-c", code])


_RUN = "probe.c -o probe && ASAN_OPTIONS=detect_leaks=0 ./probe"
_SANITIZE = "-fsanitize=address,undefined -ftrivial-auto-var-init=pattern"

COMPILERS = {
    "gcc": Tool("gcc with OpenMP", "apt install gcc", f"gcc -fopenmp {_RUN}"),
    "clang": Tool("clang with OpenMP", "apt install clang libomp-dev", f"clang -fopenmp {_RUN}"),
}
SANITIZERS = {
    "gcc": Tool(
        "gcc 12 or newer with sanitizers", "apt install libasan8 libubsan1", f"gcc {_SANITIZE} {_RUN}"
    ),
    "clang": Tool("clang's sanitizers", "apt install libclang-rt-dev", f"clang {_SANITIZE} {_RUN}"),
}
CROSS_COMPILERS = {
    architecture: Tool(
        f"a cross compiler for {architecture}",
        f"apt install {packages}",
        f"{architecture}-linux-gnu-gcc -fopenmp probe.c -o probe",
    )
    for architecture, packages in [
        ("aarch64", "gcc-aarch64-linux-gnu libc6-dev-arm64-cross"),
        ("x86_64", "gcc-x86-64-linux-gnu libc6-dev-amd64-cross"),
    ]
}
EMULATORS = {
    architecture: Tool(f"qemu-{architecture}", "apt install qemu-user", f"qemu-{architecture} --version")
    for architecture in CROSS_COMPILERS
}
GXX = Tool("g++", "apt install g++", f"g++ -fopenmp {_RUN}")
CHECKED_GXX = Tool(
    "g++ 12 or newer with UBSan",
    "apt install g++ libubsan1",
    f"g++ -fsanitize=undefined -ftrivial-auto-var-init=pattern {_RUN}",
)
NVRTC = Tool(
    "NVRTC", "pip install '.[cuda]'", _python("from cuda.bindings import nvrtc; nvrtc.nvrtcVersion()")
)
CUDA_HEADERS = Tool(
    "CUDA's headers",
    "pip install '.[dev]'",
    _python("import cuda.pathfinder as find; assert find.find_nvidia_header_directory('cudart')"),
)
_FIND_NVCC = _python("import cuda.pathfinder as find; print(find.find_nvidia_binary_utility('nvcc'))")
NVCC = Tool(
    "nvcc, and a g++ that it supports",
    "pip install '.[dev]'; apt install g++",
    f'"$({_FIND_NVCC})" -x cu --ptx probe.c',
)
