"""Which task gets the next trial."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Protocol

from ray_msched.search.strategy import BATCH_SIZE
from ray_msched.search.task import TaskStatus


class TaskScheduler(Protocol):
    def next_task(self, tasks: Sequence[TaskStatus]) -> TaskStatus:
        """One of `tasks`, which all can take a trial now."""


class RoundRobin:
    """Gives every task the same number of trials."""

    def next_task(self, tasks: Sequence[TaskStatus]) -> TaskStatus:
        return min(tasks, key=_issued)


class GradientBased:
    """After a batch for each, feeds the task whose weighted time is expected to fall most per trial.

    The expectation mixes the recent slope, over `window` batches and with weight `alpha`, with the
    hope that time is inversely proportional to trials.
    """

    def __init__(self, alpha: float = 0.2, window: int = 3) -> None:
        self.alpha, self.window = alpha, window

    def next_task(self, tasks: Sequence[TaskStatus]) -> TaskStatus:
        neediest = min(tasks, key=_issued)
        if _issued(neediest) < BATCH_SIZE:
            return neediest
        return max(tasks, key=lambda task: (self._gain(task), -_issued(task)))

    def _gain(self, task: TaskStatus) -> float:
        if task.best_seconds == math.inf:
            return 0.0
        span = self.window * BATCH_SIZE
        earlier = task.curve[-span - 1] if len(task.curve) > span else math.inf
        slope = (earlier - task.best_seconds) / span if earlier < math.inf else 0.0
        return task.weight * (self.alpha * slope + (1 - self.alpha) * task.best_seconds / _issued(task))


def _issued(task: TaskStatus) -> int:
    return task.trials + task.in_flight
