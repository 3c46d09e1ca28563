"""The benchmark's command line."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from experiments.bench.plan import (
    CONTESTANTS,
    DEFAULT_CASES,
    OTHER_CASES,
    PARTS_OF_TVMS_TIME,
    Plan,
    source_digest,
)
from experiments.bench.report import write_report
from experiments.bench.stages import call_overhead, run_case
from ray_msched.errors import Error
from ray_msched.operators import workload


def main(
    cases: Annotated[list[str] | None, typer.Argument(help="Suite names or any workload specs.")] = None,
    others: Annotated[
        bool, typer.Option("--others", help="Other shapes and spellings of the suite.")
    ] = False,
    contestants: Annotated[
        str, typer.Option(help=f"Some of {','.join(CONTESTANTS)}.")
    ] = "tuned,untuned,torch,numpy",
    seeds: Annotated[int, typer.Option(min=1, help="Tune with seeds 0, 1, ... and report the median.")] = 3,
    trials: Annotated[int, typer.Option(min=1)] = 128,
    seconds: Annotated[float | None, typer.Option(min=1, help="Also bound the wall time of `tuned`.")] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 7,
    tvm_trials: Annotated[int, typer.Option(min=1)] = 256,
    tvm_python: Annotated[str, typer.Option(help="An interpreter that has TVM.")] = sys.executable,
    results: Annotated[Path, typer.Option()] = Path(__file__).parents[1] / "results",
    label: Annotated[
        str | None, typer.Option(help="The run to resume. By default, one for each state of the source.")
    ] = None,
    retime: Annotated[bool, typer.Option(help="Keep the tuned kernels, and race them again.")] = False,
    overhead: Annotated[bool, typer.Option(help="Also measure what one call from Python costs.")] = True,
    earlier: Annotated[
        Path | None,
        typer.Option(exists=True, resolve_path=True, help="A checkout of another version, to tune with too."),
    ] = None,
) -> None:
    """Tune each case, race the contestants, and write report.md and best-so-far.png.

    `tenth` and `twentieth` tune for that part of TVM's wall time. `equal` is TVM's best after only --trials.
    """
    chosen = tuple(name.strip() for name in contestants.split(","))
    if unknown := set(chosen) - set(CONTESTANTS):
        raise Error(f"Unknown contestants {sorted(unknown)}. Choose from {', '.join(CONTESTANTS)}.")
    if (following := {*PARTS_OF_TVMS_TIME, "equal"} & set(chosen)) and "tvm" not in chosen:
        raise Error(
            f"The contestants {sorted(following)} follow from TVM's tuning. Add tvm to --contestants."
        )
    cases = cases or list(OTHER_CASES if others else DEFAULT_CASES)
    for case in cases:
        workload(case)
    plan = Plan(
        chosen,
        seeds,
        trials,
        seconds,
        rounds,
        tvm_trials,
        tvm_python,
        results.absolute(),
        label or source_digest(),
        earlier=earlier,
    )
    print(f"Results: {plan.folder}", file=sys.stderr)
    calls = call_overhead(plan) if overhead else None
    finished = {}
    for case in cases:
        finished[case] = run_case(plan, case, retime=retime)
        report = write_report(plan, finished, calls)
    print(report)


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(main)
    try:
        app()
    except Error as error:
        print(error, file=sys.stderr)
        sys.exit(2)
