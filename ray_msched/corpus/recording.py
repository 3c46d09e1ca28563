"""Measuring every program of a narrowed space."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable

from ray_msched.corpus.recorded import RecordedSpace, Recording, trace_text
from ray_msched.database.record import NODE_FAILED
from ray_msched.errors import Error, MachineFault
from ray_msched.search import Builder, Candidate, Runner, Settings, TaskStatus, Workers
from ray_msched.search.dispatch import Dispatcher
from ray_msched.search.events import Events
from ray_msched.search.rounds import Entrant, Rounds
from ray_msched.space import TuneContext
from ray_msched.space.narrowing import narrow

_ROUNDS = 3
# A wrong optimum would spoil every figure, so those within a factor of the best get more rounds.
_MORE_ROUNDS = ((1.3, 4), (1.1, 8))
_DISTURBED = 1.5


def record_space(
    context: TuneContext,
    limit: int,
    workers: Workers,
    builder: Builder,
    runner: Runner,
    settings: Settings,
    report: Callable[[str], None],
) -> RecordedSpace:
    narrowed = narrow(context, limit)
    entrants = [Entrant(Candidate.of(sch)) for sch in narrowed.schedules]
    status, dispatcher = (
        TaskStatus(context.dag, context.target),
        Dispatcher(workers, Events(), builder, runner, settings),
    )
    dispatcher.refresh()

    def on_result() -> None:
        status.trials += 1
        if status.trials % 100 == 0:  # the runner then gives a hopeless program only a call or two
            status.best_seconds = min(map(_median, entrants))
            report(
                f"{sum(each.built is not None for each in entrants)} of {len(entrants)} built, "
                f"{sum(len(each.timings) for each in entrants)} timings"
            )

    rounds = Rounds(dispatcher.subject(status), dispatcher, 0, on_result)
    rounds.build(entrants)
    firsts: dict[object, Entrant] = {}
    measured = [firsts.setdefault((each.built and each.built.program) or each, each) for each in entrants]
    rounds.time(firsts.values(), _ROUNDS)
    for reach, count in _MORE_ROUNDS:
        best = min(map(_median, firsts.values()))
        rounds.time([each for each in firsts.values() if _needs_more(each, reach, best)], count)
    for entrant in firsts.values():
        if entrant.failure.status == NODE_FAILED if entrant.failure else len(entrant.timings) < _ROUNDS:
            cause = entrant.failure.error if entrant.failure else f"No node is left for {context.target}."
            raise MachineFault(
                f"The space could not be measured whole. {cause}\nFix: repair that, and record again."
            )
    if all(entrant.failure for entrant in measured):
        raise Error(f"No program of {context.dag.name} worked. Tune it to see why.")
    recordings = [
        _recording(trace_text(sch.trace), entrant, points)
        for sch, entrant, points in zip(narrowed.schedules, measured, narrowed.points, strict=True)
    ]
    return RecordedSpace(context.dag, context.target, narrowed.design_spaces, narrowed.grid, recordings)


def _median(entrant: Entrant) -> float:
    return statistics.median(entrant.timings) if entrant.timings and not entrant.failure else math.inf


def _needs_more(entrant: Entrant, reach: float, best: float) -> bool:
    """It may be near the best, or one of its few timings was disturbed."""
    timings = entrant.timings
    if len(timings) == _ROUNDS:
        return min(timings) <= reach * best or max(timings) > _DISTURBED * min(timings)
    return min(_median(entrant), _truth(entrant)) <= reach * best


def _truth(entrant: Entrant) -> float:
    """Every other timing. A replayed search sees the rest."""
    return (
        statistics.median(entrant.timings[1::2])
        if len(entrant.timings) > 1 and not entrant.failure
        else math.inf
    )


def _recording(trace: str, entrant: Entrant, points: list[int]) -> Recording:
    assert entrant.built is not None
    failure = entrant.failure
    return Recording(
        trace=trace,
        program=entrant.built.program,
        status=failure.status if failure else "ok",
        error=failure.error if failure else None,
        seconds=_truth(entrant),
        timings=[] if failure else entrant.timings[::2],
        build_seconds=entrant.built.seconds,
        run_seconds=entrant.run_seconds,
        points=points,
    )
