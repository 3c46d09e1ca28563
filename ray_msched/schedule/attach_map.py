"""Which stages are computed under which loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ray_msched.ir.domain import IterDomain

if TYPE_CHECKING:
    from ray_msched.schedule.state import Stage


class AttachMap:
    """Two inverse maps: stage to loop, and loop to stages.

    Both are keyed by identity, so inserting a stage or splitting another loop renumbers nothing.
    """

    __slots__ = ("_loops", "_stages")

    def __init__(self) -> None:
        self._loops: dict[Stage, IterDomain] = {}
        self._stages: dict[IterDomain, list[Stage]] = {}

    def loop_of(self, stage: Stage) -> IterDomain | None:
        """The loop that a stage is computed under; None for a stage at the root."""
        return self._loops.get(stage)

    def stages_at(self, loop: IterDomain) -> Sequence[Stage]:
        return self._stages.get(loop, ())

    def __contains__(self, loop: IterDomain) -> bool:
        return loop in self._stages

    def attach(self, stage: Stage, loop: IterDomain | None) -> None:
        """Replace the stage's entry; None moves it to the root."""
        previous = self._loops.pop(stage, None)
        if previous is not None:
            self._stages[previous].remove(stage)
            if not self._stages[previous]:
                del self._stages[previous]
        if loop is not None:
            self._loops[stage] = loop
            self._stages.setdefault(loop, []).append(stage)

    def move(self, old: IterDomain, new: IterDomain) -> None:
        """Carry the stages under a loop over to the loop that replaces it."""
        for stage in list(self.stages_at(old)):
            self.attach(stage, new)
