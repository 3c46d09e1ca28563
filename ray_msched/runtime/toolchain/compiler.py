"""Finding a C compiler, and the flags that kernels are built with."""

from __future__ import annotations

import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import ClassVar

from ray_msched.errors import MachineFault
from ray_msched.target import Target, host_architecture
from ray_msched.target.driver import INSTALL_BINDINGS

_INSTALL = "Install gcc or clang (apt install gcc; on macOS, xcode-select --install), or set CC to one."


def kernel_flags(isa: str, *, openmp: bool) -> list[str]:
    """The flags that generated source relies on. -ffast-math would break NaN and infinity."""
    semantics = ["-ffp-contract=fast", "-fno-math-errno", "-fwrapv", "-fno-strict-aliasing"]
    base, *extensions = isa.split("+")
    if base == "armv8-a" and extensions:
        base, extensions = "+".join(["armv8.2-a", *extensions]), []
    return [
        "-O2",
        f"-march={base}",
        *(f"-m{name}" for name in extensions),
        *semantics,
        *(["-fopenmp"] if openmp else []),
    ]


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str
    triple: str
    files: ClassVar[tuple[str, str]] = ("kernel.c", "kernel.so")

    def library_command(self, source: str, library: str, isa: str, *, openmp: bool) -> list[str]:
        """Compiling is most of a trial, so the link is given nothing that a kernel does not need."""
        if "apple" in self.triple:
            link = ["-undefined", "dynamic_lookup", "-lm"]
        elif "clang" in self.version:
            link = ["-nostartfiles", "-lm"]
        else:
            link = ["-fno-use-linker-plugin", "-nostdlib", *(["-lgomp"] if openmp else [])]
            link += ["-lm", "-lgcc", "-lc"]
        flags = kernel_flags(isa, openmp=openmp)
        return [*self.command, *flags, "-pipe", "-fPIC", "-shared", source, "-o", library, *link]


class Nvrtc(Compiler):
    files = ("kernel.cu", "kernel.bin")

    def library_command(self, source: str, library: str, isa: str, *, openmp: bool) -> list[str]:
        return [*self.command, source, library, isa]


@functools.cache
def find_nvrtc() -> Nvrtc:
    """It needs neither a GPU nor a driver."""
    packages = ("cuda-bindings", "nvidia-cuda-nvrtc")
    found = {name: each.version for name in packages for each in metadata.distributions(name=name)}
    if packages[0] not in found:
        raise MachineFault(
            f"CUDA kernels are compiled by NVRTC, which this machine lacks. To get it, {INSTALL_BINDINGS}"
        )
    command = (sys.executable, "-P", str(Path(__file__).with_name("nvrtc.py")))
    return Nvrtc(command, ", ".join(f"{name} {version}" for name, version in found.items()), "nvptx64")


def find_compiler(target: Target) -> Compiler:
    """CC if it is set, else the first of gcc, clang and cc; a cross compiler for another architecture."""
    if target.kind == "cuda":
        return find_nvrtc()
    chosen = os.environ.get("CC", "").strip()
    path = os.environ.get("PATH", os.defpath)
    cross = f"{target.architecture}-linux-gnu-gcc"
    is_native = target.architecture == host_architecture()
    if chosen and not _identify(chosen, path):
        raise MachineFault(f"CC is {chosen!r}, which is not a working C compiler. {_INSTALL}")
    names = [chosen] if chosen else ["gcc", "clang", "cc"]
    for name in names if is_native else [*names[:1], cross]:
        compiler = _identify(name, path)
        if compiler and compiler.triple.replace("arm64", "aarch64").startswith(target.architecture):
            return compiler
    if not is_native:
        raise MachineFault(f"No compiler for {target.isa} was found. Install {cross}, or set CC to one.")
    raise MachineFault(f"No C compiler for {target.isa} was found (tried {', '.join(names)}). {_INSTALL}")


@functools.cache
def _identify(name: str, path: str) -> Compiler | None:
    try:
        # CC may be a path with spaces, or several words as in "ccache gcc".
        first, *rest = [name] if shutil.which(name, path=path) else shlex.split(name)
        found = shutil.which(first, path=path)
        if found is None:
            return None
        command = (os.path.abspath(found), *rest)
        report = subprocess.run(
            [*command, "-v"],
            env=os.environ | {"LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=60,
        ).stderr
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None
    version = re.search(r"^.*\b(gcc|clang) version .*", report, re.MULTILINE)
    triple = re.search(r"^Target: (\S+)", report, re.MULTILINE)
    return Compiler(command, version[0].strip(), triple[1]) if version and triple else None
