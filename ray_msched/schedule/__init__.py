"""Schedules: their state, the steps that change it, and traces of those steps."""

from ray_msched.errors import IllegalStep
from ray_msched.schedule.attach_map import AttachMap
from ray_msched.schedule.instruction import Instruction, IntRef, LoopRef, StageRef
from ray_msched.schedule.schedule import Schedule
from ray_msched.schedule.trace import Trace

__all__ = ["AttachMap", "IllegalStep", "Instruction", "IntRef", "LoopRef", "Schedule", "StageRef", "Trace"]
