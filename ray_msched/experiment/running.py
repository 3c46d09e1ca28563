"""Running a plan, or what is left of it."""

from __future__ import annotations

import fcntl
import hashlib
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ray_msched.database import Database
from ray_msched.errors import Error
from ray_msched.experiment.plan import PARTS, Plan
from ray_msched.runtime import Problem, device_lock
from ray_msched.search import Settings, Task, Workers
from ray_msched.target import Target
from ray_msched.tuning.result import TuneResult
from ray_msched.tuning.session import run_session
from ray_msched.tuning.tasks import make_tasks

UNDER_WAY = "Tuning "  # begins the line that says that every check has passed


def run_plan(
    plan: Plan, db: Path, address: str | None = None, wait_for_nodes: float | None = None
) -> list[TuneResult]:
    """Results come by arm, workload and target, and count the trials of earlier runs too."""
    started = time.monotonic()
    wait = plan.options.wait_for_nodes if wait_for_nodes is None else wait_for_nodes
    options = replace(plan.options, db=db, address=address, wait_for_nodes=wait, progress=True)
    problems, weights = [Problem(dag) for dag, _ in plan.workloads], [weight for _, weight in plan.workloads]

    def tasks_for(targets: list[Target]) -> list[Task]:
        return [
            replace(task, arm=arm.label, trials=arm.trials_per_task)
            for arm in plan.arms
            for task in make_tasks(arm.options, problems, weights, targets)
        ]

    with _alone(plan.name, db):
        settings = Settings(
            experiment=plan.name,
            arm_trials={arm.label: arm.trials for arm in plan.arms if arm.trials},
            seconds=options.seconds,
            started=started,
            spent=_seconds_spent(plan, db),
            cache=options.cache,
            deterministic=options.deterministic,
            wait_for_nodes=wait,
        )
        return run_session(
            tasks_for, plan.targets, plan.task_scheduler, options, settings, plan.settings, None, _announce
        )


def _seconds_spent(plan: Plan, db: Path) -> float:
    """By earlier runs, which must have searched the same space by the same means."""
    if not db.exists():
        return 0.0
    with Database(db, readonly=True) as database:
        spent = [(run, database.last_elapsed(run.id)) for run in database.runs(experiment=plan.name)]
    runs = [run for run, elapsed in spent if elapsed is not None]
    for key in PARTS:
        if runs and runs[-1].settings.get(key) != plan.settings[key]:
            raise Error(
                f"{db} has trials of {plan.name!r} with {key} = {runs[-1].settings.get(key)!r}, "
                "which new ones would not compare with.\nFix: put that back, or change the name."
            )
    ends = [(run.summary or {}).get("wall_seconds", elapsed) for run, elapsed in spent if elapsed is not None]
    return sum(ends)


@contextmanager
def _alone(name: str, db: Path) -> Iterator[None]:
    """Two runs of one experiment would each spend what is left of its budget."""
    digest = hashlib.sha256(repr((name, db.resolve())).encode()).hexdigest()[:16]
    with device_lock(f"experiment {digest}").stem.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(f"{name!r} is already running on {db}.\nFix: wait for it, or stop it.") from None
        yield


def _announce(workers: Workers, tasks: list[Task]) -> None:
    nodes = workers.nodes()
    lines = [f"{node.name}: {node.target.name}" for node in nodes]
    print(
        *lines, f"{UNDER_WAY}{len(tasks)} tasks on {len(nodes)} nodes", sep="\n", file=sys.stderr, flush=True
    )
