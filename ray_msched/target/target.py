"""The description of a device that schedules are shaped for and records are keyed by."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from ray_msched.errors import Error
from ray_msched.target.gpu_kinds import capability
from ray_msched.target.isa import INSTRUCTION_SETS, extensions_of, instruction_set
from ray_msched.target.spec import model_slug, parse_spec, thread_count

FORMAT = 2  # adds extensions. A target that has none is still written as 1.


@dataclass(frozen=True)
class Target:
    """A kind of processor and how many of its threads a kernel may use.

    `l1_bytes` (data) and `l2_bytes` are what one core reaches; `l3_bytes` is shared. `extensions`, such as
    dot-product instructions, follow from the model, and so are no part of the name or the key.
    """

    kind: str = "cpu"
    isa: str = "x86-64"
    model: str = "generic"
    threads: int = 1
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    l3_bytes: int = 8 << 20
    extensions: tuple[str, ...] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        self._check_kind()
        object.__setattr__(self, "threads", thread_count(self.threads))
        object.__setattr__(self, "model", model_slug(self.model))
        object.__setattr__(self, "extensions", extensions_of(self.isa, self.extensions))
        if not all(type(size) is int and size > 0 for size in (self.l1_bytes, self.l2_bytes, self.l3_bytes)):
            raise Error("A target's cache sizes must be positive whole numbers of bytes.")

    def _check_kind(self) -> None:
        if self.kind != "cpu":
            raise Error(f"A Target is a cpu, not {self.kind!r}. For a GPU, use a name such as cuda:sm_90.")
        instruction_set(self.isa)

    @property
    def architecture(self) -> str:
        return INSTRUCTION_SETS[self.isa].architecture

    @property
    def vector_bytes(self) -> int:
        return INSTRUCTION_SETS[self.isa].vector_bytes

    @property
    def vector_registers(self) -> int:
        return INSTRUCTION_SETS[self.isa].vector_registers

    @property
    def has_fma(self) -> bool:
        return INSTRUCTION_SETS[self.isa].has_fma

    @property
    def name(self) -> str:
        """Can be pasted wherever a target is asked for."""
        return f"{self.kind}:{self.isa},threads={self.threads},model={self.model}"

    @property
    def key(self) -> str:
        """Times compare only between targets of one key."""
        return self.name

    def __str__(self) -> str:
        return self.name

    def matches(self, spec: str | Target) -> bool:
        """Whether this target agrees with all that `spec` states; `cpu` and `cpu:*` state only the kind."""
        stated = parse_spec(spec.name if isinstance(spec, Target) else spec)
        return (
            stated.kind == self.kind
            and stated.isa in (None, self.isa)
            and stated.threads in (None, self.threads)
            and stated.model in (None, self.model)
            and set(stated.extensions) <= set(self.extensions)
        )

    def as_json(self) -> dict[str, Any]:
        plain = {key: value for key, value in asdict(self).items() if key != "extensions"}
        return {"format": 1, **plain} | (
            {"format": FORMAT, "extensions": "+".join(self.extensions)} if self.extensions else {}
        )

    @classmethod
    def from_json(cls, obj: Any) -> Target:
        if not isinstance(obj, dict) or obj.get("format") not in (1, FORMAT):
            raise Error(f"This is not a target of format 1 or {FORMAT}. If it is newer, upgrade ray-msched.")
        kind = GpuTarget if obj.get("kind") == "cuda" else Target
        expected = kind().as_json() | ({"extensions": ""} if obj["format"] > 1 else {})
        if {key: type(value) for key, value in obj.items()} != {k: type(v) for k, v in expected.items()}:
            raise Error(f"A stored target is damaged: {obj!r} should have the form of {expected!r}.")
        fields: dict[str, Any] = {key: value for key, value in obj.items() if key != "format"}
        if "extensions" in fields:
            fields["extensions"] = fields["extensions"].split("+")
        return kind(**fields)


@dataclass(frozen=True)
class GpuTarget(Target):
    """A model of NVIDIA GPU. `isa` is its architecture, and `l2_bytes` is the whole device's.

    `shared_bytes` is the most that one block may have, and `resident_threads` fill one multiprocessor.
    """

    kind: str = "cuda"
    isa: str = "sm_90"
    l2_bytes: int = 50 << 20
    multiprocessors: int = 132
    shared_bytes: int = 227 << 10
    resident_threads: int = 2048

    def _check_kind(self) -> None:
        capability(self.isa)
        if self.kind != "cuda" or min(self.multiprocessors, self.shared_bytes, self.resident_threads) < 1:
            raise Error("A GpuTarget's kind is cuda, and its limits are positive whole numbers.")

    @property
    def architecture(self) -> str:
        return "cuda"

    @property
    def vector_bytes(self) -> int:
        return 16

    @property
    def vector_registers(self) -> int:
        return 255

    @property
    def has_fma(self) -> bool:
        return True

    @property
    def has_tensor_cores(self) -> bool:
        """Whether it has mma.m16n8k16, ldmatrix and cp.async, which came together."""
        return capability(self.isa) >= 80

    @property
    def name(self) -> str:
        return f"cuda:{self.isa},model={self.model}"
