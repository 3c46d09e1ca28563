"""`ray-msched tune`."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ray_msched.cli import common
from ray_msched.errors import NotTuned

if TYPE_CHECKING:
    from ray_msched.tuning.result import TuneResult


def tune(
    spec: common.Spec,
    trials: Annotated[
        int | None, typer.Option(help="New candidates to try; 64 if there is no budget.")
    ] = None,
    seconds: Annotated[float | None, typer.Option(help="Wall time, start-up included.")] = None,
    seed: common.Seed = 0,
    db: Annotated[Path, typer.Option(help="The database that gets every trial.")] = Path("tuning.db"),
    target: common.TargetName = "cpu",
    threads: common.Threads = None,
    cost_model: Annotated[str, typer.Option(help="mlp, xgboost, analytic, random or module:Class.")] = "mlp",
    strategy: Annotated[
        str, typer.Option(help="evolutionary, replay-trace, replay-func or module:Class.")
    ] = "evolutionary",
    address: common.Address = None,
    space: common.Space = None,
    rules: common.Rules = None,
    mutators: common.Mutators = None,
    postprocs: common.Postprocs = None,
    builder: Annotated[str | None, typer.Option(help="Your builder, as module:Class.")] = None,
    runner: Annotated[str | None, typer.Option(help="Your runner, as module:Class.")] = None,
    callbacks: Annotated[list[str] | None, typer.Option("--callback", help="module:Class.")] = None,
    reference: Annotated[
        str | None, typer.Option(help="module:function to check first and race last.")
    ] = None,
    history: Annotated[bool, typer.Option(help="Whether to use the database's earlier records.")] = True,
    pretrained: Annotated[bool, typer.Option(help="Whether the MLP starts from the shipped weights.")] = True,
    transfer: Annotated[bool, typer.Option(help="Whether to start from similar workloads' records.")] = True,
    cache: common.Cache = "warm",
    deterministic: Annotated[bool, typer.Option("--deterministic", help="Take results in order.")] = False,
    patience: Annotated[int | None, typer.Option(help="Stop after this many trials with no gain.")] = None,
    wait_for_nodes: Annotated[float, typer.Option(help="Seconds to wait for a node of the target.")] = 0.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else.")] = False,
) -> None:
    """Search for the fastest kernel of a workload."""
    from ray_msched.tuning import api
    from ray_msched.tuning.parts import make_part

    try:
        with _stdout_to_stderr() if as_json else contextlib.nullcontext():
            result = api.tune(
                spec,
                trials=trials,
                seconds=seconds,
                seed=seed,
                db=db,
                target=target,
                threads=threads,
                cost_model=cost_model,
                strategy=strategy,
                address=address,
                space=space,
                rules=common.with_defaults(rules),
                mutators=common.with_defaults(mutators),
                postprocs=common.with_defaults(postprocs),
                builder=builder,
                runner=runner,
                callbacks=callbacks,
                reference=None if reference is None else make_part(reference, "reference function", []),
                history=history,
                pretrained=pretrained,
                transfer=transfer,
                cache=cache,
                deterministic=deterministic,
                patience=patience,
                wait_for_nodes=wait_for_nodes,
                progress=True,
            )
    except KeyboardInterrupt:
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


def _sentences(result: TuneResult, db: Path) -> str:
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
