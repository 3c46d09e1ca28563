"""The parts of a search space that a user can replace.

Any of them may also have `initialize(context)`. It is then copied for each TuneContext (by its own
`clone()` if it has one), and the copy is initialised before its first use.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from ray_msched.schedule import Schedule, StageRef, Trace

if TYPE_CHECKING:
    from ray_msched.ir.dag import ComputeDAG
    from ray_msched.space.candidate import MeasureCandidate
    from ray_msched.space.context import TuneContext

ScheduleFunction = Callable[[Schedule], Schedule | Sequence[Schedule] | None]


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
    def extract_from(self, context: TuneContext, candidates: Sequence[MeasureCandidate]) -> list[np.ndarray]:
        """One 2-D float32 array for each candidate."""


class UsesContext:
    """A base for parts that need the target or the random state."""

    context: TuneContext

    def initialize(self, context: TuneContext) -> None:
        self.context = context
