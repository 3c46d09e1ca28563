"""Draws docs/speed-ups.png from the tables of docs/performance.md: `python -m experiments.bench.picture`."""

from __future__ import annotations

import re
import statistics

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from experiments.bench.plan import REPOSITORY

# A row of the picture -> the section of the page, and the column of its first table.
ROWS = {
    "Operators and matmuls,\nagainst PyTorch or NumPy": ("Kernels", "Speed-up"),
    "The same against TVM,\nin a twentieth of its time": ("Against TVM", "Twentieth speed-up"),
    "Real work,\nagainst the fastest peer": ("Real work", "Speed-up"),
    "Ranges of sizes,\nagainst PyTorch": ("Sizes that vary", "Against PyTorch"),
    "Whole models,\nagainst the fastest peer": ("Whole models", "Speed-up"),
}


def speed_ups(page: str, section: str, column: str) -> list[float]:
    """Each case's. Rows of means, which are in bold, are left out."""
    table = re.search(r"(^\|.*\n)+", page.partition(f"\n## {section}\n")[2], re.MULTILINE)
    assert table, f"performance.md has no table under {section}"
    header, _, *rows = ([cell.strip() for cell in line.split("|")] for line in table[0].splitlines())
    return [float(row[header.index(column)].removesuffix("×")) for row in rows if not row[1].startswith("**")]


def draw(page: str) -> Figure:
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.add_subplot(
        xscale="log", xlabel="Speed-up. A dot is a case, a bar their geometric mean, and red a loss."
    )
    for place, source in enumerate(ROWS.values()):
        ratios = sorted(speed_ups(page, *source))
        heights = [place + 0.13 * (number % 3 - 1) for number in range(len(ratios))]
        axes.scatter(ratios, heights, 22, ["C3" if ratio < 1 else "C0" for ratio in ratios], alpha=0.8)
        axes.vlines(statistics.geometric_mean(ratios), place - 0.33, place + 0.33, "black", linewidth=2)
    axes.axvline(1, color="grey", linestyle="--", zorder=0)
    axes.set_xticks(ticks := (0.7, 1, 1.5, 2, 3, 5, 10), [f"{tick:g}×" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(ROWS)), list(ROWS))
    axes.invert_yaxis()
    return figure


if __name__ == "__main__":
    docs = REPOSITORY / "docs"
    draw((docs / "performance.md").read_text("utf-8")).savefig(docs / "speed-ups.png", dpi=110)
