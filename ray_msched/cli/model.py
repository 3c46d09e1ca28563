"""`ray-msched model collect|train|evaluate`."""

from __future__ import annotations

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ray_msched.cli import common
from ray_msched.errors import Error

Sources = Annotated[
    list[Path] | None,
    typer.Argument(help="Shards, folders of them, or tuning databases; the shipped shards by default."),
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
) -> None:
    """Measure candidates on this machine. The same command resumes an interrupted run."""
    from ray_msched.corpus import collect as collecting
    from ray_msched.corpus.workloads import HELD_OUT, TRAINING
    from ray_msched.operators import workload

    lists = (specs or (), held_out or ()) if specs or held_out else (TRAINING, HELD_OUT)
    training, held = ([workload(spec) for spec in each] for each in lists)
    for path, shard in collecting.collect(
        collecting.assignments(training, held, rounds), out.expanduser(), samples
    ):
        print(f"{path}: {len(shard.samples)} of {shard.dag.name} on {shard.target}", flush=True)


@model_app.command()
def train(
    out: Annotated[Path, typer.Option(metavar="FILE", help="The weights to write, as safetensors.")],
    sources: Sources = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Train the MLP on all that is not held out. MlpModel(weights=FILE) then starts from it."""
    from cost_models import CostModelError
    from ray_msched.corpus.lessons import lesson_of, pretrained_on
    from ray_msched.corpus.shards import SHIPPED, read_shards

    if not out.expanduser().parent.is_dir():
        raise Error(f"There is no folder {out.parent}. Make it, or choose another --out.")
    lessons = [lesson_of(shard) for shard in read_shards(sources or [SHIPPED]) if not shard.is_held_out]
    try:
        pretrained_on(lessons, seed).save(out)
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
    training, held_out = evaluating.split(read_shards(sources or [SHIPPED]))
    try:
        trained = {
            "pretrained mlp": MlpModel(),
            **{str(path): MlpModel(weights=path) for path in weights or ()},
        }
        scores = evaluating.evaluate(training, held_out, learners, trained)
    except CostModelError as error:
        raise Error(str(error)) from error
    if as_json:
        print(json.dumps(list(map(asdict, scores))))
        return
    for role, shards in (("Trained on", training), ("Held out:", held_out)):
        workloads = len({shard.dag.structural_hash for shard in shards})
        print(f"{role} {sum(len(shard.samples) for shard in shards)} candidates of {workloads} workloads")
    rows = (
        (
            each.model,
            *(f"{mark:.3f}" for mark in (each.top_1, each.top_5, each.pairwise)),
            f"{each.training_seconds:.1f}",
            f"{1e6 * each.prediction_seconds:.1f}",
        )
        for each in scores
    )
    common.print_table(["model", "top-1", "top-5", "pairwise", "training s", "µs a prediction"], rows)
