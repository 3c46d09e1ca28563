"""`ray-msched tune`."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ray_msched.cli import common
from ray_msched.errors import NotTuned
from ray_msched.tuning import api
from ray_msched.tuning.options import OPTIONS
from ray_msched.tuning.parts import make_part

if TYPE_CHECKING:
    from ray_msched.tuning.result import TuneResult


@common.with_flags(*(name for name in OPTIONS if name != "progress"))
def tune(
    spec: common.Spec,
    target: common.TargetName = "cpu",
    reference: Annotated[
        str | None, typer.Option(help="module:function to check first and race last.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else.")] = False,
    **options: Any,
) -> None:
    """Search for the fastest kernel of a workload."""
    db = options["db"]
    try:
        with _stdout_to_stderr() if as_json else contextlib.nullcontext():
            result = api.tune(
                spec,
                target=target,
                reference=None if reference is None else make_part(reference, "reference function", []),
                progress=True,
                **common.with_default_parts(options),
            )
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # another would only interrupt the exit
        print(
            f"Interrupted. What was measured is in {db}; the same command goes on from it.", file=sys.stderr
        )
        raise typer.Exit(130) from None
    except NotTuned as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(1) from None
    print(json.dumps(_facts(result)) if as_json else _sentences(result, db))


def _facts(result: TuneResult) -> dict[str, object]:
    names = ("best_seconds", "gflops", "trials", "failed", "wall_seconds", "run", "ended")
    facts = {name: getattr(result, name) for name in names}
    facts |= {"workload": result.dag.name, "target": result.target.name, "program": result.record.program}
    return facts | (vars(result.race) if result.race else {})


def _sentences(result: TuneResult, db: str) -> str:
    from ray_msched.tuning.progress import duration

    lines = [
        f"{result.dag.name} on {result.target}",
        f"best {duration(result.best_seconds)}, {result.gflops:.1f} GFLOP/s",
        f"{result.trials} trials, {result.failed} failed, in {result.wall_seconds:.1f} s; kept in {db}",
    ]
    if result.ended:
        lines.append(f"ended early: {result.ended}")
    if result.race:
        reference = duration(result.race.reference_seconds)
        lines.append(f"{result.race.speedup:.2f}x the speed of the reference, which takes {reference}")
    return "\n".join(lines)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """At the descriptor too, since users' code, C libraries and child processes all may print."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)
