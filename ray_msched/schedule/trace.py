"""A schedule as data: its instructions, and the decisions of those that sample."""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ray_msched.errors import Error
from ray_msched.schedule.instruction import (
    KINDS,
    Instruction,
    Many,
    Ref,
    check_arguments,
    fits,
)
from ray_msched.schedule.sampling import Decision

if TYPE_CHECKING:
    from ray_msched.schedule.schedule import Schedule

TRACE_VERSION = 1


@dataclass(frozen=True, slots=True, eq=False)
class Trace:
    """Immutable. `decisions` is keyed by the position of the instruction."""

    instructions: tuple[Instruction, ...] = ()
    decisions: Mapping[int, Decision] = field(default_factory=dict)

    def apply_to_schedule(self, sch: Schedule, *, repair: bool = False) -> None:
        """Replay on a new schedule, drawing absent decisions. With `repair`, stale ones are made to fit."""
        sch._replay(self, repair)

    def with_decision(
        self, instruction: Instruction | int, decision: Decision | list[int], remove_postproc: bool = True
    ) -> Trace:
        """A copy with one decision replaced. Postproc steps follow from decisions, so they are dropped."""
        position = instruction if isinstance(instruction, int) else self._position(instruction)
        if not 0 <= position < len(self.instructions) or not self.instructions[position].samples:
            raise Error(f"instruction {position} takes no decision. These do: {list(self.decisions)}.")
        trace = self.remove_postproc() if remove_postproc else self
        return Trace(trace.instructions, {**trace.decisions, position: checked_decision(decision)})

    def _position(self, instruction: Instruction) -> int:
        if instruction not in self.instructions:
            raise Error(f"that {instruction.kind} instruction is not one of this trace's.")
        return self.instructions.index(instruction)

    @property
    def packed(self) -> bytes:
        """For another process of the same run. Nothing packed is ever stored."""
        return pickle.dumps(self)

    @property
    def variant(self) -> str | None:
        """The rewrites that it begins with."""
        return (
            self.instructions[0].attrs["name"]
            if self.instructions[:1] and self.instructions[0].kind == "use_variant"
            else None
        )

    def without_decisions(self) -> Trace:
        return Trace(self.instructions)

    def remove_postproc(self) -> Trace:
        for end, instruction in enumerate(self.instructions):
            if instruction.kind == "enter_postproc":
                return Trace(self.instructions[:end], {i: d for i, d in self.decisions.items() if i < end})
        return self

    def simplified(self) -> Trace:
        """Without the queries and samples whose results nothing uses."""
        used: set[Ref] = set()
        kept = []
        for position, instruction in reversed(list(enumerate(self.instructions))):
            is_pure = instruction.samples or instruction.kind.startswith("get_")
            if not is_pure or not used.isdisjoint(instruction.outputs):
                kept.append(position)
                used.update(_refs(instruction.inputs))
        kept.reverse()
        return Trace(
            tuple(self.instructions[position] for position in kept),
            {new: self.decisions[old] for new, old in enumerate(kept) if old in self.decisions},
        )

    def decision_topics(self) -> dict[int, str]:
        """What each decision is about: the annotation that it sets, or else the name of its sampler."""
        keys = {i.inputs[1]: i.attrs["key"] for i in self.instructions if i.kind == "annotate"}
        topics = {}
        for position in self.decisions:
            instruction = self.instructions[position]
            topic = instruction.kind.removeprefix("sample_")
            topics[position] = keys.get(instruction.outputs[0], topic) if topic == "categorical" else topic
        return topics

    def named_decisions(self) -> dict[str, Decision]:
        """Each decision as the value that it chose, under a name such as `tile_0` or `unroll_1`."""
        named: dict[str, Decision] = {}
        counts: Counter[str] = Counter()
        for position, topic in sorted(self.decision_topics().items()):
            decision, candidates = (
                self.decisions[position],
                self.instructions[position].attrs.get("candidates"),
            )
            named[f"{topic}_{counts[topic]}"] = candidates[decision] if candidates else decision
            counts[topic] += 1
        return named

    def as_python(self) -> str:
        """Statements that take the same steps on a Schedule named `sch`."""
        lines = []
        for position, instruction in enumerate(self.instructions):
            arguments = [repr(_listed(value)) for value in instruction.inputs]
            arguments += [f"{key}={_listed(value)!r}" for key, value in instruction.attrs.items()]
            if position in self.decisions:
                arguments.append(f"decision={_listed(self.decisions[position])!r}")
            names = ", ".join(map(repr, instruction.outputs))
            if len(instruction.outputs) == 1 and _returns_list(instruction):
                names = f"({names},)"
            lines.append(f"{names}{' = ' if names else ''}sch.{instruction.kind}({', '.join(arguments)})")
        return "\n".join(lines)

    def as_json(self) -> dict[str, Any]:
        """Plain data. In inputs a handle is written as its name, and text as `{"text": ...}`."""
        return {
            "version": TRACE_VERSION,
            "instructions": [
                [i.kind, _encode(i.inputs), {k: _listed(v) for k, v in i.attrs.items()}, _encode(i.outputs)]
                for i in self.instructions
            ],
            "decisions": [[position, _listed(d)] for position, d in sorted(self.decisions.items())],
        }

    @staticmethod
    def from_json(data: Any) -> Trace:
        """Check and read what `as_json` gave."""
        version = data.get("version") if isinstance(data, dict) else None
        if version != TRACE_VERSION:
            raise Error(
                f"this is not a trace of format {TRACE_VERSION} (its version is {version!r}). "
                "If a newer ray-msched wrote it, upgrade."
            )
        try:
            refs: dict[str, Ref] = {}
            instructions = tuple(_read_instruction(refs, *entry) for entry in data["instructions"])
            decisions = {position: checked_decision(decision) for position, decision in data["decisions"]}
            if not all(type(i) is int and i >= 0 and instructions[i].samples for i in decisions):
                raise ValueError("a decision belongs to no sampling instruction")
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise Error(f"this trace is damaged ({error!r}). Export it again from its source.") from error
        return Trace(instructions, decisions)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trace) and self.as_json() == other.as_json()

    def __hash__(self) -> int:
        return hash((len(self.instructions), frozenset(self.decisions.items())))

    def __str__(self) -> str:
        return self.as_python()


