"""Target names, as in `cpu:x86-64-v3,threads=8,model=amd-epyc-25.1` and `cuda:sm_90`."""

from __future__ import annotations

import re
from dataclasses import dataclass
from numbers import Integral

from ray_msched.errors import Error
from ray_msched.target.gpu_kinds import capability
from ray_msched.target.isa import checked_extensions, instruction_set

MAX_THREADS = 4096
_FORM = (
    "Write cpu or cuda for this machine; or cpu:ISA[,threads=N][,model=NAME], as in cpu:x86-64-v3,threads=4; "
    "or cuda:ARCHITECTURE[,model=NAME], as in cuda:sm_90."
)
_KEYS = {"cpu": ("isa", "threads", "model"), "cuda": ("isa", "model")}


@dataclass(frozen=True)
class Spec:
    """What a name states. None leaves a field open."""

    kind: str
    isa: str | None = None
    threads: int | None = None
    model: str | None = None
    extensions: tuple[str, ...] = ()


def parse_spec(text: str) -> Spec:
    if not isinstance(text, str):
        raise Error(f"A target is a name or a Target, not {text!r}. {_FORM}")
    kind, *parts = (part.strip() for part in re.split("[:,]", text.lower()))
    if kind not in _KEYS:
        raise Error(f"Unknown target {text!r}. {_FORM}")
    stated: dict[str, str] = {}
    for part in parts:
        key, value = (word.strip() for word in part.split("=", 1)) if "=" in part else ("isa", part)
        if key not in _KEYS[kind] or key in stated or not value:
            raise Error(f"Cannot read {part!r} in the target {text!r}. {_FORM}")
        stated[key] = value
    (isa, *extensions), threads, model = (
        stated.get("isa", "*").split("+"),
        stated.get("threads"),
        stated.get("model"),
    )
    if isa != "*":
        (instruction_set if kind == "cpu" else capability)(isa)
    return Spec(
        kind,
        None if isa == "*" else isa,
        None if threads is None else thread_count(int(threads) if threads.isdecimal() else threads),
        None if model is None else model_slug(model),
        checked_extensions(isa, extensions),
    )


def thread_count(value: object, what: str = "threads") -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= MAX_THREADS:
        raise Error(f"{what} must be a whole number from 1 to {MAX_THREADS}, not {value!r}.")
    return int(value)


def model_slug(model: str) -> str:
    """A processor's name as one word that needs no quotes in a shell."""
    plain = re.sub(r"\((r|tm)\)|\b(cpu|processor)\b", " ", model.lower())
    return "-".join(re.findall(r"[a-z0-9.]+", plain)) or "unknown"
