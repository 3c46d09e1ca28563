"""Conditions that several primitives share. Each raises IllegalStep with the reason and the fix."""

from __future__ import annotations

from ray_msched.errors import IllegalStep
from ray_msched.ir.domain import IterDomain
from ray_msched.schedule.state import LoopKind, Stage, State


def require_live(stage: Stage, action: str) -> None:
    if stage.is_inlined:
        raise IllegalStep(f"cannot {action} {stage}: it has been inlined.")


def require_intermediate(state: State, stage: Stage, action: str) -> None:
    require_live(stage, action)
    if state.is_output(stage):
        raise IllegalStep(
            f"cannot {action} {stage}: it is an output, which must be written whole. Use cache_write first."
        )


def require_whole(stage: Stage, action: str) -> None:
    """Its buffer is still the whole tensor, in row-major order."""
    require_live(stage, action)
    if stage.storage is not None:
        raise IllegalStep(
            f"cannot {action} {stage}: its storage already follows a consumer's loops. "
            "Take this step before placing the stage or rewriting its layout."
        )


def require_plain_loops(stage: Stage, action: str) -> None:
    """Its loops can be made anew without losing any earlier step."""
    if stage.is_transformed:
        raise IllegalStep(
            f"cannot {action} {stage}: that replaces its loops, which have already been scheduled. "
            "Take this step first."
        )


def require_free_producers(state: State, stage: Stage, action: str) -> None:
    """Nothing has been sized for where and how the stage reads now."""
    for producer in state.producers(stage):
        if producer.storage is not None:
            raise IllegalStep(
                f"cannot {action} {stage}: its producer {producer} has been placed for its present loops. "
                "Schedule consumers before their producers."
            )


def require_no_guests(state: State, stage: Stage, action: str) -> None:
    for loop in stage.loops:
        if loop in state.attach_map:
            raise IllegalStep(
                f"cannot {action} {stage}: {state.attach_map.stages_at(loop)[0]} is computed under its "
                f"loop {loop}. Schedule consumers before their producers."
            )


def require_movable(state: State, stage: Stage, action: str) -> None:
    require_free_producers(state, stage, action)
    require_no_guests(state, stage, action)


def require_own_reduction(state: State, stage: Stage, action: str) -> None:
    """Threads do not share its reduction, which would fix the order of its loops."""
    for loop in stage.loops if state.kinds else ():
        if loop.is_reduction and state.kinds.get(loop) is LoopKind.THREAD:
            raise IllegalStep(f"cannot {action} {stage}: it reduces across {loop}. Bind that loop last.")


def require_unordered(stage: Stage, action: str) -> None:
    if stage.definition.is_sequential:
        raise IllegalStep(f"cannot {action} {stage}: a scan or a scatter reads what it has written itself.")


def require_independent(loop: IterDomain, action: str) -> None:
    if loop.is_ordered:
        raise IllegalStep(
            f"cannot {action} {loop}: each step of a scan needs the one before. Choose another loop."
        )
