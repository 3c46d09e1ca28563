"""A recorded space as strategies and mutators see it: a TuneContext from which no step leads out."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Sequence
from random import Random
from typing import Any

import numpy as np

from ray_msched.corpus.recorded import RecordedSpace
from ray_msched.errors import Error, IllegalStep
from ray_msched.schedule import Instruction, Schedule, Trace
from ray_msched.schedule.sampling import Decision
from ray_msched.space import FeatureExtractor, MeasureCandidate, Mutator, PerStoreFeature, TuneContext
from ray_msched.space.parameters import Grid, value_of
from ray_msched.space.protocols import PartContext


class RecordedContext(TuneContext):
    """A decision that was not recorded is repaired to the nearest one that was."""

    def __init__(
        self, space: RecordedSpace, mutators: Sequence[Mutator] | None = None, seed: int = 0
    ) -> None:
        self.table = _table_of(space)
        super().__init__(
            space.dag, space.target, rules=[], mutators=mutators, postprocs=[], rewrites=[], seed=seed
        )

    def fork(self, seed: int) -> RecordedContext:
        return RecordedContext(self.table.space, self._given["mutators"], seed)

    def generate(self) -> list[Trace]:
        return self.table.space.design_spaces

    def grid(self) -> Grid:
        return self.table.space.grid

    def nearby(self, trace: Trace, position: int) -> list[Decision]:
        axis = self.table.axes[self.table.design_space_of(trace)][position]
        return axis.others[axis.place_of(trace.decisions[position])]

    def sample(self, spaces: Sequence[Trace] | None = None) -> Schedule | None:
        return self.realize(self.rng.choice(spaces or self.design_spaces()).without_decisions())

    def realize(self, trace: Trace) -> Schedule | None:
        try:
            return self.table.schedule_at(trace, self.rng)
        except IllegalStep as error:
            self.note_failure("replay", error)
            return None


class RememberedFeatures:
    """An extractor that works out each recorded schedule's features once."""

    def __init__(self, extractor: FeatureExtractor) -> None:
        self._extractor = extractor
        self._key = (
            PerStoreFeature if type(extractor) is PerStoreFeature else self
        )  # ours is the same in all arms

    def extract_from(self, context: PartContext, candidates: Sequence[MeasureCandidate]) -> list[np.ndarray]:
        found = []
        for candidate in candidates:
            known = candidate.sch.features if isinstance(candidate.sch, _Recorded) else {}
            if self._key not in known:
                (known[self._key],) = self._extractor.extract_from(context, [candidate])
            found.append(known[self._key])
        return found


class _Axis:
    """One decision's recorded values."""

    def __init__(self, step: Instruction, values: list[Decision]) -> None:
        self._step, self.values = step, values
        self._places = {value: place for place, value in enumerate(values)}
        self.others = [[each for each in values if each != value] for value in values]

    def place_of(self, decision: Decision) -> int:
        if decision not in self._places:
            distances = [self._distance(decision, value) for value in self.values]
            self._places[decision] = distances.index(min(distances))
        return self._places[decision]

    def _distance(self, given: Decision, recorded: Decision) -> float:
        if (candidates := self._step.attrs.get("candidates")) and given not in range(len(candidates)):
            raise IllegalStep(f"sample_categorical has no candidate number {given}.")
        ours, theirs = (np.ravel(value_of(self._step, each)) for each in (given, recorded))
        if ours.shape != theirs.shape:
            return math.inf
        return float(
            np.abs(np.arcsinh(ours) - np.arcsinh(theirs)).sum()
        )  # like a logarithm, but 0 and -1 occur


class _PackedOnce(Trace):
    @functools.cached_property
    def packed(self) -> bytes:
        return Trace(self.instructions, self.decisions).packed


class _Recorded(Schedule):
    """Shared by every arm, so it takes no more steps."""

    def __init__(self, space: RecordedSpace, number: int) -> None:
        super().__init__(space.dag)
        stored = Trace.from_json(json.loads(space.recordings[number].trace))
        stored.apply_to_schedule(self)
        self._trace, self._fingerprint = (
            _PackedOnce(stored.instructions, stored.decisions),
            super().fingerprint(),
        )
        self.features: dict[object, np.ndarray] = {}

    @property
    def trace(self) -> Trace:
        return self._trace

    def fingerprint(self) -> int:
        return self._fingerprint

    def _step(self, name: str, *arguments: Any, **options: Any) -> Any:
        raise Error(f"A recorded schedule takes no further step, such as {name}. Take it on sch.copy().")


class _Table:
    """From any trace of the space's design spaces to a recording."""

    def __init__(self, space: RecordedSpace) -> None:
        self.space = space
        self.axes = [
            {at: _Axis(trace.instructions[at], values) for at, values in grid.items()}
            for trace, grid in zip(space.design_spaces, space.grid, strict=True)
        ]
        sizes = [math.prod(map(len, grid.values())) for grid in space.grid]
        self._starts = [sum(sizes[:number]) for number in range(len(sizes))]
        self._at_point = {
            point: number for number, each in enumerate(space.recordings) for point in each.points
        }
        self._by_steps = {_steps(trace): number for number, trace in enumerate(space.design_spaces)}
        self._by_first: dict[Instruction | None, tuple[tuple[Instruction, ...], int]] = {}
        self._schedules: dict[int, _Recorded] = {}
        self.by_fingerprint: dict[int, int] = {}

    def design_space_of(self, trace: Trace) -> int:
        # Instructions compare by identity, and a mutant keeps those of its parent.
        first = trace.instructions[0] if trace.instructions else None
        steps, number = self._by_first.get(first, ((), -1))
        if number < 0 or trace.instructions[: len(steps)] != steps:
            steps = trace.remove_postproc().instructions
            if (number := self._by_steps.get(_steps(Trace(steps)), -1)) < 0:
                raise IllegalStep("its instructions are those of no recorded design space.")
            if len(self._by_first) > 4 * len(self.space.recordings):
                self._by_first.clear()
            self._by_first[first] = steps, number
        return number

    def schedule_at(self, trace: Trace, rng: Random) -> Schedule | None:
        """Absent decisions are drawn. None where a postproc rejected the point."""
        design_space, point, decisions = self.design_space_of(trace), 0, trace.decisions
        for at, axis in self.axes[design_space].items():
            count = len(axis.values)
            if count > 1:
                point = point * count + (
                    axis.place_of(decisions[at]) if at in decisions else int(rng.random() * count)
                )
        number = self._at_point.get(self._starts[design_space] + point)
        return None if number is None else self.schedule(number)

    def schedule(self, number: int) -> Schedule:
        if number not in self._schedules:
            sch = self._schedules[number] = _Recorded(self.space, number)
            self.by_fingerprint[sch.fingerprint()] = number
        return self._schedules[number]


_table_of = functools.lru_cache(64)(_Table)


def _steps(trace: Trace) -> str:
    return json.dumps(trace.as_json()["instructions"])
