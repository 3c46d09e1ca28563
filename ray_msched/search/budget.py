"""Who may take another trial: the run's budget, each arm's, and the pace that keeps arms level."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ray_msched.search.dispatch import Dispatcher
from ray_msched.search.final import final_seconds
from ray_msched.search.strategy import BATCH_SIZE
from ray_msched.search.task import Settings
from ray_msched.search.trials import Trials

DEFAULT_TRIALS = 64

_TRIALS_PER_SLOT_SECOND = 3


class Budget:
    def __init__(self, everyone: Sequence[Trials], settings: Settings, dispatcher: Dispatcher) -> None:
        self._everyone, self._settings, self._dispatcher = everyone, settings, dispatcher
        self._arms: dict[object, list[Trials]] = defaultdict(list)  # on each target
        for trials in everyone:
            self._arms[trials.task.arm, trials.status.target].append(trials)
        self._arm_of = {trials: arm for arm in self._arms.values() for trials in arm}
        self._has_rivals = len({trials.task.arm for trials in everyone}) > 1
        self._trials = settings.trials
        is_open = any(t.task.trials is None and t.task.arm not in settings.arm_trials for t in everyone)
        if is_open and settings.trials is None and settings.seconds is None:
            self._trials = DEFAULT_TRIALS * len(everyone)

    def live(self) -> list[Trials]:
        """The tasks that may start another trial."""
        left = self.search_seconds_left()
        live: list[Trials] = []
        for arm in self._arms.values():
            able = [t for t in arm if t.wants_trials and self._has_time(t, left)]
            live += _within(self._settings.arm_trials.get(arm[0].task.arm), arm, able)
        live = _within(self._trials, self._everyone, live)
        return self._level(live) if self._has_rivals else live

    def furthest_behind(self, able: list[Trials]) -> list[Trials]:
        """Those of `able` whose arm has the next turn."""
        if not self._has_rivals:
            return able
        firsts = {id(self._arm_of[trials]): trials for trials in able}.values()
        arm = min(firsts, key=lambda trials: _issued(self._arm_of[trials])).task.arm
        return [trials for trials in able if trials.task.arm == arm]

    def search_seconds_left(self) -> float:
        if self._settings.seconds is None:
            return self._settings.seconds_left
        offers = self._dispatcher.offers
        finals = sum(final_seconds(t) / max(len(offers(t.status.target)), 1) for t in self._everyone)
        return self._settings.seconds_left - finals

    def expected_trials(self, trials: Trials, slots: int) -> int:
        limits = [limit // len(sharing) for limit, sharing in self._limits(trials)]
        if self._settings.seconds is not None:
            limits.append(int(self._settings.seconds * slots * _TRIALS_PER_SLOT_SECOND / len(self._everyone)))
        return min(limits)

    def progress(self, trials: Trials) -> float:
        shares = [0.0, *(_issued(sharing) / limit for limit, sharing in self._limits(trials))]
        if self._settings.seconds:
            shares.append(1 - self.search_seconds_left() / self._settings.seconds)
        return min(max(shares), 1.0)

    def _limits(self, trials: Trials) -> list[tuple[int, Sequence[Trials]]]:
        """Each limit that binds the task, with all the tasks that it binds."""
        limits = (
            (trials.task.trials, [trials]),
            (self._settings.arm_trials.get(trials.task.arm), self._arm_of[trials]),
            (self._trials, self._everyone),
        )
        return [(limit, sharing) for limit, sharing in limits if limit]

    def _has_time(self, trials: Trials, left: float) -> bool:
        status = trials.status
        if self._settings.seconds is None or left > self._dispatcher.seconds_to_finish(status.target):
            return True
        # Even the shortest budget should yield a kernel.
        return status.best_seconds == math.inf and not status.in_flight and status.trials < BATCH_SIZE

    def _level(self, live: list[Trials]) -> list[Trials]:
        """An arm that proposes quickly must not use the machine at another hour than its rivals."""
        issued = {key: _issued(arm) for key, arm in self._arms.items()}
        limits: dict[object, float] = defaultdict(lambda: math.inf)
        for trials in live:
            target = trials.status.target
            lead = max(BATCH_SIZE, 0 if self._settings.deterministic else self._dispatcher.room(target))
            limits[target] = min(limits[target], issued[trials.task.arm, target] + lead)
        return [t for t in live if issued[t.task.arm, t.status.target] < limits[t.status.target]]


def _within(limit: int | None, sharing: Sequence[Trials], able: list[Trials]) -> list[Trials]:
    if limit is None:
        return able
    spare = limit - _issued(sharing)
    if spare <= 0:
        return []
    untried = [trials for trials in able if not _issued([trials])]
    return untried if len(untried) >= spare else able  # a slow starter still gets its first trial


def _issued(some: Iterable[Trials]) -> int:
    return sum(trials.status.trials + trials.status.in_flight for trials in some)
