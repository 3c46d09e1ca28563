"""The final: the best few are checked whole and timed again, interleaved, before one is named best.

The least of many noisy timings is a lucky one. Arms of one workload and target share a final.
"""

from __future__ import annotations

import functools
import statistics
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace

from ray_msched.database.record import NODE_FAILED
from ray_msched.runtime import Measurement
from ray_msched.search.trials import LEADERS, Leader, Services, Trials
from ray_msched.search.workers.pool import WorkerLost

_REACH = 1.15  # times the best: anything slower is not there by bad luck
FINAL_ROUNDS = 5  # each about as long as a first timing
_EDGE_ROUNDS = 3  # about what it takes to check a sized kernel at its edges
_LOSSES = 3


def final_seconds(trials: Trials) -> float:
    """About how long the task's final, and the audit of its winner, will take."""
    timed = [leader.job.timed.seconds for leader in trials.leaders if leader.job.timed]
    rounds = FINAL_ROUNDS + _EDGE_ROUNDS * bool(trials.status.dag.sizes)
    return statistics.median(timed or [0.0]) * (rounds * max(len(_finalists(trials)), 2) + 1)


def hold_finals(everyone: Sequence[Trials], services: Services) -> None:
    groups: dict[object, list[Trials]] = defaultdict(list)
    for trials in everyone:
        groups[trials.status.dag.structural_hash, trials.status.target].append(trials)
    waiting, dispatcher = [], services.dispatcher
    for group in groups.values():
        if all(trials.is_settled for trials in group):  # an earlier run held this final, and nothing is new
            for trials in group:
                trials.leaders.sort(key=lambda each: (each.record.confirmed_seconds is None, each.seconds))
        else:
            waiting.append(_Final(group, services))
    while waiting := [final for final in waiting if not final.is_over]:
        dispatcher.refresh()
        for final in waiting:
            final.start()
        services.events.handle(timeout=0.1 * (not dispatcher.is_idle))


class _Final:
    def __init__(self, group: list[Trials], services: Services) -> None:
        self._group, self._services = group, services
        self._is_running = False
        self._losses = 0

    @property
    def is_over(self) -> bool:
        has_node = self._services.dispatcher.offers(self._group[0].status.target)
        return not self._is_running and (not self._undecided() or not has_node or self._losses >= _LOSSES)

    def start(self) -> None:
        if self._is_running:
            return
        undecided = self._undecided()
        is_late = self._services.settings.seconds_left < 0.7 * sum(map(final_seconds, undecided))
        field = [(t, leader) for t in undecided for leader in _finalists(t, is_late)]
        jobs = [leader.job for _, leader in field]
        self._is_running = self._services.dispatcher.compare(jobs, functools.partial(self._finish, field))

    def _undecided(self) -> list[Trials]:
        return [t for t in self._group if t.leaders and not any(each.is_confirmed for each in t.leaders)]

    def _finish(self, field: list[tuple[Trials, Leader]], future: Future[list[Measurement]]) -> None:
        self._is_running = False
        try:
            results = future.result()
        except WorkerLost:
            self._losses += 1
            return
        if any(result.status == NODE_FAILED for result in results):
            self._losses += 1
            return
        confirmed = {}
        for (trials, leader), result in zip(field, results, strict=True):
            id = leader.record.id
            assert id is not None
            if result.seconds:
                confirmed[id] = result.seconds
                leader.record = replace(leader.record, confirmed_seconds=result.seconds)
                leader.is_confirmed = True
            else:
                self._services.database.reject(id, result.status, result.error)
                trials.leaders.remove(leader)
                trials.status.failed += not leader.is_earlier
                trials.first_error = trials.first_error or f"{result.status}: {result.error}"
        self._services.database.confirm(confirmed)
        for trials in self._group:
            trials.leaders.sort(key=lambda leader: (not leader.is_confirmed, leader.seconds))


def _finalists(trials: Trials, is_late: bool = False) -> list[Leader]:
    """The best few, and the best of earlier runs, whose time came from another day."""
    count = finalists_among([each.seconds for each in trials.leaders], trials.status.trials)
    close = trials.leaders[: min(count, 2) if is_late else count]
    new = [each for each in trials.leaders if not each.is_earlier][:1]
    earlier = [each for each in trials.leaders if each.is_earlier][:1]
    return list(dict.fromkeys(close + new + earlier))


def finalists_among(ranked_seconds: Sequence[float], trials: int) -> int:
    """How many of the fastest go to the final."""
    return sum(
        each <= _REACH * ranked_seconds[0] for each in ranked_seconds[: min(3 + trials // 32, LEADERS)]
    )
