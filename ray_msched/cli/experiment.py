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

_MOST_ROWS = 200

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
        run_and_report(plan, db or plan.db, address, wait_for_nodes)


def run_and_report(plan: Plan, db: Path, address: str | None, wait_for_nodes: float | None) -> None:
    from ray_msched.experiment.replaying import replay_plan
    from ray_msched.experiment.running import run_plan

    path, results = db.expanduser(), []
    try:
        if plan.spaces:
            trials = sum(status.trials for status in replay_plan(plan, path, address))
        else:
            results = run_plan(plan, path, address, wait_for_nodes)
            trials = sum(result.trials for result in results)
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # another would only interrupt the exit
        kept = (
            f"What was measured is in {db}; the same command resumes."
            if path.exists()
            else "Nothing was measured."
        )
        print(f"Interrupted. {kept}", file=sys.stderr)
        raise typer.Exit(130) from None
    _print_results(
        [r for r in results if len(results) <= _MOST_ROWS or r.error or r.is_stranded][:_MOST_ROWS]
    )
    if len(plan.arms) > 1:
        _print_comparison(plan, path)
    print(f"\n{trials} trials in all; kept in {db}")
    if any(result.error or result.is_stranded for result in results):
        raise typer.Exit(1)


def _print_comparison(plan: Plan, db: Path) -> None:
    from ray_msched import analysis

    frame = analysis.load(db)
    frame = frame[(frame["experiment"] == plan.name) & frame["arm"].isin([arm.label for arm in plan.arms])]
    if len(ranks := analysis.rank_arms(frame)) > 1:
        print()
        rows = ((arm.arm, f"{arm.slowdown:.3f}", f"{arm.mean_rank:.2f}") for arm in ranks.itertuples())
        common.print_table(["arm", "slowdown", "mean rank"], rows)
        print(f"\n{analysis.verdict(frame)}")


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
