"""Finding out what this machine's processor is."""

from __future__ import annotations

import functools
import os
import platform
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from ray_msched.errors import Error
from ray_msched.target.isa import (
    EXTENSIONS,
    INSTRUCTION_SETS,
    InstructionSet,
    best_instruction_set,
    extensions_of,
)
from ray_msched.target.probe_gpu import usable_gpus
from ray_msched.target.quota import ROOT, allowed_cpus, available_cpus, read_text
from ray_msched.target.target import Target

_MACOS_FEATURES = {"avx1.0": "avx", "lahf": "lahf_lm", "lzcnt": "abm", "sse3": "pni"}


@dataclass(frozen=True)
class Processor:
    model: str
    isa: InstructionSet
    caches: dict[str, int]
    """Target's cache fields, where the system reports them."""
    core_of: dict[int, str]
    """Logical processors that share a physical core have equal values."""
    features: frozenset[str] = frozenset()

    def extensions(self, isa: str) -> tuple[str, ...]:
        return extensions_of(
            isa, [name for name, each in EXTENSIONS.items() if each.feature in self.features]
        )

    def target(self, cpus: set[int], limit: int) -> Target:
        # A second thread on a core adds no multiply-add units, and halves the caches.
        cores = len({self.core_of.get(cpu, cpu) for cpu in cpus})
        isa = _restricted(self.isa).name
        return Target(
            "cpu", isa, self.model, min(cores, limit), extensions=self.extensions(isa), **self.caches
        )


def probe_cpu() -> Target:
    """This machine, with a thread for each physical core that this process may use."""
    return _processor().target(allowed_cpus(), available_cpus())


def can_run(target: Target) -> bool:
    """Whether this machine has every instruction that a kernel for `target` may use."""
    if target.kind == "cuda":
        return any(gpu.target.isa == target.isa for gpu in usable_gpus())
    return _restricted(_processor().isa).includes(INSTRUCTION_SETS[target.isa]) and set(
        target.extensions
    ) <= set(_processor().extensions(target.isa))


def host_architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


def _restricted(isa: InstructionSet) -> InstructionSet:
    wanted = os.environ.get("RAY_MSCHED_ISA", "").strip().lower() or isa.name
    offered = [name for name, other in INSTRUCTION_SETS.items() if isa.includes(other)]
    if wanted not in offered:
        raise Error(f"RAY_MSCHED_ISA is {wanted!r}. Unset it, or choose one of: {', '.join(offered)}.")
    return INSTRUCTION_SETS[wanted]


@functools.cache
def _processor() -> Processor:
    if sys.platform == "darwin":
        report = subprocess.run(["/usr/sbin/sysctl", "hw", "machdep.cpu"], capture_output=True, text=True)
        return read_macos(host_architecture(), report.stdout)
    return read_linux(host_architecture(), ROOT)


def read_linux(architecture: str, root: Path) -> Processor:
    info = _fields(read_text(root / "proc/cpuinfo").split("\n\n")[0])
    # Virtual machines give several generations one name, so the model's numbers are part of it.
    if architecture == "aarch64":
        model = f"arm {info.get('CPU implementer', '')} {info.get('CPU part', '')}"
    else:
        model = f"{info.get('model name', '')} {info.get('cpu family', 0)}.{info.get('model', 0)}"
    cpus = root / "sys/devices/system/cpu"
    caches = {}
    for cache in cpus.glob("cpu0/cache/index*"):
        level, kibibytes = read_text(cache / "level"), read_text(cache / "size").removesuffix("K")
        holds_data = read_text(cache / "type") != "Instruction"
        if holds_data and level in ("1", "2", "3") and kibibytes.isdecimal() and int(kibibytes):
            caches[f"l{level}_bytes"] = int(kibibytes) << 10
    core_of = {
        int(path.parts[-3].removeprefix("cpu")): read_text(path)
        for path in cpus.glob("cpu[0-9]*/topology/thread_siblings_list")
    }
    features = frozenset(info.get("Features" if architecture == "aarch64" else "flags", "").split())
    return Processor(model, best_instruction_set(architecture, features), caches, core_of, features)


def read_macos(architecture: str, sysctl: str) -> Processor:
    info = _fields(sysctl)
    listed = " ".join(info.get(f"machdep.cpu.{k}", "") for k in ("features", "leaf7_features", "extfeatures"))
    features = frozenset(_MACOS_FEATURES.get(word, word.replace(".", "_")) for word in listed.lower().split())

    def number(name: str) -> int:
        # Level 0 is the performance cores; the others would hold a statically divided loop back.
        return int(info.get(f"hw.perflevel0.{name}") or info.get(f"hw.{name}") or 0)

    sizes = {
        "l1_bytes": number("l1dcachesize"),
        "l2_bytes": number("l2cachesize"),
        "l3_bytes": number("l3cachesize") or number("l2cachesize"),
    }
    return Processor(
        info.get("machdep.cpu.brand_string", ""),
        best_instruction_set(architecture, features),
        {field: size for field, size in sizes.items() if size},
        {cpu: str(cpu % number("physicalcpu")) for cpu in range(int(info["hw.logicalcpu"]))},
    )


def _fields(text: str) -> dict[str, str]:
    pairs = (line.partition(":") for line in text.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}
