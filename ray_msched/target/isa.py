"""The instruction sets that kernels are generated for."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ray_msched.errors import Error


@dataclass(frozen=True)
class InstructionSet:
    name: str
    architecture: str
    vector_bytes: int
    vector_registers: int
    has_fma: bool
    features: frozenset[str]
    """What `-march=name` lets the compiler use, spelled as in /proc/cpuinfo."""

    def includes(self, other: InstructionSet) -> bool:
        return self.architecture == other.architecture and self.features >= other.features


_V2 = frozenset({"cx16", "lahf_lm", "popcnt", "pni", "sse4_1", "sse4_2", "ssse3"})
_V3 = _V2 | {"abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave"}
_V4 = _V3 | {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}

# Within an architecture, each includes those before it.
INSTRUCTION_SETS = {
    isa.name: isa
    for isa in (
        InstructionSet("x86-64", "x86_64", 16, 16, False, frozenset()),
        InstructionSet("x86-64-v2", "x86_64", 16, 16, False, _V2),
        InstructionSet("x86-64-v3", "x86_64", 32, 16, True, _V3),
        InstructionSet("x86-64-v4", "x86_64", 64, 32, True, _V4),
        InstructionSet("armv8-a", "aarch64", 16, 32, True, frozenset()),
    )
}


@dataclass(frozen=True)
class Extension:
    """Instructions that only some processors of a set have. `feature` is their name in /proc/cpuinfo."""

    base: str
    feature: str
    macro: str


EXTENSIONS = {
    "avxvnni": Extension("x86-64-v3", "avx_vnni", "__AVXVNNI__"),
    "avx512vnni": Extension("x86-64-v4", "avx512_vnni", "__AVX512VNNI__"),
    "dotprod": Extension("armv8-a", "asimddp", "__ARM_FEATURE_DOTPROD"),
}


def extensions_of(isa: str, names: Iterable[str] = EXTENSIONS) -> tuple[str, ...]:
    """Those of the names that extend the set."""
    return tuple(name for name in EXTENSIONS if name in names and EXTENSIONS[name].base == isa)


def checked_extensions(isa: str, names: Iterable[str]) -> tuple[str, ...]:
    if unknown := set(names) - set(extensions_of(isa)):
        known = ", ".join(f"{each.base}+{name}" for name, each in EXTENSIONS.items())
        raise Error(f"{isa} has no extension {min(unknown)!r}. Choose one of: {known}.")
    return extensions_of(isa, names)


def instruction_set(name: str) -> InstructionSet:
    if name not in INSTRUCTION_SETS:
        raise Error(f"Unknown instruction set {name!r}. Choose one of: {', '.join(INSTRUCTION_SETS)}.")
    return INSTRUCTION_SETS[name]


def best_instruction_set(architecture: str, features: frozenset[str]) -> InstructionSet:
    for isa in reversed(INSTRUCTION_SETS.values()):
        if isa.architecture == architecture and isa.features <= features:
            return isa
    raise Error(f"This processor is {architecture}. Use an x86-64 or AArch64 machine.")
