"""Evolutionary search: populations breed, the cost model ranks, and the best few are measured."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

import numpy as np

from ray_msched.errors import Error
from ray_msched.runtime import Measurement
from ray_msched.search.candidate import Candidate
from ray_msched.search.selection import RANDOM_SHARE, choose_batch
from ray_msched.search.strategy import BATCH_SIZE, Ledger, Proposal, SearchSetup, SearchStrategy
from ray_msched.search.workers.pool import WorkerLost
from ray_msched.search.workers.population import DESCENT, Generation, Order, Population, featurised

_ELITES = 8
_FIRST_ROUND = 3  # times the generations, where there is no schedule to start from
_BARREN_ROUNDS = 2  # with nothing to offer, before the space counts as exhausted
_LOSSES = 8  # in a row, before a population is taken to be killing its own process


@dataclass(eq=False)
class _Island:
    """The driver's view of one population."""

    population: Population
    members: list[Candidate] = field(default_factory=list)
    generations_left: int = 0
    ready: bool = False
    is_descending: bool = False
    taken_known: int = 0
    losses: int = 0


class Evolutionary(SearchStrategy):
    """Before each batch, breeds `generations` generations of `population` children.

    Both follow the budget unless given. The last `descent_share` of the budget goes to coordinate
    descent: the neighbours of the best schedule, in the model's order. About `random_share` of the other
    trials are random samples.
    """

    name = "evolutionary"
    proposes_first = True

    def __init__(
        self,
        *,
        population: int | None = None,
        generations: int | None = None,
        descent_share: float = 0.2,
        random_share: float = RANDOM_SHARE,
    ) -> None:
        counts_fit = all(n is None or (isinstance(n, int) and n > 0) for n in (population, generations))
        if not counts_fit or not (0 <= descent_share <= 1 and 0 <= random_share <= 1):
            raise Error(
                "Give population and generations of at least 1, and each share as a number from 0 to 1."
            )
        self.random_share = random_share
        self.population, self.generations, self.descent_share = population, generations, descent_share

    def pre_tuning(self, setup: SearchSetup) -> None:
        super().pre_tuning(setup)
        self._size = self.population or min(max(32 + setup.expected_trials // 4, 48), 128)
        self._generations = self.generations or 2
        self._rng = random.Random(self._seed())
        self._ledger = Ledger(setup)
        self._islands: list[_Island] = []
        self._elites: list[tuple[Candidate, float]] = []
        self._admit(setup.history)
        self._barren = self._batches = 0
        first = [
            *((sch, "default") for sch in setup.first),
            *((sch, "database") for sch in setup.transferred),
        ]
        self._first = featurised(setup.context, setup.extractor, first)

    def generate_measure_candidates(self) -> list[Candidate] | None:
        setup = self.setup
        first, self._first = self._ranked(self._first), []
        if first:
            return self._take(first, first)
        for island in self._islands:
            if island.ready and self._descending() and not island.is_descending:
                self._begin_round(island)
        if not any(island.ready for island in self._islands):
            if self._barren >= _BARREN_ROUNDS:
                return [] if self._ledger.awaited else None
            self._start_breeding()
        for island in self._islands:
            if island.ready:
                batch = self._harvest(island)
                self._barren = 0 if batch else self._barren + 1
                # Breeding ahead keeps the builders busy. Descent is quick, and needs the latest best.
                if not (setup.deterministic or self._descending() or self._barren >= _BARREN_ROUNDS):
                    self._begin_round(island)
                return batch or self.generate_measure_candidates()
        return []

    def notify_runner_results(self, candidates: Sequence[Proposal], results: Sequence[Measurement]) -> None:
        super().notify_runner_results(candidates, results)
        best = self._elites[:1]
        self._admit(
            (self._ledger.settle(candidate), result.seconds or math.inf)
            for candidate, result in zip(candidates, results, strict=True)
        )
        if self._elites[:1] != best:
            self._barren = 0

    def post_tuning(self) -> None:
        super().post_tuning()
        self._islands = []

    def _seed(self) -> int:
        return int(self.setup.context.rng.random() * 2**31)

    def _descending(self) -> bool:
        return bool(self._elites) and self.setup.progress() > 1 - self.descent_share

    def _admit(self, timed: Iterable[tuple[Candidate, float]]) -> None:
        working = [(candidate, seconds) for candidate, seconds in timed if seconds < math.inf]
        self._elites = sorted(self._elites + working, key=lambda elite: elite[1])[:_ELITES]

    def _start_breeding(self) -> None:
        """Wake an idle population or, if all are busy and there is room, add one."""
        setup = self.setup
        idle = [island for island in self._islands if not island.generations_left]
        room = 1 if setup.deterministic else setup.workers.population_limit()
        if not idle and len(self._islands) < room:
            idle = [_Island(setup.workers.population(setup.context.fork(self._seed()), setup.extractor))]
            self._islands += idle
        if idle:
            self._begin_round(idle[0])

    def _begin_round(self, island: _Island) -> None:
        island.ready, island.is_descending = False, self._descending()
        has_start = self._batches or self._elites or self.setup.first
        generations = self._generations * (1 if has_start else _FIRST_ROUND)
        island.generations_left = 1 if island.is_descending else generations
        self._order(island)

    def _order(self, island: _Island) -> None:
        del island.members[self._size // 2 :]
        order = Order(
            size=self._size,
            ranking=[member.fingerprint for member in island.members],
            elites=[elite for elite, _ in self._elites],
            taken=self._ledger.order[island.taken_known :],
            taken_from=island.taken_known,
            descend=island.is_descending,
        )
        self.setup.when_done(island.population.breed(order), functools.partial(self._receive, island))

    def _receive(self, island: _Island, future: Future[Generation]) -> None:
        if island not in self._islands:
            return
        try:
            generation = future.result()
        except WorkerLost as loss:
            island.losses += 1
            if island.losses == _LOSSES:
                advice = "Run with address='in-process' to see what a rule, mutator or postproc does."
                raise Error(
                    f"A population's process died {_LOSSES} times in a row: {loss}\n{advice}"
                ) from loss
            self._order(island)
            return
        context = self.setup.context
        context.tally.update(generation.tally)
        context.last_error = generation.last_error or context.last_error
        island.losses, island.taken_known = 0, generation.taken_known
        island.members += generation.children
        island.generations_left -= 1
        if island.generations_left:
            island.members = list(self._ranked(island.members))
            self._order(island)
        else:
            island.ready = True

    def _ranked(self, candidates: list[Candidate]) -> dict[Candidate, float]:
        """Those not yet taken, once each, scored by the model as it is now, best first."""
        taken = self._ledger.taken
        fresh = list(
            {each.fingerprint: each for each in candidates if each.fingerprint not in taken}.values()
        )
        if not fresh:
            return {}
        scores = self.setup.cost_model.predict([np.asarray(candidate.features) for candidate in fresh])
        return {fresh[place]: float(scores[place]) for place in np.argsort(-scores, kind="stable")}

    def _take(self, batch: Iterable[Candidate], scores: dict[Candidate, float]) -> list[Candidate]:
        return [replace(each, predicted=scores[each]) for each in batch if self._ledger.take(each)]

    def _batch_size(self) -> int:
        """A large cluster measures more of each generation, or breeding and scoring would hold it up."""
        populations = 1 if self.setup.deterministic else self.setup.workers.population_limit()
        return max(BATCH_SIZE, min(BATCH_SIZE * populations // 2, self._size // 2))

    def _harvest(self, island: _Island) -> list[Candidate]:
        island.ready = False
        ranked = self._ranked(island.members)
        neighbours = [member for member in ranked if member.origin == DESCENT]
        pool = neighbours or list(ranked)
        # Until the model has seen measurements, variety is worth more than its opinion.
        spread = 0.0 if neighbours else max(0.5 * 0.7**self._batches, 0.1)
        self._batches += 1
        places = choose_batch(pool, self._batch_size(), spread, self._rng, self.random_share)
        batch = self._take([pool[place] for place in places], ranked)
        taken = self._ledger.taken
        island.members = [each for each in ranked if each.origin != DESCENT and each.fingerprint not in taken]
        return batch
