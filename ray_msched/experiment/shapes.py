"""A table of shapes, as a spreadsheet saves it: a row for each workload, a column for each parameter."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from ray_msched.errors import Error
from ray_msched.experiment.source import PlacedError, read_text, unknown
from ray_msched.ir import ComputeDAG
from ray_msched.operators import list_workloads, workload
from ray_msched.operators.user_file import FILE_SPEC
from ray_msched.tuning.options import require_positive

_LABELS = ("layer", "name", "note")  # for the reader; they change nothing
_DELIMITERS = ",;\t|"

Row = tuple[int, list[str]]


def read_shapes(path: Path, default: str | None = None) -> Iterator[tuple[ComputeDAG, float]]:
    """Each row's workload and weight. `default` is the workload of rows that name none."""
    parameters = sorted({name for each in list_workloads() for name in each.parameters})
    columns = ["workload", "weight", *_LABELS, *parameters]
    delimiter, (line, header), rows = _table(path, columns, default)
    try:
        for name in filter(None, header):
            if header.count(name) > 1:
                raise Error(f"the column {name!r} appears twice. Keep one.")
        names = [default or "", *(cell for _, cells in rows for cell in cells)]
        if not any(map(FILE_SPEC.fullmatch, names)):  # a user's function has parameters of its own
            for name in header:
                if name and name not in columns:
                    raise Error(unknown("column", name, columns))
        if not rows:
            raise Error("no row follows the header. Add one for each workload.")
        for line, cells in rows:  # noqa: B007 (the error below names it)
            yield _row(header, cells, delimiter, default)
    except Error as error:
        raise PlacedError(f"{path}, line {line}: {error}") from error


def _table(path: Path, columns: list[str], default: str | None) -> tuple[str, Row, list[Row]]:
    """The header is the row, and the delimiter the one, that gives the most column names."""
    text = read_text(path)
    tables = {delimiter: _rows(path, text, delimiter) for delimiter in _DELIMITERS}
    known, delimiter, place = max(
        (
            (len({cell.lower() for cell in cells}.intersection(columns)), delimiter, place)
            for delimiter, rows in tables.items()
            for place, (_, cells) in enumerate(rows)
        ),
        key=lambda choice: choice[0],
        default=(0, ",", 0),
    )
    rows = tables[delimiter]
    if not known and not (rows and FILE_SPEC.fullmatch(default or "")):
        raise PlacedError(
            f"{path} has no header.\nFix: begin as in workload,m,n,k,weight, and save as UTF-8."
        )
    header = [cell.lower() for cell in rows[place][1]]
    body = [row for row in rows[place + 1 :] if [cell.lower() for cell in row[1]] != header]
    return delimiter, (rows[place][0], header), body


def _rows(path: Path, text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip(" \t\xa0\u200b\ufeff\x1a") for cell in row]) for row in reader]
    except csv.Error as error:
        raise PlacedError(
            f"{path}, line {reader.line_num}: {error}.\nFix: save it as CSV in UTF-8."
        ) from None
    return [(line, cells) for line, cells in rows if any(cells) and not cells[0].startswith("#")]


def _row(
    header: list[str], cells: list[str], delimiter: str, default: str | None
) -> tuple[ComputeDAG, float]:
    names = header + [""] * len(cells)
    if stray := [cell for name, cell in zip(names, cells, strict=False) if cell and not name]:
        raise Error(f"{stray[0]!r} is in a column with no heading. Name the column, or quote its cell.")
    if any(header[len(cells) :]):
        raise Error(f"it ends before the column {header[len(cells)]!r}. Give every cell, even if empty.")
    given = {name: cell for name, cell in zip(names, cells, strict=False) if cell and name not in _LABELS}
    spec = given.pop("workload", default)
    if spec is None:
        raise Error("it names no workload. Fill the column 'workload', or give workload= beside csv=.")
    values = {name: _value(name, cell, delimiter) for name, cell in given.items()}
    weight = values.pop("weight", 1)
    require_positive("weight", weight)
    has_arguments = match["arguments"] if (match := FILE_SPEC.fullmatch(spec)) else ":" in spec
    arguments = ",".join(f"{name}={value}" for name, value in values.items())
    return workload(f"{spec}{',' if has_arguments else ':'}{arguments}" if values else spec), float(weight)


def _value(name: str, cell: str, delimiter: str) -> int | float | str:
    """A number however it is spelled, or else the text."""
    digits = re.sub(r"(?<=\d)[\s'’](?=\d{3}\b)", "", cell)
    if re.fullmatch(r"[1-9]\d{0,2}([.,]\d{3})+", digits):
        if delimiter != ",":
            raise Error(f"{name} is {cell!r}, which reads two ways. Write it with no thousands separator.")
        digits = digits.replace(",", "")
    if not re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", digits):
        return cell
    number = float(digits.replace(",", "."))
    return int(number) if number.is_integer() else number
