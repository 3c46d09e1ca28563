"""`ray-msched show` and `ray-msched export`."""

from __future__ import annotations

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from ray_msched.cli import common
from ray_msched.errors import Error


class Part(StrEnum):
    TRACE = "trace"
    LOOPS = "loops"
    SOURCE = "source"


def show(
    spec: common.Spec,
    db: Annotated[Path, typer.Option(help="The database that tuning wrote.")] = Path("tuning.db"),
    target: common.TargetName = "cpu",
    threads: common.Threads = None,
    cache: common.Cache = "warm",
    untuned: Annotated[bool, typer.Option("--untuned", help="Show the default schedule instead.")] = False,
    only: Annotated[Part | None, typer.Option(help="Print one part, with no headings.")] = None,
) -> None:
    """Print the best schedule's trace, loop nest and source."""
    from ray_msched.tuning import kernels
    from ray_msched.tuning.progress import duration

    dag = kernels.as_dag(spec)
    if untuned:
        choice = kernels.untuned_choice(dag, target, threads)
    else:
        choice = kernels.best_choice(dag, db, target, threads, cache)
    schedules = [each.schedule for each in (choice, *choice.narrower)]
    headings = [f"# {sch.dag.name}\n" * bool(choice.narrower) for sch in schedules]
    parts = {
        Part.TRACE: "\n\n".join(
            head + sch.trace.as_python() for head, sch in zip(headings, schedules, strict=True)
        ),
        Part.LOOPS: "\n\n".join(head + str(sch) for head, sch in zip(headings, schedules, strict=True)),
        Part.SOURCE: choice.program.source,
    }
    if only:
        print(parts[only].rstrip())
        return
    print(f"{dag.name} on {choice.program.target}")
    if record := choice.record:
        when = f"trial {record.trial} of run {record.run}"
        print(f"{duration(record.best_estimate or 0)}; {when} ({record.origin})")
    for part, text in parts.items():
        print(f"\n== {part} ==\n{text.rstrip()}")


def export(
    spec: common.Spec,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write to.")],
    db: Annotated[Path | None, typer.Option(help="Export this database's best; untuned without it.")] = None,
    target: common.TargetName = "cpu",
    threads: common.Threads = None,
    cache: common.Cache = "warm",
    name: Annotated[str | None, typer.Option(help="Names the files and prefixes the functions.")] = None,
) -> None:
    """Write a kernel as a .c or a .cu, and a .h, that need only a compiler. A model also gets its weights."""
    from ray_msched.pytorch.api import compile_model
    from ray_msched.pytorch.files import model_file
    from ray_msched.runtime import export_program
    from ray_msched.tuning import kernels

    if model := model_file(spec):
        if db is not None and not db.exists():
            raise Error(f"There is no database {db}. Tune first, or leave out --db.")
        options: Any = {"tolerance": model.tolerance, "weights": model.weights, "threads": threads}
        kernel = compile_model(model.path, db=db, target=target, **options)
        paths = kernel.export(out, _default_name(Path(model.path).stem) if name is None else name)
    else:
        dag = kernels.as_dag(spec)
        if db is None:
            choice = kernels.untuned_choice(dag, target, threads)
        else:
            choice = kernels.best_choice(dag, db, target, threads, cache)
        paths = export_program(choice.program, out, _default_name(spec) if name is None else name)
    print(*paths, sep="\n")


def _default_name(spec: str) -> str:
    """The operator's name, or the function's."""
    word = spec.strip().rpartition(".py:")[2].partition(":")[0].lower()
    return word if re.fullmatch(r"[a-z][a-z0-9_]{0,99}", word) and word.split("_")[0] != "ms" else "kernel"
