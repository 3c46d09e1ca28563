"""`ray-msched tune`."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ray_msched.cli import common
from ray_msched.errors import Error, NotTuned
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
    """Search for the fastest kernel of a workload, or for those of a model in a .pt2 file."""
    from ray_msched.pytorch.api import tune_model
    from ray_msched.pytorch.files import model_file

    db, model, options = options["db"], model_file(spec), common.with_default_parts(options)
    if model and reference is not None:
        raise Error("A model is checked against PyTorch. Leave out --reference.")
    try:
        with _stdout_to_stderr() if as_json else contextlib.nullcontext():
            if model:
                options |= {"tolerance": model.tolerance, "weights": model.weights}
                summary = tune_model(model.path, target=target, progress=True, **options)
                facts, text = asdict(summary), f"{summary}\nin {summary.wall_seconds:.1f} s; kept in {db}"
            else:
                function: Any = reference and make_part(reference, "reference function", [])
                result = api.tune(spec, target=target, reference=function, progress=True, **options)
                facts, text = _facts(result), _sentences(result, db)
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # another would only interrupt the exit
        print(
            f"Interrupted. What was measured is in {db}; the same command goes on from it.", file=sys.stderr
        )
        raise typer.Exit(130) from None
    except NotTuned as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(1) from None
    print(json.dumps(facts) if as_json else text)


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
