"""Frames as files for other programs."""

from __future__ import annotations

import os
from pathlib import Path

import pandas as pd

from ray_msched.database.output import replacing
from ray_msched.errors import Error


def export(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write `.parquet`, which is exact, or `.csv`, which a spreadsheet opens safely."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".csv", ".parquet"):
        raise Error(f"Cannot tell which format {path} should have.\nFix: end its name in .csv or .parquet.")
    if any(frame.index.names):  # the keys of a groupby are data
        frame = frame.reset_index()
    with replacing(path) as partial:
        if suffix == ".parquet":
            frame.to_parquet(partial, index=False)
            return
        text = frame.select_dtypes(["category", "string", "object"]).columns
        frame = frame.copy()
        for name in text:
            frame[name] = frame[name].map(_as_text, na_action="ignore")
        # The byte-order mark is what makes Excel read UTF-8.
        frame.rename(columns=_as_text).to_csv(
            partial, index=False, encoding="utf-8-sig", lineterminator="\r\n"
        )


def _as_text(value: object) -> object:
    """An apostrophe keeps a spreadsheet from running the cell as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
