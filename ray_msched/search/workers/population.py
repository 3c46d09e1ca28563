"""Breeding: everything in an evolutionary search that needs no cost model."""

from __future__ import annotations

import itertools
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from ray_msched.errors import Error
from ray_msched.runtime import device_lock
from ray_msched.schedule import Schedule, Trace
from ray_msched.search.candidate import Candidate
from ray_msched.space import FeatureExtractor, MeasureCandidate, TuneContext

DESCENT = "descent"

_FRESH_SHARE = 0.2  # of a generation is sampled, not mutated
_ELITE_SHARE = 0.5  # of the parents have been measured; the others are only predicted to be fast
_ATTEMPTS_PER_CHILD = 3
_SLICE = 16  # attempts between chances for a waiting timer to take the device


@dataclass(frozen=True, kw_only=True)
class Order:
    """What to breed next."""

    size: int
    ranking: Sequence[int] = ()
    """Fingerprints of the members that survive, best first."""
    elites: Sequence[Candidate] = ()
    """The fastest measured so far, best first."""
    taken: Sequence[int] = ()
    """Fingerprints that must not be offered again: the search's list of them, from `taken_from` on."""
    taken_from: int = 0
    descend: bool = False
    """Offer the elites' neighbours, while there are any."""


@dataclass(frozen=True)
class Generation:
    children: list[Candidate]
    taken_known: int
    """How much of the list of taken fingerprints the population has; one that was restarted has none."""
    tally: Counter[tuple[str, str]]
    last_error: str | None
    seconds: float = 0.0
    """Of the processor's time."""


class Population(Protocol):
    """A `Breeder`, wherever it lives. The future raises `WorkerLost` if that place is gone."""

    def breed(self, order: Order) -> Future[Generation]: ...


class Breeder:
    """Samples, mutates, replays, postprocesses and featurises, and keeps its members between orders."""

    def __init__(self, context: TuneContext, extractor: FeatureExtractor) -> None:
        self._context = context
        self._extractor = extractor
        self._members: dict[int, Trace] = {}
        self._taken: set[int] = set()
        self._taken_known = 0

    def breed(self, order: Order) -> Generation:
        began = time.thread_time()
        self._taken.update(order.taken)
        if order.taken_from <= self._taken_known:
            self._taken_known = order.taken_from + len(order.taken)
        self._members = {key: self._members[key] for key in order.ranking if key in self._members}
        elites = [elite.trace for elite in order.elites]
        children: list[Candidate] = []
        if order.descend:
            for elite in elites:
                if not children:
                    children = self._raise(self._neighbours(elite), 2 * order.size, set())
        if not children:
            attempts = itertools.islice(self._offspring(elites), _ATTEMPTS_PER_CHILD * order.size)
            children = self._raise(attempts, order.size, set(self._members))
        tally = self._context.tally.copy()
        self._context.tally.clear()
        return Generation(
            children, self._taken_known, tally, self._context.last_error, time.thread_time() - began
        )

    def _offspring(self, elites: list[Trace]) -> Iterator[tuple[Schedule, str] | None]:
        context, survivors = self._context, list(self._members.values())
        while True:
            parents = elites if not survivors or context.rng.random() < _ELITE_SHARE else survivors
            parents = parents or survivors
            if parents and context.rng.random() >= _FRESH_SHARE:
                # Scores are only ordinal, so parents are drawn by rank.
                yield context.mutate(parents[int(len(parents) * context.rng.random() ** 2)])
            else:
                sch = context.sample()
                yield None if sch is None else (sch, "random")

    def _neighbours(self, trace: Trace) -> Iterator[tuple[Schedule, str] | None]:
        for neighbour in self._context.neighbours(trace):
            sch = self._context.realize(neighbour)
            yield None if sch is None else (sch, DESCENT)

    def _raise(
        self, attempts: Iterator[tuple[Schedule, str] | None], size: int, known: set[int]
    ) -> list[Candidate]:
        """Keep and featurise about `size` of the attempts that are valid and new."""
        children: list[Candidate] = []
        while len(children) < size:
            with device_lock().shared():
                tried = list(itertools.islice(attempts, _SLICE))
                new = []
                for sch, origin in filter(None, tried):
                    key = sch.fingerprint()
                    if key not in known and key not in self._taken:
                        known.add(key)
                        self._members[key] = sch.trace
                        new.append((sch, origin))
                for child in new:
                    try:
                        children += featurised(self._context, self._extractor, [child])
                    except Error as error:
                        self._context.note_failure(type(self._extractor).__name__, error)
            if len(tried) < _SLICE:
                break
        return children


def featurised(
    context: TuneContext, extractor: FeatureExtractor, schedules: Sequence[tuple[Schedule, str]]
) -> list[Candidate]:
    """Candidates with features, from schedules and their origins."""
    if not schedules:
        return []
    try:
        features = extractor.extract_from(context, [MeasureCandidate.of(sch) for sch, _ in schedules])
        return [Candidate.of(*child, rows) for child, rows in zip(schedules, features, strict=True)]
    except Exception as error:
        raise Error(f"The feature extractor {type(extractor).__name__} failed: {error!r}") from error
