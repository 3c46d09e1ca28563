"""Running a plan on recorded spaces. Each arm is one piece of work, and is stored whole."""

from __future__ import annotations

import copy
import itertools
import math
import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from cost_models import CostModelError
from ray_msched.cluster import connect
from ray_msched.cluster.connect import IN_PROCESS, runs_on_this_machine
from ray_msched.corpus.recorded import RecordedSpace
from ray_msched.corpus.replaying import Replay, Replayed, replay
from ray_msched.database import Database, Record
from ray_msched.database.record import REPLAYED, Brief
from ray_msched.errors import Error
from ray_msched.experiment.arms import Arm
from ray_msched.experiment.plan import Plan
from ray_msched.experiment.running import UNDER_WAY, alone
from ray_msched.search import TaskStatus
from ray_msched.search.workers.pool import WorkerLost, Workers
from ray_msched.space import defaults
from ray_msched.tuning.parts import make_parts
from ray_msched.tuning.signals import unwinding_on_signals
from ray_msched.tuning.tasks import cost_model_of, make_strategies

_WORTH_STARTING_RAY = 10_000  # trials
_REPORT_EVERY = 5.0


def replay_plan(plan: Plan, db: Path, address: str | None) -> list[TaskStatus]:
    """How each search stands, the trials of earlier runs included."""
    spaces, started = plan.spaces, time.monotonic()
    with ExitStack() as stack:
        stack.enter_context(unwinding_on_signals())
        stack.enter_context(alone(plan, db))
        database = stack.enter_context(Database(db))
        histories = [_by_arm(database, space, plan.name) for space in spaces]
        arms = (_prepared(plan, arm, [each[arm.label] for each in histories]) for arm in plan.arms)
        is_small = sum(_trials(arm, spaces) for arm in plan.arms) < _WORTH_STARTING_RAY
        if address == IN_PROCESS or (address is None and is_small and runs_on_this_machine(address)):
            results: Iterable[list[Replayed]] = (replay(spaces, arm) for arm in arms)
        else:
            results = _on_workers(stack.enter_context(connect(address)), spaces, arms)
        for space in spaces:
            database.commit_workload(space.dag)
            database.commit_target(space.target)
        run = database.begin_run(plan.settings, experiment=plan.name)
        print(
            f"{UNDER_WAY}{len(plan.arms)} arms on {len(spaces)} recorded spaces", file=sys.stderr, flush=True
        )
        statuses: list[TaskStatus] = []
        trials, reported = 0, time.monotonic()
        try:
            for number, (arm, searches) in enumerate(zip(plan.arms, results, strict=True), 1):
                trials += _store(
                    database, run, arm, spaces, searches, [each[arm.label] for each in histories]
                )
                statuses += (search.status for search in searches)
                if time.monotonic() - reported > _REPORT_EVERY:
                    reported = time.monotonic()
                    print(
                        f"{reported - started:6.1f} s  {number} arms, {trials:,} trials",
                        file=sys.stderr,
                        flush=True,
                    )
        except CostModelError as error:
            raise Error(str(error)) from error
        database.end_run(run, {"trials": trials, "wall_seconds": time.monotonic() - started})
    return statuses


def _trials(arm: Arm, spaces: Sequence[RecordedSpace]) -> float:
    each = sum(min(len(space.recordings), arm.trials_per_task or math.inf) for space in spaces)
    return min(each, arm.trials or math.inf)


def _by_arm(database: Database, space: RecordedSpace, experiment: str) -> dict[str | None, list[Brief]]:
    found = defaultdict(list)
    for brief in database.briefs(space.dag, space.target, cache=REPLAYED, experiment=experiment):
        found[brief.arm].append(brief)
    return found


def _prepared(plan: Plan, arm: Arm, history: list[list[Brief]]) -> Replay:
    options, weights = arm.options, {dag.structural_hash: weight for dag, weight in plan.workloads}
    return Replay(
        label=arm.label,
        seed=options.seed,
        cost_model=cost_model_of(options),
        strategies=make_strategies(options, len(plan.spaces)),
        mutators=[
            make_parts(options.mutators, "mutator", defaults(s.target).mutators.copy) for s in plan.spaces
        ],
        weights=[weights[space.dag.structural_hash] for space in plan.spaces],
        history=history,
        scheduler=copy.deepcopy(arm.task_scheduler),
        trials=arm.trials,
        trials_per_task=arm.trials_per_task,
        patience=options.patience,
        seconds=options.seconds,
    )


def _on_workers(
    workers: Workers, spaces: Sequence[RecordedSpace], arms: Iterator[Replay]
) -> Iterator[list[Replayed]]:
    """In the order of the arms, so that the database does not depend on who finishes first."""
    shared = workers.share(spaces)
    running: deque[tuple[Replay, Future[list[Replayed]]]] = deque()
    turns = itertools.count()

    def submit(arm: Replay) -> tuple[Replay, Future[list[Replayed]]]:
        if not (slots := [node for node in workers.nodes() for _ in range(node.slots)]):
            raise Error("No node is left to replay on.\nFix: add one. The same command then resumes.")
        return arm, workers.submit(slots[next(turns) % len(slots)], replay, shared, workers.share(arm))

    while True:
        room = 4 * max(sum(node.slots for node in workers.nodes()), 1) - len(running)
        running.extend(map(submit, itertools.islice(arms, max(room, 0))))
        if not running:
            return
        arm, future = running.popleft()
        try:
            yield future.result()
        except WorkerLost:
            try:
                yield submit(arm)[1].result()
            except WorkerLost as loss:
                raise Error(
                    f"The process of {arm.label} died twice: {loss}\nFix: try it with --address in-process."
                ) from loss


def _store(
    database: Database,
    run: str,
    arm: Arm,
    spaces: Sequence[RecordedSpace],
    searches: Sequence[Replayed],
    history: Sequence[Sequence[Brief]],
) -> int:
    records = [list(_records(run, arm, *each)) for each in zip(spaces, searches, history, strict=True)]
    database.commit_records(itertools.chain.from_iterable(records))
    for callback in make_parts(arm.options.callbacks, "callback") or ():
        for search, own in zip(searches, records, strict=True):
            for record in own:
                callback.apply(search.status, record)
    return sum(map(len, records))


def _records(
    run: str, arm: Arm, space: RecordedSpace, search: Replayed, earlier: Sequence[Brief]
) -> Iterator[Record]:
    winner = min(search.confirmed, key=search.confirmed.__getitem__, default=None)
    common: dict[str, Any] = {
        "run": run,
        "workload": space.dag.structural_hash,
        "target": space.target.key,
        "cache": REPLAYED,
        "arm": arm.label,
        "seed": arm.options.seed,
        "strategy": search.strategy,
        "cost_model": search.cost_model,
        "optimum_seconds": space.optimum_seconds,
    }
    for place, lookup in enumerate(search.lookups):
        recording = space.recordings[lookup.recording]
        yield Record(
            trial=len(earlier) + place + 1,
            program=recording.program,
            trace=recording.trace.encode(),
            status=recording.status,
            error=recording.error,
            seconds=lookup.seconds,
            confirmed_seconds=search.confirmed.get(place),
            audit_seconds=recording.seconds,
            chosen=1 if place == winner else None,
            predicted=lookup.predicted,
            origin=lookup.origin,
            elapsed=lookup.elapsed,
            build_seconds=recording.build_seconds,
            run_seconds=recording.run_seconds,
            search_seconds=lookup.search_seconds,
            model_seconds=lookup.model_seconds,
            **common,
        )
