"""`ray-msched run`."""

from __future__ import annotations

import signal
import sys
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ray_msched.cli import common

if TYPE_CHECKING:
    from ray_msched.experiment.plan import Plan
    from ray_msched.tuning.result import TuneResult

File = Annotated[Path, typer.Argument(metavar="EXPERIMENT", help="A TOML file.")]
Wait = Annotated[float | None, typer.Option(help="Seconds to wait for a node of a target.")]


def run(
    experiment: File,
    db: Annotated[Path | None, typer.Option(help="The database, in place of the file's.")] = None,
    address: common.Address = None,
    wait_for_nodes: Wait = None,
    check: Annotated[bool, typer.Option("--check", help="Print the resolved plan, and run nothing.")] = False,
) -> None:
    """Run an experiment file, or what is left of it."""
    from ray_msched.experiment.plan import read_plan

    plan = read_plan(experiment)
    if check:
        _print_plan(plan)
    else:
        run_and_report(plan, db or Path(str(plan.options.db)), address, wait_for_nodes)


def run_and_report(plan: Plan, db: Path, address: str | None, wait_for_nodes: float | None) -> None:
    from ray_msched.experiment.running import run_plan

    try:
        results = run_plan(plan, db.expanduser(), address, wait_for_nodes)
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # another would only interrupt the exit
        print(f"Interrupted. What was measured is in {db}; the same command resumes.", file=sys.stderr)
        raise typer.Exit(130) from None
    _print_results(results)
    print(f"\n{sum(result.trials for result in results)} trials in all; kept in {db}")
    if any(result.error or result.is_stranded for result in results):
        raise typer.Exit(1)


def _print_plan(plan: Plan) -> None:
    common.print_table(["workload", "weight"], [(dag.name, f"{weight:g}") for dag, weight in plan.workloads])
    print()
    budgets = [(arm.label, arm.trials, arm.trials_per_task, arm.options.patience) for arm in plan.arms]
    rows = [[cell or "-" for cell in row] for row in budgets]
    common.print_table(["arm", "trials on each target", "trials per task", "patience"], rows)
    print()
    for key, value in plan.settings.items():
        if key not in ("workloads", "arms") and value is not None:
            print(f"{key} = {value!r}")


def _print_results(results: list[TuneResult]) -> None:
    from ray_msched.tuning.progress import duration

    by_target = defaultdict(list)
    for result in results:
        by_target[result.target.name].append(result)
    for target, its in by_target.items():
        order = list(dict.fromkeys(result.dag.name for result in its))
        rows: list[tuple[object, ...]] = []
        totals: dict[str | None, float] = defaultdict(float)
        for r in sorted(its, key=lambda result: order.index(result.dag.name)):
            best = ("-", "-") if r.error else (duration(r.best_seconds), f"{r.gflops:.1f}")
            rows.append((r.dag.name, r.arm, r.trials, r.failed, *best, r.error or r.ended or ""))
            totals[r.arm] += r.weight * r.best_seconds
        if len(order) > 1:
            rows += [("weighted sum", arm, "", "", duration(total), "", "") for arm, total in totals.items()]
        print(f"\n{target}")
        common.print_table(["workload", "arm", "trials", "failed", "best", "GFLOP/s", ""], rows)
