"""What earlier runs know about a task."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field

from ray_msched.database import Database, Record
from ray_msched.database.record import Brief
from ray_msched.database.traces import schedule_of
from ray_msched.errors import Error
from ray_msched.runtime import device_lock
from ray_msched.search.candidate import Candidate
from ray_msched.search.task import Settings, Task
from ray_msched.search.workers.population import featurised
from ray_msched.space import FeatureExtractor

_BEST, _RECENT = 64, 192  # records replayed to warm the model; more would slow the start


@dataclass
class History:
    database: Database
    task: Task
    count: int = 0
    briefs: list[Brief] = field(default_factory=list)
    """Oldest first, without the failures of machines."""

    @property
    def best(self) -> list[Brief]:
        """Those that work, best first, each program once."""
        working = sorted(
            (each for each in self.briefs if each.standing), key=lambda b: (b.standing, b.seconds)
        )
        firsts = {each.program or each.id: each for each in reversed(working)}
        return [each for each in working if firsts[each.program or each.id] is each]

    def candidate(
        self, brief: Brief, extractor: FeatureExtractor | None = None
    ) -> tuple[Candidate, Record] | None:
        """None if this version refuses the trace."""
        record, context = self.database.record(brief.id), self.task.context
        try:
            with device_lock().shared():
                sch = schedule_of(record, context.dag)
                if extractor is None:
                    return Candidate.of(sch, "database"), record
                return featurised(context, extractor, [(sch, "database")])[0], record
        except Error:
            return None

    def timed(self, extractor: FeatureExtractor | None) -> list[tuple[Candidate, float]]:
        """The best and the most recent, with infinite seconds for a failure."""
        chosen = dict.fromkeys(self.best[:_BEST] + self.briefs[-_RECENT:])
        found = filter(None, (self.candidate(brief, extractor) for brief in chosen))
        return [(candidate, record.best_estimate or math.inf) for candidate, record in found]


class Histories:
    """Reads a workload's records once, however many arms ask in turn."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self._database, self._settings = database, settings
        self._by_arm: dict[tuple[str, str], dict[str | None, list[Brief]]] = {}

    def of(self, task: Task) -> History:
        if not self._settings.history:
            return History(self._database, task)
        key = task.context.dag.structural_hash, task.context.target.key
        if key not in self._by_arm:
            arms = self._by_arm[key] = defaultdict(list)
            selection = {"cache": self._settings.cache, "experiment": self._settings.experiment}
            for brief in self._database.briefs(*key, **selection):  # type: ignore[arg-type]
                for arm in {None, brief.arm}:  # a task without a label learns from all
                    arms[arm].append(brief)
        briefs = self._by_arm[key][task.arm]
        return History(
            self._database, task, len(briefs), [each for each in briefs if not each.blames_machine]
        )
