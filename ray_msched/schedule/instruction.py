"""One recorded step, the handles that it passes on, and the table of all kinds of step."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from ray_msched.errors import IllegalStep
from ray_msched.schedule import sampling
from ray_msched.schedule.primitives import (
    binding,
    loops,
    padding,
    placement,
    queries,
    reductions,
    storage,
    variants,
    windows,
    zeros,
)


@dataclass(slots=True, unsafe_hash=True)  # never changed; freezing would make each three times as dear
class Ref:
    """Stands for the output of an earlier step. It holds in every copy and replay of the schedule."""

    number: int
    prefix: ClassVar[str]

    def __repr__(self) -> str:
        return f"{self.prefix}{self.number}"


class StageRef(Ref):
    __slots__ = ()
    prefix = "s"


class LoopRef(Ref):
    __slots__ = ()
    prefix = "l"


class IntRef(Ref):
    __slots__ = ()
    prefix = "v"


@dataclass(frozen=True, slots=True)
class Many:
    """In a signature: a sequence of these types."""

    of: Any


class Kind(NamedTuple):
    """How a step runs and what it takes. Once released, neither changes: stored traces rely on both."""

    run: Callable[..., Any]
    inputs: tuple[Any, ...] = ()
    attrs: Mapping[str, Any] = {}
    output: type[Ref] | None = None
    returns_list: bool = False
    variadic: bool = False
    samples: bool = False


_NONE = type(None)
_TILE = {"n": int, "max_innermost_factor": (int, _NONE)}

KINDS: dict[str, Kind] = {
    "use_variant": Kind(variants.use_variant, (), {"name": str, "of": str, "dag": str}),
    "get_stage": Kind(queries.get_stage, (), {"stage": int}, StageRef),
    "get_loops": Kind(queries.get_loops, (StageRef,), {}, LoopRef, returns_list=True),
    "annotate": Kind(queries.annotate, (StageRef, (IntRef, int, str)), {"key": str}),
    "enter_postproc": Kind(queries.enter_postproc),
    "split": Kind(loops.split, (LoopRef, Many((IntRef, int, _NONE))), {}, LoopRef, returns_list=True),
    "fuse": Kind(loops.fuse, (LoopRef,), {}, LoopRef, variadic=True),
    "reorder": Kind(loops.reorder, (LoopRef,), variadic=True),
    "parallel": Kind(loops.parallel, (LoopRef,)),
    "vectorize": Kind(loops.vectorize, (LoopRef,)),
    "unroll": Kind(loops.unroll, (LoopRef,)),
    "bind": Kind(binding.bind, (LoopRef,), {"axis": str}),
    "pipeline": Kind(binding.pipeline, (LoopRef, (IntRef, int))),
    "tensorize": Kind(binding.tensorize, (LoopRef,)),
    "compute_at": Kind(placement.compute_at, (StageRef, LoopRef)),
    "reverse_compute_at": Kind(placement.reverse_compute_at, (StageRef, LoopRef)),
    "compute_inline": Kind(placement.compute_inline, (StageRef,)),
    "reverse_compute_inline": Kind(placement.reverse_compute_inline, (StageRef,)),
    "cache_read": Kind(storage.cache_read, (StageRef,), {"source": int, "scope": str}, StageRef),
    "cache_write": Kind(storage.cache_write, (StageRef,), {"scope": str}, StageRef),
    "set_scope": Kind(storage.set_scope, (StageRef,), {"scope": str}),
    "pad_storage": Kind(storage.pad_storage, (StageRef, (IntRef, int))),
    "rewrite_layout": Kind(storage.rewrite_layout, (StageRef,)),
    "slide": Kind(windows.slide, (StageRef,)),
    "cache_unconverted": Kind(
        storage.cache_unconverted, (StageRef,), {"source": int, "scope": str}, StageRef
    ),
    "cache_edges": Kind(padding.cache_edges, (StageRef,), {"source": int}, StageRef),
    "cache_padding": Kind(padding.cache_padding, (StageRef,), {}, StageRef),
    "skip_zeros": Kind(zeros.skip_zeros, (StageRef,), {}, StageRef),
    "skip_padding": Kind(zeros.skip_padding, (StageRef,), {"dim": int}, StageRef),
    "rfactor": Kind(reductions.rfactor, (LoopRef,), {}, StageRef),
    "decompose_reduction": Kind(reductions.decompose_reduction, (StageRef, LoopRef)),
    "sample_categorical": Kind(
        sampling.sample_categorical,
        (),
        {"candidates": Many((int, Many(int))), "probs": (Many((int, float)), _NONE)},
        IntRef,
        samples=True,
    ),
    "sample_perfect_tile": Kind(
        sampling.sample_perfect_tile, (LoopRef,), _TILE, IntRef, returns_list=True, samples=True
    ),
    "sample_partitioned_tile": Kind(
        sampling.sample_partitioned_tile,
        (LoopRef,),
        {"n": int, "partition_pos": int, "innerpart_factor": int},
        IntRef,
        returns_list=True,
        samples=True,
    ),
    "sample_tile": Kind(sampling.sample_tile, (LoopRef,), _TILE, IntRef, returns_list=True, samples=True),
    "sample_order": Kind(
        sampling.sample_order, (Many(LoopRef),), {}, LoopRef, returns_list=True, samples=True
    ),
    "sample_compute_location": Kind(sampling.sample_compute_location, (StageRef,), {}, LoopRef, samples=True),
}


@dataclass(slots=True, eq=False)
class Instruction:
    """`outputs = kind(*inputs, **attrs)`. Inputs may hold handles; attrs are plain data. Never changed."""

    kind: str
    inputs: tuple[Any, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    outputs: tuple[Ref, ...] = ()

    @property
    def samples(self) -> bool:
        return KINDS[self.kind].samples


def check_arguments(name: str, inputs: tuple[Any, ...], attrs: Mapping[str, Any]) -> None:
    kind = KINDS[name]
    expected = kind.inputs * len(inputs) if kind.variadic else kind.inputs
    if len(inputs) != len(expected) or attrs.keys() != kind.attrs.keys():
        raise IllegalStep(f"{name} takes {len(expected)} inputs and the attributes {list(kind.attrs)}.")
    for value, wanted in zip(inputs, expected, strict=True):
        if type(value) is not wanted and not fits(value, wanted):
            raise IllegalStep(f"{name} was given {value!r} where it takes {_describe(wanted)}.")
    for key, value in attrs.items():
        if type(value) is not kind.attrs[key] and not fits(value, kind.attrs[key]):
            raise IllegalStep(
                f"{name} was given {key}={value!r} where it takes {_describe(kind.attrs[key])}."
            )


def fits(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, tuple):
        return any(fits(value, option) for option in wanted)
    if isinstance(wanted, Many):
        return isinstance(value, tuple) and all(fits(item, wanted.of) for item in value)
    return type(value) is wanted


def _describe(wanted: Any) -> str:
    if isinstance(wanted, tuple):
        return " or ".join(map(_describe, wanted))
    if isinstance(wanted, Many):
        return f"a list of ({_describe(wanted.of)})"
    names = {StageRef: "a stage", LoopRef: "a loop", IntRef: "a sampled value", _NONE: "None"}
    return names.get(wanted, wanted.__name__)
