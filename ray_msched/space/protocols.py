"""The parts of a search space that a user can replace.

Any of them may also have `initialize(context)`. It is then copied for each TuneContext (by its own
`clone()` if it has one), and the copy is initialised before its first use.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from random import Random
from typing import Protocol, TypeVar

import numpy as np

from ray_msched.ir.dag import ComputeDAG
from ray_msched.schedule import Schedule, StageRef, Trace
from ray_msched.schedule.sampling import Decision
from ray_msched.space.candidate import MeasureCandidate
from ray_msched.space.variants import Variant
from ray_msched.target import Target

_Part = TypeVar("_Part")

ScheduleFunction = Callable[[Schedule], Schedule | Sequence[Schedule] | None]


class PartContext(Protocol):
    """What a part may rely on in the TuneContext that it is given."""

    dag: ComputeDAG
    target: Target
    rng: Random
    """The only source of randomness, so that a seed repeats a search."""

    def nearby(self, trace: Trace, position: int) -> list[Decision]:
        """The values that lie one step from that decision of the trace."""


class GeneratorContext(PartContext, Protocol):
    """A space generator also runs other parts, and reports what they did."""

    rules: list[ScheduleRule]
    tally: Counter[tuple[str, str]]

    def variants(self) -> list[Variant]: ...

    def adopt(self, part: _Part, method: str) -> _Part: ...

    def note_failure(self, name: str, error: Exception) -> None: ...


class SpaceGenerator(Protocol):
    def generate_design_space(self, dag: ComputeDAG) -> Sequence[Schedule]:
        """Schedules whose traces, with their decisions drawn again, are the candidates."""


class ScheduleRule(Protocol):
    def apply(self, sch: Schedule, stage: StageRef) -> Sequence[Schedule]:
        """`[sch]`, edited or not; several schedules, made with `sch.copy()`, fork the space."""


class Mutator(Protocol):
    """It is picked in proportion to its `weight` attribute, which is 1 if it has none."""

    def apply(self, trace: Trace) -> Trace | None:
        """A changed trace, or None if there is nothing here to change."""


class Postproc(Protocol):
    def apply(self, sch: Schedule) -> bool:
        """Finish a candidate in place; False rejects it."""


class FeatureExtractor(Protocol):
    def extract_from(self, context: PartContext, candidates: Sequence[MeasureCandidate]) -> list[np.ndarray]:
        """One 2-D float32 array for each candidate."""


class UsesContext:
    """A base for parts that need the target or the random state."""

    context: PartContext

    def initialize(self, context: PartContext) -> None:
        self.context = context