def frozen(value: Any) -> Any:
    """Lists as tuples, and NumPy's scalars as Python's, at every depth."""
    if isinstance(value, list | tuple | range):
        return tuple(frozen(item) for item in value)
    return value.item() if hasattr(value, "item") else value


def checked_decision(decision: Any) -> Decision:
    decision = frozen(decision)
    if not fits(decision, (int, Many(int))):
        raise Error(f"a decision is a whole number or a list of them, not {decision!r}.")
    return decision


def _returns_list(instruction: Instruction) -> bool:
    if instruction.kind == "sample_categorical":
        return isinstance(instruction.attrs["candidates"][0], tuple)
    return KINDS[instruction.kind].returns_list


def _refs(inputs: tuple[Any, ...]) -> Iterator[Ref]:
    for value in inputs:
        if isinstance(value, tuple):
            yield from _refs(value)
        elif isinstance(value, Ref):
            yield value


def _listed(value: Any) -> Any:
    return [_listed(item) for item in value] if isinstance(value, tuple) else value


def _encode(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_encode(item) for item in value]
    if isinstance(value, str):
        return {"text": value}
    return repr(value) if isinstance(value, Ref) else value


def _decode(value: Any, refs: dict[str, Ref]) -> Any:
    if isinstance(value, list):
        return tuple(_decode(item, refs) for item in value)
    if isinstance(value, dict):
        return value["text"]
    return refs[value] if isinstance(value, str) else value


def _read_instruction(
    refs: dict[str, Ref], kind: str, inputs: list[Any], attrs: dict[str, Any], outputs: list[str]
) -> Instruction:
    arguments = _decode(list(inputs), refs)
    attrs = {key: frozen(value) for key, value in attrs.items()}
    check_arguments(kind, arguments, attrs)
    output = KINDS[kind].output
    made = tuple(output(int(name[1:])) for name in outputs) if output else ()
    if list(map(repr, made)) != outputs or len(set(outputs) - refs.keys()) < len(outputs):
        raise ValueError(f"{kind} cannot have the outputs {outputs}")
    refs.update(zip(outputs, made, strict=True))
    return Instruction(kind, arguments, attrs, made)
