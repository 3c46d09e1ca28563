"""Running a plan, or what is left of it."""

from __future__ import annotations

import fcntl
import hashlib
import json
import operator
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ray_msched.database import Database
from ray_msched.database.record import Run
from ray_msched.database.rows import as_text
from ray_msched.errors import Error
from ray_msched.experiment.arms import Arm
from ray_msched.experiment.plan import PARTS, Plan
from ray_msched.runtime import Problem, device_lock
from ray_msched.search import Settings, Task, Workers
from ray_msched.target import Target
from ray_msched.tuning.options import Options
from ray_msched.tuning.result import TuneResult
from ray_msched.tuning.session import run_session
from ray_msched.tuning.tasks import make_tasks

UNDER_WAY = "Tuning "  # begins the line that says that every check has passed

# A run has one value of each, so arms that differ in these run one after another.
_OF_A_RUN = (
    "builder",
    "runner",
    "cache",
    "threads",
    "seconds",
    "deterministic",
    "task_scheduler",
    "callbacks",
)


def run_plan(
    plan: Plan, db: Path, address: str | None = None, wait_for_nodes: float | None = None
) -> list[TuneResult]:
    """Results come by arm, workload and target, and count the trials of earlier runs too."""
    groups = defaultdict(list)
    for arm in plan.arms:
        groups[repr([arm.settings[key] for key in _OF_A_RUN])].append(arm)
    with alone(plan, db) as earlier:
        return [
            result
            for arms in groups.values()
            for result in _run_arms(
                plan,
                arms,
                earlier,
                replace(arms[0].options, db=db, address=address, progress=True),
                wait_for_nodes,
            )
        ]


def _run_arms(
    plan: Plan, arms: list[Arm], earlier: list[tuple[Run, float]], options: Options, wait: float | None
) -> list[TuneResult]:
    options = replace(
        options, wait_for_nodes=max(a.options.wait_for_nodes for a in arms) if wait is None else wait
    )
    problems, weights = [Problem(dag) for dag, _ in plan.workloads], [weight for _, weight in plan.workloads]

    def tasks_for(targets: list[Target]) -> list[Task]:
        return [
            replace(task, arm=arm.label, trials=arm.trials_per_task)
            for arm in arms
            for task in make_tasks(arm.options, problems, weights, targets)
        ]

    own = {arm.label: arm.settings for arm in arms}
    others = {arm.label for arm in plan.arms} - own.keys()
    means = operator.itemgetter("builder", "runner")
    settings = Settings(
        experiment=plan.name,
        arm_trials={arm.label: arm.trials for arm in arms if arm.trials},
        seconds=options.seconds,
        spent=sum(seconds for run, seconds in earlier if others.isdisjoint(run.settings.get("arms", ()))),
        cache=options.cache,
        deterministic=options.deterministic,
        wait_for_nodes=options.wait_for_nodes,
        audited_apart=frozenset(
            arm.label for arm in plan.arms if means(arm.settings) != means(arms[0].settings)
        ),
        drivers=plan.drivers,
    )
    description = plan.settings | {"arms": own}
    scheduler = arms[0].task_scheduler
    return run_session(tasks_for, plan.targets, scheduler, options, settings, description, None, _announce)


def _earlier_runs(plan: Plan, db: Path) -> list[tuple[Run, float]]:
    """Those that have trials, with their wall times. They must have searched by the same means."""
    if not db.exists():
        return []
    with Database(db, readonly=True) as database:
        spent = [(run, database.last_elapsed(run.id)) for run in database.runs(experiment=plan.name)]
    runs = [
        (run, (run.summary or {}).get("wall_seconds", elapsed))
        for run, elapsed in spent
        if elapsed is not None
    ]
    before = {
        _method(label): run.settings | settings
        for run, _ in runs
        for label, settings in run.settings.get("arms", {}).items()
    }
    for arm in plan.arms:
        then, now = before.get(_method(arm.label)), json.loads(as_text(plan.settings | arm.settings))
        for key in ("replay", *PARTS, "strategy", "cost_model") if then else ():
            if then and not _is_same(then.get(key), now[key]):
                raise Error(
                    f"{db} has trials of {plan.name!r} with {key} = {then.get(key)!r}, "
                    "which new ones would not compare with.\nFix: put that back, or change the name."
                )
    return runs


def _method(label: str) -> str:
    return re.sub(r"/seed=\d+", "", label)


def _is_same(then: Any, now: Any) -> bool:
    """A part may have gained options since."""
    if isinstance(then, dict) and isinstance(now, dict):
        return all(_is_same(then[key], now[key]) for key in then.keys() & now.keys())
    return then == now or [then] == now


@contextmanager
def alone(plan: Plan, db: Path) -> Iterator[list[tuple[Run, float]]]:
    """Gives the earlier runs. Two runs at once would each spend what is left of the budget."""
    name = plan.name
    digest = hashlib.sha256(repr((name, db.resolve())).encode()).hexdigest()[:16]
    with device_lock(f"experiment {digest}").stem.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(f"{name!r} is already running on {db}.\nFix: wait for it, or stop it.") from None
        yield _earlier_runs(plan, db)


def _announce(workers: Workers, tasks: list[Task]) -> None:
    nodes = workers.nodes()
    lines = [f"{node.name}: {node.target.name}" for node in nodes]
    print(
        *lines, f"{UNDER_WAY}{len(tasks)} tasks on {len(nodes)} nodes", sep="\n", file=sys.stderr, flush=True
    )
