"""What earlier runs know about a task."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field

from ray_msched.database import Database, Record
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
    count: int = 0
    programs: set[str] = field(default_factory=set)
    trials: list[float | None] = field(default_factory=list)
    """The seconds of each, oldest first. A repeat timing is not a trial."""
    best: list[tuple[Candidate, Record]] = field(default_factory=list)
    timed: list[tuple[Candidate, float]] = field(default_factory=list)
    """The best and the most recent, with infinite seconds for a failure."""


def read_history(
    database: Database, task: Task, settings: Settings, extractor: FeatureExtractor | None
) -> History:
    dag, target, history = task.context.dag, task.context.target, History()
    cache, arm, experiment = settings.cache, task.arm, settings.experiment
    recent: deque[Record] = deque(maxlen=_RECENT)
    for record in database.records(dag, target, cache=cache, arm=arm, experiment=experiment):
        history.count += 1
        if record.blames_machine:
            continue
        recent.append(record)
        if record.trial:
            history.trials.append(record.seconds)
        if record.program:
            history.programs.add(record.program)
    best = database.top_k(dag, target, _BEST, cache=cache, arm=arm, experiment=experiment)
    best_ids = {record.id for record in best}
    for record in best + [record for record in recent if record.id not in best_ids]:
        try:
            with device_lock().shared():
                sch = schedule_of(record, dag)
                if extractor is None:
                    candidate = Candidate.of(sch, "database")
                else:
                    (candidate,) = featurised(task.context, extractor, [(sch, "database")])
        except Error:
            continue  # this version refuses the trace, so it can teach nothing
        history.timed.append((candidate, record.best_estimate or math.inf))
        if record.id in best_ids:
            history.best.append((candidate, record))
    return history
