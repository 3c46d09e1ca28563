"""Watching a run."""

from __future__ import annotations

from typing import Protocol

from ray_msched.database import Record
from ray_msched.search.task import TaskStatus


class MeasureCallback(Protocol):
    def apply(self, task: TaskStatus, record: Record) -> None:
        """Called in the driver after each trial, once `record` is stored. `task.stop(...)` ends the task."""
