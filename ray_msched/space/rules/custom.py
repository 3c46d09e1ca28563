"""A user's own function for particular stages."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from ray_msched.errors import Error
from ray_msched.schedule import Schedule, StageRef
from ray_msched.space import notes

CustomRule = Callable[[Schedule, StageRef], Sequence[Schedule] | None]


class ApplyCustomRule:
    """Calls the function that a stage's `schedule_rule` annotation names, or else its own name does.

    A function may edit the schedule in place and return None.
    """

    def __init__(self, functions: Mapping[str, CustomRule] | None = None) -> None:
        self.functions = dict(functions or {})

    def apply(self, sch: Schedule, stage: StageRef) -> Sequence[Schedule]:
        wanted = sch.get(stage).annotations.get(notes.CUSTOM_RULE)
        if wanted is not None and wanted not in self.functions:
            raise Error(
                f"there is no custom rule {wanted!r}. Pass ApplyCustomRule({{{wanted!r}: function}})."
            )
        function = self.functions.get(str(wanted or sch.get(stage).name))
        forks = function(sch, stage) if function else None
        return [sch] if forks is None else forks
