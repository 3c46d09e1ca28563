"""The audit: after every choice is made, what each search chose is timed once more, for comparisons alone.

A timing that picked a winner is a lucky one, and more so the more candidates it beat. An audit's timings pick
nothing. They are taken for all searches together, in shuffled rounds, so that drift favours none.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

from ray_msched.database import Database
from ray_msched.database.record import Brief
from ray_msched.errors import Error
from ray_msched.schedule import Trace
from ray_msched.search.candidate import Candidate
from ray_msched.search.dispatch import Dispatcher, Subject
from ray_msched.search.rounds import Entrant, Rounds
from ray_msched.search.task import Settings, TaskStatus
from ray_msched.search.workers.builder import Built

_ROUNDS_IN_AN_EXPERIMENT = 3
_SHARE_OF_A_RUN = 0.03  # of its time, for the incumbents of a run that is no experiment


class Audit:
    """Of all the experiment's searches of one workload and target, or else of the run's one search."""

    def __init__(self, status: TaskStatus, run: str, database: Database, settings: Settings) -> None:
        self._database, self._settings = database, settings
        scope = {"run": run} if settings.experiment is None else {"experiment": settings.experiment}
        briefs = database.briefs(status.dag, status.target, cache=settings.cache, **scope)
        self._briefs = [brief for brief in briefs if brief.arm not in settings.audited_apart]
        searches = defaultdict(list)
        for brief in self._briefs:
            if brief.standing:
                searches[brief.arm].append(brief)
        self._winners = [_winner(search) for search in searches.values()]
        self._incumbents = [each for search in searches.values() for each in _incumbents(search)]
        is_new = any(brief.run == run for brief in self._briefs)
        self.is_due = is_new or not all(winner.chosen for winner in self._winners)

    def entrants(
        self, seconds_each: float, built: Mapping[int | None, Built | None] = {}
    ) -> dict[int, Entrant]:
        """By record id, as is `built`, which saves building."""
        settings, others = self._settings, self._incumbents
        if settings.experiment is None:
            spare = min(max(_SHARE_OF_A_RUN * settings.elapsed, 0.3), settings.seconds_left)
            others = (others[:1] + others[:0:-1])[: max(int(spare / max(seconds_each, 1e-6)) - 1, 0)]
        entrants = {}
        for id in dict.fromkeys(brief.id for brief in self._winners + others):
            with suppress(Error):  # this version refuses the trace
                packed = Trace.from_json(self._database.record(id).trace).packed
                entrants[id] = Entrant(Candidate(packed, id, "audit"), built.get(id))
        return entrants

    def commit(self, seconds: Mapping[int, float]) -> None:
        """An earlier audit's timings came from another day, so they all go."""
        everything = {brief.id: seconds.get(brief.id) for brief in self._briefs}
        self._database.commit_audit(everything, {winner.id for winner in self._winners})


def time_entrants(
    subject: Subject, entrants: Mapping[int, Entrant], dispatcher: Dispatcher, settings: Settings
) -> dict[int, float]:
    rounds = Rounds(subject, dispatcher, seed=sum(entrants))
    rounds.build(entrants.values())
    rounds.time(entrants.values(), 1 if settings.experiment is None else _ROUNDS_IN_AN_EXPERIMENT)
    return {id: statistics.median(each.timings) for id, each in entrants.items() if each.timings}


def _incumbents(search: Sequence[Brief]) -> list[Brief]:
    """The trials that were the fastest so far, by their first timings."""
    found, best = [], math.inf
    for brief in search:
        if brief.seconds and brief.seconds < best:
            found.append(brief)
            best = brief.seconds
    return found


def _winner(search: Sequence[Brief]) -> Brief:
    """A finalist, if there was a final."""
    finalists = [brief for brief in search if brief.confirmed_seconds]
    return min(finalists or search, key=lambda brief: brief.standing or math.inf)
