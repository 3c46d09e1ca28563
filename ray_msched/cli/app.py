"""The `ray-msched` command."""

from __future__ import annotations

import os
import sys
from importlib import metadata
from typing import Annotated

import typer

from ray_msched.cli import (
    doctor,
    experiment,
    kernel,
    model,
    record,
    records,
    space,
    submit,
    tune,
    workloads,
)
from ray_msched.errors import Error

app = typer.Typer(
    help="Find fast kernels for tensor computations, on the hardware that will run them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (tune.tune, kernel.show, kernel.export, space.space, workloads.workloads, doctor.doctor):
    app.command()(command)
app.command()(experiment.run)
app.command()(record.record)
app.command()(submit.submit)
app.command(hidden=True)(submit.head)
records.register(app)
app.add_typer(model.model_app, name="model")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"ray-msched {metadata.version('ray-msched')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    sys.path.append(os.getcwd())  # for module:Class
    try:
        app(arguments, prog_name="ray-msched")
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
