"""From a stored trace to the one schedule that it names."""

from __future__ import annotations

from ray_msched.database.record import Record
from ray_msched.errors import Error
from ray_msched.ir import ComputeDAG
from ray_msched.schedule import Schedule, Trace


def schedule_of(record: Record, dag: ComputeDAG) -> Schedule:
    """Replay alone would draw a missing decision at random, and give a schedule that was never timed."""
    trace, schedule = Trace.from_json(record.trace), Schedule(dag)
    if any(step.samples and at not in trace.decisions for at, step in enumerate(trace.instructions)):
        raise Error("its trace leaves a decision open, so it names no one schedule.")
    trace.apply_to_schedule(schedule)
    return schedule
