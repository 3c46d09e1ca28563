"""The Schedule: takes steps on a state, and records each in a trace."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from random import Random
from typing import Any, overload

from ray_msched.errors import IllegalStep
from ray_msched.ir.dag import ComputeDAG
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.tensor import Tensor
from ray_msched.schedule.instruction import (
    KINDS,
    Instruction,
    IntRef,
    LoopRef,
    Ref,
    StageRef,
    check_arguments,
)
from ray_msched.schedule.primitives.variants import first_state, strict_hash
from ray_msched.schedule.printing import format_loop_nest, summarise
from ray_msched.schedule.sampling import Decision, Draw
from ray_msched.schedule.state import Stage
from ray_msched.schedule.trace import Trace, checked_decision, frozen

Factors = Sequence[int] | None
_SEQUENCES = (list, tuple)


class Schedule:
    """How a ComputeDAG's loops run. No sequence of steps changes what it computes.

    A step that is refused raises IllegalStep and leaves the schedule as it was.
    """

    def __init__(self, dag: ComputeDAG, seed: int | Random = 0) -> None:
        self.dag = dag
        self.state = first_state(dag)
        self._rng = seed if isinstance(seed, Random) else Random(seed)
        self._instructions: list[Instruction] = []
        self._decisions: dict[int, Decision] = {}
        self._values: dict[int, Any] = {}
        self._next_ref = 0

    @property
    def trace(self) -> Trace:
        return Trace(tuple(self._instructions), dict(self._decisions))

    @property
    def step_count(self) -> int:
        return len(self._instructions)

    def copy(self) -> Schedule:
        """An independent schedule in the same state, on which this one's handles hold."""
        return _replayed(self.dag, self.trace, self._rng)

    def __reduce__(self) -> tuple[Any, ...]:
        return _replayed, (self.dag, self.trace, 0)

    def fingerprint(self) -> int:
        """Equal for schedules that differ only in loops of one iteration or in the route taken."""
        return int.from_bytes(hashlib.blake2b(repr(summarise(self.state)).encode(), digest_size=7).digest())

    def __str__(self) -> str:
        return format_loop_nest(self.state)

    @overload
    def get(self, ref: StageRef) -> Stage: ...
    @overload
    def get(self, ref: LoopRef) -> IterDomain: ...
    @overload
    def get(self, ref: IntRef) -> int: ...
    def get(self, ref: Ref) -> Any:
        """What a handle stands for now, to inspect. This records nothing."""
        return self._resolve((ref,))[0]

    def use_variant(self, dag: ComputeDAG | str, name: str, of: str | None = None) -> None:
        """Schedule a rewrite of the DAG in its place, as the first step. The caller vouches for it.

        A trace gives it as JSON, with the hash of the computation that it is a variant `of`.
        """
        text = dag if isinstance(dag, str) else json.dumps(dag.as_json(), separators=(",", ":"))
        self._step("use_variant", (), {"name": name, "of": of or strict_hash(self.dag), "dag": text})

    def get_stage(self, stage: Tensor | str | Stage | int) -> StageRef:
        """The stage that computes a tensor or has a name. The trace keeps its number, never the name."""
        if not isinstance(stage, int):
            stage = self.state.created.index(stage if isinstance(stage, Stage) else self._find(stage))
        return self._step("get_stage", (), {"stage": stage})

    def get_loops(self, stage: StageRef) -> list[LoopRef]:
        """The stage's own loops, outermost first."""
        return self._step("get_loops", (stage,))

    def split(self, loop: LoopRef, factors: Sequence[IntRef | int | None]) -> list[LoopRef]:
        """One loop per factor, outermost first. One may be None, and they need not divide the extent."""
        return self._step("split", (loop, frozen(factors)))

    def fuse(self, *loops: LoopRef) -> LoopRef:
        return self._step("fuse", loops)

    def reorder(self, *loops: LoopRef) -> None:
        """Put these loops, in this order, into the places that they hold between them."""
        self._step("reorder", loops)

    def parallel(self, loop: LoopRef) -> None:
        self._step("parallel", (loop,))

    def vectorize(self, loop: LoopRef) -> None:
        """Run the innermost loop on vectors. A reduction loop keeps one partial result per lane."""
        self._step("vectorize", (loop,))

    def unroll(self, loop: LoopRef) -> None:
        self._step("unroll", (loop,))

    def bind(self, loop: LoopRef, axis: str) -> None:
        """Run a loop on a GPU's "block"s, "thread"s or "vthread"s. Any number of loops may share an axis."""
        self._step("bind", (loop,), {"axis": axis})

    def pipeline(self, loop: LoopRef, depth: IntRef | int = 2) -> None:
        """Fill the shared stages under a loop `depth - 1` iterations ahead. Two is double buffering."""
        self._step("pipeline", (loop, frozen(depth)))

    def tensorize(self, loop: LoopRef) -> None:
        """Run a reduction loop of 16, and the unrolled loops inside it, on tensor cores."""
        self._step("tensorize", (loop,))

    def compute_at(self, stage: StageRef, loop: LoopRef) -> None:
        """In each iteration of a consumer's loop, compute only what is read there. Gives it new loops."""
        self._step("compute_at", (stage, loop))

    def reverse_compute_at(self, stage: StageRef, loop: LoopRef) -> None:
        """Compute an elementwise consumer tile by tile, as its producer's loop finishes each."""
        self._step("reverse_compute_at", (stage, loop))

    def compute_inline(self, stage: StageRef) -> None:
        self._step("compute_inline", (stage,))

    def reverse_compute_inline(self, stage: StageRef) -> None:
        """Fold an elementwise consumer into its producer. Its handle then stands for both."""
        self._step("reverse_compute_inline", (stage,))

    def slide(self, stage: StageRef) -> None:
        """A placed stage keeps its rows from one iteration to the next, and computes only new ones."""
        self._step("slide", (stage,))

    def cache_read(self, stage: StageRef, source: Tensor | str | int, scope: str = "stack") -> StageRef:
        """A new stage that copies one of the tensors that `stage` reads, for `stage` to read instead."""
        return self._step("cache_read", (stage,), {"source": self._source(stage, source), "scope": scope})

    def cache_unconverted(
        self, stage: StageRef, source: Tensor | str | int, scope: str = "stack"
    ) -> StageRef:
        """As `cache_read`, but a copy that every read widens stays in its narrow type."""
        return self._step(
            "cache_unconverted", (stage,), {"source": self._source(stage, source), "scope": scope}
        )

    def cache_edges(self, stage: StageRef, source: Tensor | str | int) -> StageRef:
        """A new stage that extends a tensor which `stage` reads clamped, reflected or wrapped."""
        return self._step("cache_edges", (stage,), {"source": self._source(stage, source)})

    def cache_write(self, stage: StageRef, scope: str = "register") -> StageRef:
        """Make `stage` write a new buffer, and return the new stage that copies it out."""
        return self._step("cache_write", (stage,), {"scope": scope})

    def set_scope(self, stage: StageRef, scope: str) -> None:
        """Choose the memory that a stage takes once it is placed under a loop."""
        self._step("set_scope", (stage,), {"scope": scope})

    def pad_storage(self, stage: StageRef, elements: IntRef | int) -> None:
        """Lengthen each row of a placed stage's buffer, so that rows start in different banks or sets."""
        self._step("pad_storage", (stage, frozen(elements)))

    def rewrite_layout(self, stage: StageRef) -> None:
        """Pack: store the stage in the order in which its consumer's loops read it. Gives it new loops."""
        self._step("rewrite_layout", (stage,))

    def cache_padding(self, stage: StageRef) -> StageRef:
        """A new stage for a `where(in range, X[index], constant)` that stands inside `stage`."""
        return self._step("cache_padding", (stage,))

    def skip_zeros(self, stage: StageRef) -> StageRef:
        """Make `sum(where(test, x, 0) * w)` skip the steps that fail the test. Returns the new sum."""
        return self._step("skip_zeros", (stage,))

    def skip_padding(self, stage: StageRef, dim: int) -> StageRef:
        """Make `sum(padded[index] * w)` skip the zeros along `dim` of `padded`. Returns the new sum."""
        return self._step("skip_padding", (stage,), {"dim": dim})

    def rfactor(self, loop: LoopRef) -> StageRef:
        """A new stage of partial results, with the reduction loop `loop` as its last spatial axis."""
        return self._step("rfactor", (loop,))

    def decompose_reduction(self, stage: StageRef, loop: LoopRef) -> None:
        """Initialise the stage in a nest of its own, just before `loop`."""
        self._step("decompose_reduction", (stage, loop))

    def annotate(self, stage: StageRef, value: IntRef | int | str, *, key: str) -> None:
        """Leave a note on a stage for a rule or a postproc. Only "prefetch" has an effect by itself."""
        self._step("annotate", (stage, frozen(value)), {"key": key})

    def enter_postproc(self) -> None:
        self._step("enter_postproc", ())

    def sample_categorical(
        self,
        candidates: Sequence[int] | Sequence[Sequence[int]],
        probs: Sequence[float] | None = None,
        decision: int | None = None,
    ) -> Any:
        """One of the candidates: a handle, or a list of handles when the candidates are tuples."""
        attrs = {"candidates": frozen(candidates), "probs": frozen(probs)}
        return self._step("sample_categorical", (), attrs, decision)

    def sample_perfect_tile(
        self, loop: LoopRef, n: int, max_innermost_factor: int | None = None, decision: Factors = None
    ) -> list[IntRef]:
        """`n` factors whose product is the extent."""
        attrs = {"n": n, "max_innermost_factor": max_innermost_factor}
        return self._step("sample_perfect_tile", (loop,), attrs, decision)

    def sample_partitioned_tile(
        self, loop: LoopRef, n: int, partition_pos: int, innerpart_factor: int, decision: Factors = None
    ) -> list[IntRef]:
        """A perfect tile in which `innerpart_factor` divides the product from `partition_pos` on."""
        attrs = {"n": n, "partition_pos": partition_pos, "innerpart_factor": innerpart_factor}
        return self._step("sample_partitioned_tile", (loop,), attrs, decision)

    def sample_tile(
        self, loop: LoopRef, n: int = 2, max_innermost_factor: int | None = None, decision: Factors = None
    ) -> list[IntRef]:
        """`n` factors that cover the extent in tiles of nearly equal size, whether or not they divide it."""
        attrs = {"n": n, "max_innermost_factor": max_innermost_factor}
        return self._step("sample_tile", (loop,), attrs, decision)

    def sample_order(self, loops: Sequence[LoopRef], decision: Factors = None) -> list[LoopRef]:
        """The loops in a random order, to pass to `reorder`."""
        return self._step("sample_order", (frozen(loops),), {}, decision)

    def sample_compute_location(self, stage: StageRef, decision: int | None = None) -> LoopRef:
        """A place to pass to `compute_at`: inline (-2), the root (-1), or a loop, by its depth."""
        return self._step("sample_compute_location", (stage,), {}, decision)

    def _source(self, stage: StageRef, source: Tensor | str | int) -> int:
        if isinstance(source, int):
            return source
        sources = self._stage(stage).definition.sources
        return _position_of(self.state.dag, source, sources, [tensor.name for tensor in sources])

    def _find(self, wanted: Tensor | str) -> Stage:
        stages = self.state.stages
        return stages[
            _position_of(self.state.dag, wanted, [s.tensor for s in stages], [s.name for s in stages])
        ]

    def _stage(self, ref: StageRef) -> Stage:
        check_arguments("get_loops", (ref,), {})
        return self.get(ref)

    def _step(
        self, name: str, inputs: tuple[Any, ...], attrs: Mapping[str, Any] = {}, decision: Any = None
    ) -> Any:
        check_arguments(name, inputs, attrs)
        step, values = Instruction(name, inputs, attrs), self._values
        result = self._run(step, None if decision is None else checked_decision(decision), repair=False)
        output = KINDS[name].output
        if output is None:
            return None
        is_list = type(result) in _SEQUENCES
        outputs = []
        for value in result if is_list else (result,):
            outputs.append(output(self._next_ref))
            values[self._next_ref] = value
            self._next_ref += 1
        step.outputs = tuple(outputs)
        return outputs if is_list else outputs[0]

    def _replay(self, trace: Trace, repair: bool) -> None:
        if self._instructions:
            raise IllegalStep("a trace replays on a new Schedule, and this one has taken steps already.")
        values, decisions = self._values, trace.decisions
        for position, step in enumerate(trace.instructions):
            result = self._run(step, decisions.get(position), repair)
            if result is None:
                continue
            results = result if type(result) in _SEQUENCES else (result,)
            if len(results) != len(step.outputs):
                raise IllegalStep(
                    f"{step.kind} gives {len(results)} results here, but the trace expects "
                    f"{len(step.outputs)}: it was recorded for another computation or other decisions."
                )
            for number, ref in enumerate(step.outputs):
                values[ref.number] = results[number]
        self._next_ref = max(values, default=-1) + 1

    def _run(self, step: Instruction, decision: Any, repair: bool) -> Any:
        """Carry out a step and, unless it is refused, record it."""
        kind, arguments = KINDS[step.kind], self._resolve(step.inputs)
        if step.kind == "use_variant" and self._instructions:
            raise IllegalStep("use_variant replaces every stage, so it must be a schedule's first step.")
        if kind.samples:
            draw = Draw(self._rng, decision, repair)
            result, self._decisions[len(self._instructions)] = kind.run(
                self.state, draw, *arguments, **step.attrs
            )
        else:
            result = kind.run(self.state, *arguments, **step.attrs)
        self._instructions.append(step)
        return result

    def _resolve(self, inputs: tuple[Any, ...]) -> list[Any]:
        resolved = []
        for value in inputs:
            if isinstance(value, Ref):
                if value.number not in self._values:
                    raise IllegalStep(f"{value} is a handle from another schedule.")
                value = self._values[value.number]
            elif type(value) is tuple:
                value = self._resolve(value)
            resolved.append(value)
        return resolved


def _replayed(dag: ComputeDAG, trace: Trace, seed: int | Random) -> Schedule:
    sch = Schedule(dag, seed)
    trace.apply_to_schedule(sch)
    return sch


def _position_of(dag: ComputeDAG, wanted: Tensor | str, tensors: Sequence[Tensor], names: list[str]) -> int:
    if isinstance(wanted, Tensor):
        tensor = dag.stage_of.get(wanted, wanted)
        if tensor in tensors:
            return tensors.index(tensor)
    elif names.count(wanted) == 1:
        return names.index(wanted)
    raise IllegalStep(f"{wanted!r} is not exactly one of: {', '.join(names) or 'nothing'}.")
