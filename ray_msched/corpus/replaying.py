"""One arm's searches of recorded spaces, with every time looked up. Nothing depends on the real clock."""

from __future__ import annotations

import importlib
import math
import statistics
import zlib
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from cost_models import CostModel
from ray_msched.corpus.recorded import RecordedSpace, Recording
from ray_msched.corpus.recorded_context import RecordedContext, RememberedFeatures
from ray_msched.database.record import Brief
from ray_msched.errors import Error
from ray_msched.runtime import Measurement
from ray_msched.search import LocalWorkers, SearchStrategy, Task, TaskScheduler, TaskStatus
from ray_msched.search.final import FINAL_ROUNDS, finalists_among
from ray_msched.search.learner import Learner, needs_torch
from ray_msched.search.proposer import Offer, Proposer
from ray_msched.search.strategy import BATCH_SIZE, SearchSetup
from ray_msched.search.workers.population import Breeder, Generation, Order, Population, featurised
from ray_msched.space import FeatureExtractor, Mutator, TuneContext

# Measuring gives the model a share of the driver's time. Here it learns whenever its lessons grow by a share.
_GROWTH = 0.25
_PATIENCE = 64  # answers of "wait" in a row, with nothing to wait for


@dataclass(frozen=True, kw_only=True)
class Replay:
    """An arm. The lists have an item for each space."""

    label: str
    seed: int
    cost_model: CostModel
    strategies: list[SearchStrategy]
    mutators: list[Sequence[Mutator] | None]
    weights: list[float]
    history: list[list[Brief]]
    scheduler: TaskScheduler
    trials: int | None
    """On each target."""
    trials_per_task: int | None
    patience: int | None
    seconds: float | None
    """Of simulated time."""


class Lookup(NamedTuple):
    """A trial."""

    recording: int
    seconds: float | None
    origin: str
    predicted: float | None
    elapsed: float
    search_seconds: float
    model_seconds: float


@dataclass
class Replayed:
    """One search. `confirmed` has the finalists' repeat timings, by their place in `lookups`."""

    status: TaskStatus
    strategy: str
    cost_model: str | None
    lookups: list[Lookup]
    confirmed: dict[int, float]


def replay(spaces: Sequence[RecordedSpace], arm: Replay) -> list[Replayed]:
    if needs_torch(arm.cost_model):
        importlib.import_module("torch")  # now, or the first arm would be charged for it
    learner = Learner(arm.cost_model)
    learner.extractor = RememberedFeatures(learner.extractor)
    searches = [_Search(space, number, arm, learner) for number, space in enumerate(spaces)]
    elapsed = 0.0
    for target in dict.fromkeys(space.target for space in spaces):
        sharing = {search.status: search for search in searches if search.status.target == target}
        pool = _Pool(arm, list(sharing), elapsed)
        for search in sharing.values():
            search.pool = pool
        while able := [status for status in sharing if status.ended is None and pool.progress(status) < 1]:
            choice = arm.scheduler.next_task(able)
            if choice not in sharing:
                name = type(arm.scheduler).__name__
                raise Error(
                    f"{name}.next_task returned {choice!r}. Return one of the tasks that it is given."
                )
            sharing[choice].step()
        elapsed = pool.elapsed
    return [search.finish() for search in searches]


class _Pool:
    """The budget that an arm's tasks on one target share, and the simulated clock."""

    def __init__(self, arm: Replay, tasks: list[TaskStatus], elapsed: float) -> None:
        self._arm, self._tasks, self.elapsed, self.spent = arm, tasks, elapsed, 0.0

    def progress(self, task: TaskStatus) -> float:
        arm = self._arm
        return max(
            task.trials / (arm.trials_per_task or math.inf),
            sum(each.trials for each in self._tasks) / arm.trials if arm.trials else 0.0,
            self.spent / (arm.seconds or math.inf),
        )

    def expected_trials(self, seconds_each: float) -> int:
        arm = self._arm
        shared = min(arm.trials or math.inf, (arm.seconds or math.inf) / seconds_each) / len(self._tasks)
        return int(min(arm.trials_per_task or math.inf, shared))


