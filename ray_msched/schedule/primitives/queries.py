"""Steps that name stages and loops, or leave a note for a later step."""

from __future__ import annotations

from ray_msched.errors import IllegalStep
from ray_msched.ir.domain import IterDomain
from ray_msched.schedule.primitives import checks
from ray_msched.schedule.state import Stage, State


def get_stage(state: State, *, stage: int) -> Stage:
    if not 0 <= stage < len(state.created):
        raise IllegalStep(f"there is no stage {stage}: this schedule has {state.created}.")
    return state.created[stage]


def get_loops(state: State, stage: Stage) -> list[IterDomain]:
    checks.require_live(stage, "list the loops of")
    return list(stage.loops)


def annotate(state: State, stage: Stage, value: int | str, *, key: str) -> None:
    stage.annotations[key] = value


def enter_postproc(state: State) -> None:
    """Only marks the place in the trace."""
