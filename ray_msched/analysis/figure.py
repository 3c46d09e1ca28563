"""What the plots share. Figures are made without pyplot, so they need no display and leave no state."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from ray_msched.analysis.summaries import grouped

MAX_PANELS = 12


class Picture(Figure):
    def png(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=110)
        return buffer.getvalue()

    _repr_png_ = png  # shows in a notebook


def panels(
    table: pd.DataFrame, keys: Sequence[str], *, columns: int = 3, width: float = 4.6
) -> tuple[Picture, list[tuple[Axes, pd.DataFrame]]]:
    """A titled panel for each group of `keys`, with the group's rows."""
    groups = grouped(table, keys)
    count = min(groups.ngroups, MAX_PANELS)
    columns = max(min(columns, count), 1)
    rows = max(math.ceil(count / columns), 1)
    figure = Picture(figsize=(max(width * columns, 6.4), 3.5 * rows), layout="constrained")
    if count == 0:
        figure.text(0.5, 0.5, "Nothing to show", ha="center", color="grey")
    elif count < groups.ngroups:
        figure.suptitle(f"The first {count} of {groups.ngroups}; select rows of the frame to see others")
    found = []
    for position, (values, part) in zip(range(count), groups, strict=False):
        axes = figure.add_subplot(rows, columns, position + 1)
        lines = [
            label(value, 56)
            for key, value in zip(keys, values, strict=True)
            if (key, value) != ("cache", "warm")
        ]
        axes.set_title("\n".join(lines), fontsize=9)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
        found.append((axes, part))
    return figure, found


def series(
    table: pd.DataFrame, keys: Sequence[str], whole: pd.DataFrame
) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Each group's label, colour and rows. A group has one colour in all the panels of `whole`."""
    order = [_name(values) for values in whole[list(keys)].drop_duplicates().itertuples(index=False)]
    for values, part in grouped(table, keys):
        yield label(_name(values), 40), f"C{sorted(order).index(_name(values)) % 10}", part


def label(value: object, length: int) -> str:
    """Any name as one short line that matplotlib will not take for mathematics."""
    text = "".join(character if character.isprintable() else " " for character in str(value))
    return (text if len(text) <= length else text[: length - 1] + "…").replace("$", r"\$")


def log_scale(axes: Axes, which: str) -> None:
    """With plain numbers, and enough of them where the data span little."""
    axes.set(**{f"{which}scale": "log"})
    axis = getattr(axes, f"{which}axis")
    low, high = axis.get_view_interval()
    axis.set_major_locator(
        LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5) if high > 5 * low else range(1, 10))
    )
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def legend(
    axes: Axes, handles: dict[str, Any], *, outside: bool = False, corner: str = "upper right"
) -> None:
    """The first entries: as many as there are colours, and one more."""
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if outside else {"loc": corner}
    names = [f" {name}" for name in handles]  # matplotlib hides a name that begins with an underscore
    axes.legend(list(handles.values())[:11], names[:11], fontsize=8, framealpha=0.7, **place)


def _name(values: Sequence[Any]) -> str:
    return ", ".join(str(value) for value in values if not pd.isna(value)) or "unnamed"
