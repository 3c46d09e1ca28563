"""Options and output that several commands share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

Spec = Annotated[
    str,
    typer.Argument(metavar="SPEC", help="A workload, as in matmul:m=512,n=512,k=512, or file.py:function."),
]
TargetName = Annotated[
    str, typer.Option("--target", help="cpu or cuda for this machine, or as in cpu:x86-64-v3 and cuda:sm_90.")
]
Threads = Annotated[int | None, typer.Option(help="Threads that a kernel may use; all cores by default.")]
Cache = Annotated[str, typer.Option(help="warm, or cold for inputs that will not be in cache.")]
Seed = Annotated[int, typer.Option(help="Seeds the search.")]
Address = Annotated[
    str | None, typer.Option(help="HOST:PORT or auto joins a Ray cluster; in-process uses no Ray.")
]
Space = Annotated[str | None, typer.Option("--space", help="Your space generator, as module:Class.")]
Rules = Annotated[list[str] | None, typer.Option("--rule", help="module:Class, applied before the defaults.")]
Mutators = Annotated[list[str] | None, typer.Option("--mutator", help="module:Class, beside the defaults.")]
Postprocs = Annotated[list[str] | None, typer.Option("--postproc", help="module:Class, before the defaults.")]


def with_defaults(parts: list[str] | None) -> list[str] | None:
    """The defaults come last, unless the word "default" gives their place."""
    if not parts:
        return None
    return parts if "default" in parts else [*parts, "default"]


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Cells are never read as markup, and are cut only by a terminal's edge."""
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=1000)).print(table)
