"""Where a plan's memory lies: in one block of weights, one of state, and one arena for all temporaries."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from typing import Any

from ray_msched.codegen.program import ALIGNMENT, Program
from ray_msched.pytorch.plan import Call, Memory, Plan, addresses_in


class Layout:
    """`programs` has one for each subgraph, by its hash. `initial` is the state that is not zero at first.

    `offsets` has each Memory that is stored, each call's `packing`, and its workspace by the step's number.
    """

    def __init__(
        self, plan: Plan, programs: Mapping[str, Program], initial: Collection[Memory], clock_bytes: int
    ) -> None:
        self._plan, self._programs = plan, programs
        self.offsets: dict[Hashable, int] = {}
        self.initial_bytes = self._lay_out({each: each.bytes for each in initial}, _padded(clock_bytes))
        """The weights begin with a copy of the state up to here."""
        zeros = {each: each.bytes for each in plan.memories("state") if each not in initial}
        self.state_bytes = self._lay_out(zeros, self.initial_bytes)
        self.weights_bytes = self._lay_out(self._stored_weights(), self.initial_bytes)
        self.arena_bytes = self._plan_arena()

    def _stored_weights(self) -> dict[Hashable, int]:
        """A weight that is only read in packed form is not stored as it was."""
        stored: dict[Hashable, int] = {}
        for step in self._plan.steps:
            read = addresses_in(step)
            if isinstance(step, Call):
                program = self._programs[step.dag.structural_hash]
                stored |= {packing(step): program.packed_bytes} if program.packed_bytes else {}
                read = [at for place, at in enumerate(read) if place not in program.packed_only]
            stored |= {at.memory: at.memory.bytes for at in read if at.memory.role == "weight"}
        return stored

    def _lay_out(self, sizes: Mapping[Any, int], start: int) -> int:
        for key, size in sizes.items():
            self.offsets[key], start = start, start + _padded(size)
        return start

    def _plan_arena(self) -> int:
        """First fit, so that the same few blocks are used again while they are in cache."""
        uses: list[dict[Hashable, int]] = []
        for number, step in enumerate(self._plan.steps):
            uses.append(
                {a.memory: a.memory.bytes for a in addresses_in(step) if a.memory.role == "temporary"}
            )
            if isinstance(step, Call):
                uses[-1][number] = self._programs[step.dag.structural_hash].workspace_bytes
        last = {key: number for number, used in enumerate(uses) for key in used}
        live: dict[Hashable, tuple[int, int]] = {}
        total = 0
        for number, used in enumerate(uses):
            live = {key: span for key, span in live.items() if last[key] >= number}
            for key, size in ((key, _padded(size)) for key, size in used.items() if key not in live):
                start = 0
                for begin, end in sorted(live.values()):
                    start = start if begin - start >= size else max(start, end)
                self.offsets[key], live[key], total = start, (start, start + size), max(total, start + size)
        return total


def packing(call: Call) -> Hashable:
    """Equal for calls that would pack the same."""
    given = zip(call.dag.inputs, call.arguments, strict=False)
    return call.dag.structural_hash, *(at for tensor, at in given if tensor.constant)


def _padded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
