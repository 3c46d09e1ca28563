"""The audit: after every choice is made, what each search chose is timed once more, for comparisons alone.

A timing that picked a winner is a lucky one, and more so the more candidates it beat. An audit's timings pick
nothing. They are taken for all searches together, in shuffled rounds, so that drift favours none.
"""

from __future__ import annotations

import math
import random
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypeVar

from ray_msched.database import Database
from ray_msched.database.record import Brief
from ray_msched.errors import Error
from ray_msched.schedule import Trace
from ray_msched.search.candidate import Candidate
from ray_msched.search.dispatch import Dispatcher, Job, Subject
from ray_msched.search.task import Settings
from ray_msched.search.workers.builder import Built

_Trial = TypeVar("_Trial")

ROUNDS_IN_AN_EXPERIMENT = 3
_SHARE_OF_A_RUN = 0.03  # of its time, for the incumbents of a run that is no experiment


def incumbents(trials: Sequence[tuple[_Trial, float | None]]) -> list[_Trial]:
    """The trials that were the fastest so far, by their first timings."""
    found, best = [], math.inf
    for trial, seconds in trials:
        if seconds and seconds < best:
            found.append(trial)
            best = seconds
    return found


def hold_audit(
    subject: Subject,
    run: str,
    database: Database,
    dispatcher: Dispatcher,
    settings: Settings,
    built: Mapping[int | None, Built | None] = {},
) -> None:
    """For all of the experiment's searches of one workload and target.

    `built` saves building, by record id.
    """
    status, is_experiment = subject.status, settings.experiment is not None
    scope = {"experiment": settings.experiment} if is_experiment else {"run": run}
    briefs = database.briefs(status.dag, status.target, cache=settings.cache, **scope)
    searches = defaultdict(list)
    for brief in briefs:
        if brief.standing:
            searches[brief.arm].append(brief)
    winners = [_winner(search) for search in searches.values()]
    if all(winner.chosen for winner in winners) and not any(brief.run == run for brief in briefs):
        return
    others = [each for search in searches.values() for each in incumbents([(b, b.seconds) for b in search])]
    if not is_experiment:
        spare = min(max(_SHARE_OF_A_RUN * settings.elapsed, 0.3), settings.seconds_left)
        others = (others[:1] + others[:0:-1])[: max(int(spare / max(dispatcher.run_seconds, 1e-6)) - 1, 0)]
    times: dict[int, list[float]] = {brief.id: [] for brief in winners + others}
    jobs = [job for id in times if (job := _job(subject, database, id, times[id], built.get(id)))]
    for job in jobs:
        if job.built is None:
            dispatcher.build(job)
    dispatcher.run_until_idle(status.target)
    jobs = [job for job in jobs if job.built and job.built.artifact]
    order = random.Random(len(briefs))
    for _ in range(ROUNDS_IN_AN_EXPERIMENT if is_experiment else 1):
        for job in order.sample(jobs, len(jobs)):
            dispatcher.time(job)
        dispatcher.run_until_idle(status.target)
    # An earlier audit's timings came from another day, so they all go.
    medians = {
        brief.id: statistics.median(found) if (found := times.get(brief.id)) else None for brief in briefs
    }
    database.commit_audit(medians, {winner.id for winner in winners})


def _winner(search: Sequence[Brief]) -> Brief:
    """A finalist, if there was a final."""
    finalists = [brief for brief in search if brief.confirmed_seconds]
    return min(finalists or search, key=lambda brief: brief.standing or math.inf)


def _job(
    subject: Subject, database: Database, id: int, times: list[float], built: Built | None
) -> Job | None:
    def on_timed(job: Job) -> None:
        if job.timed and job.timed.measurement.seconds:
            times.append(job.timed.measurement.seconds)

    try:
        candidate = Candidate(Trace.from_json(database.record(id).trace).packed, id, "audit")
    except Error:
        return None
    return Job(subject, candidate, lambda job: None, on_timed, built=built)
