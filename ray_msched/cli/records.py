"""`ray-msched report` and `ray-msched db merge|export|import`."""

from __future__ import annotations

import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from ray_msched.errors import Error
from ray_msched.tuning import options

DEFAULT_DB = Path(options.DEFAULT_DB)
Destination = Annotated[Path, typer.Option("--db", help="The database to add to; created if need be.")]

db_app = typer.Typer(
    help="Move records between databases and files.", no_args_is_help=True, rich_markup_mode=None
)


def register(app: typer.Typer) -> None:
    app.command()(report)
    app.add_typer(db_app, name="db")


def report(
    databases: Annotated[list[Path] | None, typer.Argument(help="tuning.db by default.")] = None,
    db: Annotated[list[Path] | None, typer.Option(help="A database; the same as naming it above.")] = None,
    out: Annotated[Path, typer.Option(help="The page to write.")] = Path("report.html"),
) -> None:
    """Write plots, tables, the best schedules and their source as one HTML page."""
    from ray_msched import analysis

    paths = (databases or []) + (db or [])
    print(f"Wrote {analysis.write_report(paths or DEFAULT_DB, out)}")


@db_app.command("merge")
def merge_databases(
    sources: Annotated[list[Path], typer.Argument(help="Databases to read; they are not changed.")],
    db: Destination = DEFAULT_DB,
) -> None:
    """Add other databases' records. Merging twice adds nothing."""
    from ray_msched.database import merge

    print(f"Added {merge(sources, db)} records to {db}")


@db_app.command("export")
def export_records(
    out: Annotated[Path, typer.Option(help=".jsonl for everything; .csv or .parquet for the trial frame.")],
    db: Annotated[Path, typer.Option(help="The database to read.")] = DEFAULT_DB,
) -> None:
    """Write a database as JSON lines, CSV or Parquet."""
    if out.suffix.lower() in (".jsonl", ".ndjson"):
        from ray_msched.database import export_jsonl

        count = export_jsonl(db, out)
    elif out.suffix.lower() in (".csv", ".parquet"):
        from ray_msched import analysis

        frame = analysis.load(db)
        analysis.export(frame, out)
        count = len(frame)
    else:
        raise Error(f"Cannot tell which format {out} should have.\nFix: end it in .jsonl, .csv or .parquet.")
    print(f"Wrote {count} records to {out}")


@db_app.command("import")
def import_records(
    file: Annotated[Path, typer.Argument(help="JSON lines, as `db export` writes them.")],
    db: Destination = DEFAULT_DB,
) -> None:
    """Validate a JSON-lines export and add its records. Importing twice adds nothing."""
    from ray_msched.database import DatabaseWarning, import_jsonl

    with warnings.catch_warnings(record=True, action="always", category=DatabaseWarning) as caught:
        added = import_jsonl(file, db)
    for warning in caught:
        print(f"warning: {warning.message}", file=sys.stderr)
    print(f"Added {added} records to {db}")
