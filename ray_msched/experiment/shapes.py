"""A table of shapes, as a spreadsheet saves it: a row for each workload, a column for each parameter."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ray_msched.errors import Error
from ray_msched.experiment.source import PlacedError, read_text, unknown
from ray_msched.ir import ComputeDAG
from ray_msched.operators import list_workloads, workload
from ray_msched.operators.user_file import FILE_SPEC
from ray_msched.tuning.options import require_positive

_LABELS = ("layer", "name", "note")  # for the reader; they change nothing
_DELIMITERS = ",;\t|"
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum):?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")

Row = tuple[int, list[str]]
Table = tuple[Row, list[Row]]


def read_shapes(path: Path, default: str | None = None) -> Iterator[tuple[ComputeDAG, float]]:
    """Each row's workload and weight. `default` is the workload of rows that name none."""
    parameters = sorted({name for each in list_workloads() for name in each.parameters})
    columns = ["workload", "weight", *_LABELS, *parameters]
    delimiter, tables = _tables(path, columns, default)
    for (line, header), rows in [table for table in tables if table[1]] or tables:
        with _at(path, line):
            _check_header(header, rows, columns, default)
        for line, cells in rows:
            with _at(path, line):
                yield _row(header, cells, delimiter, default)


@contextmanager
def _at(path: Path, line: int) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise PlacedError(f"{path}, line {line}: {error}") from error


def _check_header(header: list[str], rows: list[Row], columns: list[str], default: str | None) -> None:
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


def _tables(path: Path, columns: list[str], default: str | None) -> tuple[str, list[Table]]:
    """The delimiter is the one that gives a row the most column names. Each header starts a table."""

    def known(cells: list[str]) -> int:
        is_header = not (_is_comment(cells) or any(map(_NUMBER.fullmatch, cells)))
        return is_header and len({cell.lower() for cell in cells}.intersection(columns))

    text = read_text(path)
    readings = {delimiter: list(_rows(path, text, delimiter)) for delimiter in _DELIMITERS}
    scores = {each: max((known(cells) for _, cells in rows), default=0) for each, rows in readings.items()}
    delimiter = max(scores, key=scores.__getitem__)
    if not scores[delimiter] and not (readings[delimiter] and FILE_SPEC.fullmatch(default or "")):
        raise PlacedError(
            f"{path} has no header.\nFix: begin as in workload,m,n,k,weight, and save as UTF-8."
        )
    tables: list[Table] = []
    for line, cells in readings[delimiter]:
        header = tables[-1][0][1] if tables else []
        with _at(path, line):
            _refuse_hidden_rows(cells, header, delimiter)
        if _is_comment(cells):
            continue
        is_first = not tables and known(cells) == scores[delimiter]
        if is_first or known(cells) >= min(2, sum(map(bool, cells))):
            tables.append(((line, [cell.lower() for cell in cells]), []))
        elif tables:
            tables[-1][1].append((line, cells))
    return delimiter, tables


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#")


def _refuse_hidden_rows(cells: list[str], header: list[str], delimiter: str) -> None:
    for cell in cells:
        if any(line.count(delimiter) >= max(len(header) - 1, 1) for line in cell.splitlines()[1:]):
            raise Error("a quote opens here and takes in the rows below. Close it, or write it doubled.")
    if not _is_comment(cells):
        if not header and sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) > 1:
            raise Error("this row of numbers has no header above it. Move it below one, or delete it.")
    elif header and header[0] in _LABELS and len(cells) >= len(header) and any(cells[1:]):
        raise Error(f"{cells[0]!r} could be a label or start a comment. Remove the #, or the row.")


def _rows(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    """Each with the line that it starts on."""
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for row in reader:
            if any(cells := [cell.strip(" \t\xa0\u200b\ufeff\x1a") for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise PlacedError(f"{path}, line {line}: {error}.\nFix: save it as CSV in UTF-8.") from None


def _row(
    header: list[str], cells: list[str], delimiter: str, default: str | None
) -> tuple[ComputeDAG, float]:
    names = header + [""] * len(cells)
    if stray := [cell for name, cell in zip(names, cells, strict=False) if cell and not name]:
        raise Error(f"{stray[0]!r} is in a column with no heading. Name the column, or quote its cell.")
    if any(header[len(cells) :]):
        raise Error(f"it ends before the column {header[len(cells)]!r}. Give every cell, even if empty.")
    given = {name: cell for name, cell in zip(names, cells, strict=False) if cell and name not in _LABELS}
    labels = [cell for name, cell in zip(names, cells, strict=False) if name in _LABELS]
    is_bare = given.keys() <= {"weight"} and not set(header) <= {"", "weight", *_LABELS}
    if is_bare or ("workload" not in given and any(map(_TOTAL.fullmatch, labels))):
        raise Error("it gives no workload or shape, or is a total of other rows. Fill it in, or delete it.")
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
        if delimiter != "," or (digits.endswith(".000") and name != "weight"):
            raise Error(f"{name} is {cell!r}, which reads two ways. Write it with no thousands separator.")
        digits = digits.replace(",", "")
    if not _NUMBER.fullmatch(digits):
        return cell
    number = float(digits.replace(",", "."))
    return int(number) if number.is_integer() else number
