"""`ray-msched model collect|train|evaluate`."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ray_msched.cli import common
from ray_msched.errors import Error

if TYPE_CHECKING:
    from ray_msched.corpus.shards import Shard

_MOST_LISTED = 20

Sources = Annotated[
    list[Path] | None,
    typer.Argument(help="Shards, folders of them, or tuning databases; the shipped shards by default."),
]

HoldOut = Annotated[
    list[str] | None,
    typer.Option(
        metavar="WORKLOAD",
        help="A workload to judge on and not to train on: a spec, a pattern with *, a hash, or none. "
        "By default, those that are marked, or else every fourth.",
    ),
]

model_app = typer.Typer(
    help="Collect measurements, and train and compare cost models.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@model_app.command()
def collect(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Gets a Parquet file for each shard.")],
    specs: Annotated[list[str] | None, typer.Argument(help="Workloads; the shipped list by default.")] = None,
    held_out: Annotated[list[str] | None, typer.Option(help="A workload to judge models on.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Shards for each workload, on varying targets.")] = 1,
    samples: Annotated[int, typer.Option(min=2, help="Candidates in each shard for training.")] = 72,
    cache: Annotated[str, typer.Option(help="warm, or cold for inputs that will not be in cache.")] = "warm",
) -> None:
    """Measure candidates on this machine. The same command resumes an interrupted run."""
    from ray_msched.corpus import collect as collecting
    from ray_msched.operators import workload

    if specs or held_out:
        training, held = ([workload(spec) for spec in each or ()] for each in (specs, held_out))
        todo = collecting.assignments(training, held, rounds, cache)
    else:
        todo = collecting.shipped_assignments(rounds)
    for path, shard in collecting.collect(todo, out.expanduser(), samples):
        print(f"{path}: {len(shard.samples)} of {shard.dag.name} on {shard.target}", flush=True)


@model_app.command()
def train(
    out: Annotated[Path, typer.Option(metavar="FILE", help="The weights to write, as safetensors.")],
    sources: Sources = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    hold_out: HoldOut = None,
) -> None:
    """Train the MLP on all that is not held out. MlpModel(weights=FILE) then starts from it."""
    from cost_models import CostModelError
    from ray_msched.corpus.evaluate import split
    from ray_msched.corpus.lessons import lesson_of, pretrained_on
    from ray_msched.corpus.shards import SHIPPED, read_shards

    if not out.expanduser().parent.is_dir():
        raise Error(f"There is no folder {out.parent}. Make it, or choose another --out.")
    shards = read_shards(sources or [SHIPPED])
    training, held_out = split(shards, hold_out or ())
    if not (training or hold_out):
        training, held_out = split(shards, ["none"])
    _print_split(training, held_out)
    lessons, report = [], _now_and_then()
    for number, shard in enumerate(training, 1):
        report(f"Extracting features: shard {number} of {len(training)}")
        lessons.append(lesson_of(shard))
    print("Training", file=sys.stderr, flush=True)
    try:
        model = pretrained_on(lessons, seed)
        model.trained_on = {shard.dag.structural_hash for shard in training}
        model.save(out)
    except CostModelError as error:
        raise Error(str(error)) from error
    print(
        f"Wrote {out}, from {sum(len(each.seconds) for each in lessons)} candidates in {len(lessons)} shards"
    )


@model_app.command()
def evaluate(
    sources: Sources = None,
    models: Annotated[
        list[str] | None,
        typer.Option("--cost-model", help="A name or module:Class; all installed by default."),
    ] = None,
    weights: Annotated[list[Path] | None, typer.Option(help="An MLP's weights, judged as they are.")] = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list, and nothing else.")] = False,
    hold_out: HoldOut = None,
) -> None:
    """Compare cost models, and the shipped weights, on workloads held out from training."""
    from cost_models import CostModelError, MlpModel, list_cost_models, make_cost_model
    from ray_msched.corpus import evaluate as evaluating
    from ray_msched.corpus.shards import SHIPPED, read_shards

    learners = {}
    for name in models or list_cost_models():
        try:
            learners[name] = make_cost_model(
                name, seed=seed, **({"pretrained": False} if name == "mlp" else {})
            )
        except CostModelError as error:
            if models:
                raise Error(str(error)) from error
            print(f"{name} is left out: {error}", file=sys.stderr)
    training, held_out = evaluating.split(read_shards(sources or [SHIPPED]), hold_out or ())
    try:
        trained = {
            "pretrained mlp": MlpModel(),
            **{str(path): MlpModel(weights=path) for path in weights or ()},
        }
        scores = evaluating.evaluate(training, held_out, learners, trained, _now_and_then())
    except CostModelError as error:
        raise Error(str(error)) from error
    for each in scores:
        if each.seen is None:
            print(
                f"{each.model} does not say what it was trained on, so its marks may flatter it.",
                file=sys.stderr,
            )
        elif each.seen:
            print(
                f"{each.model} is not judged on what it was trained on: {'; '.join(each.seen)}",
                file=sys.stderr,
            )
    if as_json:
        print(
            json.dumps(
                [
                    asdict(each) | ({} if each.workloads else dict.fromkeys(evaluating.MARKS))
                    for each in scores
                ]
            )
        )
        return
    _print_split(training, held_out)
    headings = ["top-1", "top-5", "pairwise"]
    rows = (
        (
            each.model,
            *(f"{getattr(each, mark):.3f}" if each.workloads else "-" for mark in evaluating.MARKS),
            f"{each.training_seconds:.1f}",
            f"{1e6 * each.prediction_seconds:.1f}",
        )
        for each in scores
    )
    common.print_table(["model", *headings, "training s", "µs a prediction"], rows)
    print()
    common.print_table(
        ["workload", "model", *headings],
        (
            (name, each.model, *(f"{mark:.3f}" for mark in each.workloads[name].values()))
            for name in dict.fromkeys(shard.dag.name for shard in held_out)
            for each in scores
            if name in each.workloads
        ),
    )


def _print_split(training: Sequence[Shard], held_out: Sequence[Shard]) -> None:
    for role, shards in (("Trained on", training), ("Held out:", held_out)):
        names = {shard.dag.structural_hash: shard.dag.name for shard in shards}.values()
        print(f"{role} {sum(len(shard.samples) for shard in shards)} candidates of {len(names)} workloads")
        if shards is held_out or len(names) <= _MOST_LISTED:
            print("".join(f"  {name}\n" for name in names), end="")


def _now_and_then() -> Callable[[str], None]:
    """Prints progress, a line every few seconds."""
    last = time.monotonic()

    def report(line: str) -> None:
        nonlocal last
        if time.monotonic() - last > 2:
            last = time.monotonic()
            print(line, file=sys.stderr, flush=True)

    return report
