"""Options and output that several commands share."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, TypeVar

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ray_msched.tuning.options import OPTIONS, written_type

SPACE_PARTS = ("rules", "mutators", "postprocs", "rewrites")

_Command = TypeVar("_Command", bound=Callable[..., None])

Spec = Annotated[
    str,
    typer.Argument(metavar="SPEC", help="A workload, as in matmul:m=512,n=512,k=512, or file.py:function."),
]
TargetName = Annotated[
    str, typer.Option("--target", help="cpu or cuda for this machine, or as in cpu:x86-64-v3 and cuda:sm_90.")
]


def flag(name: str) -> Any:
    """A tuning option as a flag. One that takes a list is named in the singular, and may be repeated."""
    description, word = OPTIONS[name].metadata["description"], name.replace("_", "-")
    if written_type(name) == list[str]:
        place = " They come before the default ones." if name in SPACE_PARTS else ""
        return typer.Option(f"--{word[:-1]}", help=f"{description} Repeat the flag for each.{place}")
    return typer.Option(*[f"--{word}"] if OPTIONS[name].default is False else [], help=description)


def with_flags(*names: str) -> Callable[[_Command], _Command]:
    """Offer these tuning options as flags of a command, which receives them as `**options`."""

    def decorate(command: _Command) -> _Command:
        signature = inspect.signature(command, eval_str=True)
        *own, _ = signature.parameters.values()
        added = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=OPTIONS[name].default,
                annotation=Annotated[written_type(name), flag(name)],
            )
            for name in names
        ]
        vars(command)["__signature__"] = signature.replace(parameters=[*own, *added])
        return command

    return decorate


Threads = Annotated[int | None, flag("threads")]
Cache = Annotated[str, flag("cache")]
Address = Annotated[str | None, flag("address")]


def with_default_parts(options: dict[str, Any]) -> dict[str, Any]:
    """The default rules, mutators and postprocs come last, unless the word "default" gives their place."""
    given = {name: options[name] for name in SPACE_PARTS if options[name] and "default" not in options[name]}
    return options | {name: [*parts, "default"] for name, parts in given.items()}


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Cells are never read as markup, and are cut only by a terminal's edge."""
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=1000)).print(table)
