"""Trials of workloads whose sizes vary, size by size."""

from __future__ import annotations

import functools
import json

import pandas as pd

from ray_msched.analysis.figure import Picture, legend, log_scale, panels, series
from ray_msched.analysis.summaries import best
from ray_msched.database import Database


def by_size(frame: pd.DataFrame) -> pd.DataFrame:
    """A row for each size that a trial was timed at, with its `seconds`, `gflops` and `size.NAME`."""

    @functools.cache
    def flops(path: str, workload: str, point: tuple[tuple[str, int], ...]) -> int:
        with Database(path, readonly=True) as database:
            dag = database.workload(workload)
        return dag.at(
            {size.name: value for size, (_, value) in zip(dag.sizes, point, strict=True)}
        ).flop_count

    rows = []
    for trial in frame.dropna(subset=["by_size", "seconds"]).to_dict("records"):
        for text, seconds in json.loads(trial["by_size"]).items():
            point = tuple(
                (name, int(value)) for name, _, value in (pair.partition("=") for pair in text.split())
            )
            count = flops(trial["database"], trial["workload_hash"], point)
            own = {"sizes": text, "seconds": seconds, "flops": count, "gflops": count / seconds / 1e9}
            rows.append(trial | own | {f"size.{name}": value for name, value in point})
    return pd.DataFrame(rows, columns=None if rows else [*frame.columns, "sizes"])


def plot_sizes(frame: pd.DataFrame) -> Picture:
    """The speed of each band's best kernel at the sizes where it was timed. A panel per workload."""
    winners = best(frame)[["database", "id"]].astype({"database": str})
    timings = by_size(frame.astype({"database": str}).merge(winners))
    timings["band"] = timings["workload"]
    timings["workload"] = timings["band"].astype(str).str.replace(r" \[[^[]*≤\d+\]$", "", regex=True)
    figure, tasks = panels(timings, ["workload", "target", "cache"])
    for axes, task in tasks:
        sizes = task.filter(like="size.").dropna(axis=1, how="all")
        task = task.assign(size=sizes.prod(axis=1)).sort_values("size")
        handles = {}
        for name, colour, band in series(task, ["band"], timings):
            (handles[name],) = axes.plot(band["size"], band["gflops"], "o-", color=colour)
        axes.set(xlabel=" × ".join(str(name).removeprefix("size.") for name in sizes), ylabel="GFLOP/s")
        axes.set_ylim(bottom=0)
        log_scale(axes, "x")
        legend(axes, handles, corner="lower right")
    return figure