class _Search:
    pool: _Pool

    def __init__(self, space: RecordedSpace, number: int, arm: Replay, learner: Learner) -> None:
        self._space, self._learner, self._history = space, learner, arm.history[number]
        seed = f"{arm.seed} {len(self._history)} {space.dag.structural_hash}"
        self._context = RecordedContext(space, arm.mutators[number], zlib.crc32(seed.encode()))
        self._noise = Random(f"{seed} {arm.label}")
        self.status = TaskStatus(space.dag, space.target, arm.weights[number], arm.label)
        task = Task(
            context=self._context,
            strategy=arm.strategies[number],
            cost_model=arm.cost_model,
            patience=arm.patience,
        )
        self._learns, self._proposer = task.learns, Proposer(task, learner, self.status, self._train_if_due)
        self._lookups: list[Lookup] = []
        self._waits = 0
        for brief in self._history:
            self._proposer.programs.add(brief.program or "")
            self._proposer.count(brief.seconds)
        self._proposer.check_patience()

    def step(self) -> None:
        if not self._proposer.has_begun:
            self._begin()
        if (offer := self._proposer.next_offer()) is None:
            self._waits += 1
            if self._waits > _PATIENCE:
                self.status.stop("the strategy proposed nothing")
            return
        self._waits, number = 0, self._recording_of(offer)
        recording = self._space.recordings[number]
        if not self._proposer.accepts(offer, recording.program):
            return
        seconds = self._noise.choice(recording.timings) if recording.timings else None
        self._proposer.report(offer, Measurement(recording.status, seconds, recording.error))  # type: ignore[arg-type]
        self.pool.elapsed += _cost(recording)
        self.pool.spent += _cost(recording)
        candidate, costs = offer.candidate, self._proposer.take_costs()
        self._lookups.append(
            Lookup(number, seconds, candidate.origin, candidate.predicted, self.pool.elapsed, *costs)
        )

    def finish(self) -> Replayed:
        self._proposer.close()
        timed = sorted((each.seconds, place) for place, each in enumerate(self._lookups) if each.seconds)
        confirmed = {}
        for _, place in timed[: finalists_among([seconds for seconds, _ in timed], self.status.trials)]:
            timings = self._space.recordings[self._lookups[place].recording].timings
            confirmed[place] = statistics.median(self._noise.choices(timings, k=FINAL_ROUNDS))
        names = self._proposer.strategy_name, self._proposer.model_name
        return Replayed(self.status, *names, self._lookups, confirmed)

    def _begin(self) -> None:
        context, recordings, extractor = self._context, self._space.recordings, self._learner.extractor
        numbers = {each.program: number for number, each in enumerate(recordings)}
        known = [brief for brief in self._history if brief.program and brief.program in numbers]
        schedules = [(context.table.schedule(numbers[brief.program]), "database") for brief in known]
        times = [brief.seconds or math.inf for brief in known]
        self._proposer.begin(
            SearchSetup(
                context=context,
                cost_model=self._learner.model,
                extractor=extractor,
                expected_trials=self.pool.expected_trials(statistics.fmean(map(_cost, recordings))),
                progress=lambda: self.pool.progress(self.status),
                history=list(zip(featurised(context, extractor, schedules), times, strict=True)),
                deterministic=True,
                workers=_NO_WORKERS,
            )
        )

    def _recording_of(self, offer: Offer) -> int:
        table = self._context.table
        if offer.candidate.fingerprint in table.by_fingerprint:
            return table.by_fingerprint[offer.candidate.fingerprint]
        # The strategy made this one without the context, so it gets the nearest that was recorded.
        if (sch := self._context.realize(offer.candidate.trace)) is None:
            sch = table.schedule(self._context.rng.randrange(len(self._space.recordings)))
        return table.by_fingerprint[sch.fingerprint()]

    def _train_if_due(self) -> None:
        learner = self._learner
        if learner.waiting_lessons >= max(BATCH_SIZE, _GROWTH * learner.lessons_learned):
            learner.update()


def _cost(recording: Recording) -> float:
    return recording.build_seconds + recording.run_seconds


class _Here(LocalWorkers):
    """Breeds in the caller's thread, and looks for no compiler."""

    def __init__(self) -> None:
        self._nodes = []

    def population(self, context: TuneContext, extractor: FeatureExtractor) -> Population:
        return _Population(Breeder(context, extractor))


class _Population(NamedTuple):
    breeder: Breeder

    def breed(self, order: Order) -> Future[Generation]:
        future: Future[Generation] = Future()
        future.set_result(self.breeder.breed(order))
        return future


_NO_WORKERS = _Here()
