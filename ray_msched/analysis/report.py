"""Everything about some databases on one HTML page that needs no other file and runs no script."""

from __future__ import annotations

import base64
import math
import os
import warnings
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

from ray_msched.analysis import plots, progress, significance, summaries
from ray_msched.analysis.figure import Picture
from ray_msched.analysis.frame import Paths, as_paths, load, load_runs
from ray_msched.analysis.sizes import plot_sizes
from ray_msched.codegen import generate
from ray_msched.database import Database
from ray_msched.database.output import replacing
from ray_msched.errors import Error
from ray_msched.schedule import Schedule, Trace

_MAX_ROWS = 200
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Tuning report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #d0d7de }
h3 { font-size: 1rem; margin-bottom: .3rem; overflow-wrap: anywhere }
p { color: #59636e }
img { display: block; margin-top: 1rem; max-width: 100% }
.table { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .7rem; text-align: left; border-bottom: 1px solid #d0d7de }
pre { background: #f6f8fa; padding: 1rem; overflow: auto; max-height: 36rem; font-size: 13px }
summary { cursor: pointer }
</style>
<h1>Tuning report</h1>
"""


def write_report(dbs: Paths, path: str | os.PathLike[str]) -> Path:
    """Write the tables, plots, best schedules and their source, and return the page's path."""
    paths = as_paths(dbs)
    frame = load(paths)
    with replacing(path) as partial, partial.open("w", encoding="utf-8", errors="backslashreplace") as page:
        page.write(_HEAD)
        names = ", ".join(dict.fromkeys(Path(each).name for each in paths))
        failed = (frame["status"] != "ok").sum()
        page.write(_note(f"{names}: {len(frame):,} trials, of which {failed:,} failed."))
        if len(frame):
            page.writelines(f"{part}\n" for part in _sections(frame, load_runs(paths)))
        page.write("</html>\n")
    return Path(path).expanduser()


def _sections(frame: pd.DataFrame, runs: pd.DataFrame) -> Iterator[str]:
    winners = summaries.best(frame)
    if len(ranks := significance.rank_arms(frame)) > 1:
        yield from _comparison(frame, ranks)
    yield "<h2>Best kernels</h2>"
    shown = winners.assign(timed_again=winners["confirmed_seconds"].notna().map({True: "yes", False: "no"}))
    yield _table(shown[[*summaries.TASK, "best_seconds", "best_gflops", "timed_again", "trial", "origin"]])
    if frame["by_size"].notna().any():
        yield "<h2>Speed against size</h2>"
        yield _image(plot_sizes(frame), "The best kernels' speed at each size that was timed")
    yield "<h2>Convergence</h2>"
    yield _image(plots.plot_convergence(frame), "Best time so far, by trial")
    yield _image(plots.plot_convergence(frame, "own_seconds"), "Best time so far, by the search's own time")
    if not summaries.best_so_far(frame).dropna(subset="best_seconds")["audited"].all():
        yield _note("Some searches were never audited. Their curves show first timings, which flatter.")
    yield "<h2>Predicted against measured</h2>"
    yield _image(plots.plot_predictions(frame), "The cost model's scores against measured times")
    yield "<h2>Roofline</h2>"
    yield _image(plots.plot_roofline(frame), "Speed against arithmetic intensity")
    yield "<h2>Where the time went</h2>"
    yield _table(summaries.wall_time(frame))
    yield _image(plots.plot_timeline(frame), "When each node was measuring")
    yield "<h2>Failures</h2>"
    yield _table(summaries.failures(frame).drop(columns="cause"))
    yield "<h2>Best schedules</h2>"
    for winner in winners.to_dict("records"):
        title = f"{winner['workload']} on {winner['target']}, {winner['cache']} cache"
        yield f"<h3>{escape(title)}</h3>"
        try:
            yield from _schedule(winner)
        except Error as error:
            yield _note(f"This schedule cannot be shown: {error}")
    yield "<h2>Runs</h2>"
    for _, run in runs.tail(_MAX_ROWS).iterrows():
        lines = (f"{name}: {value}" for name, value in run.dropna().items())
        yield _folded(run["run"], "\n".join(lines))


def _comparison(frame: pd.DataFrame, ranks: pd.DataFrame) -> Iterator[str]:
    yield "<h2>Arms</h2>"
    yield f"<p><strong>{escape(significance.verdict(frame))}</strong></p>"
    yield _table(ranks)
    yield _note("Paired tests, corrected for their number.")
    yield _table(significance.paired_tests(frame))
    yield _note("The geometric mean of each arm's searches, with its 95% confidence interval.")
    yield _table(summaries.compare_arms(frame))
    yield _note(
        "The median effort to come within 5% of the optimum or, where that is unknown, of the best found."
    )
    yield _table(progress.trials_to_reach(frame))
    yield _note("What a trial costs.")
    yield _table(progress.arm_costs(frame))


def _schedule(winner: dict[Any, Any]) -> Iterator[str]:
    with Database(winner["database"], readonly=True) as database:
        record = database.record(winner["id"])
        dag = database.workload(record.workload)
        target = next(target for target in database.targets(dag) if target.key == record.target)
    if record.trace is None:
        raise Error("its record has no trace.")

    trace, schedule = Trace.from_json(record.trace), Schedule(dag)
    trace.apply_to_schedule(schedule)
    yield _folded("Loop nest", str(schedule))
    yield _folded("Trace", trace.as_python())
    program = generate(schedule, target)
    if program.digest != record.program:
        yield _note("This release generates other source for this schedule than the source that was timed.")
    yield _folded("Source", program.source)


def _table(table: pd.DataFrame) -> str:
    if table.empty:
        return _note("None.")
    if "cache" in table and (table["cache"] == "warm").all():
        table = table.drop(columns="cache")
    head = "".join(
        f"<th>{escape(name.removesuffix('_seconds').replace('_', ' '))}</th>" for name in table.columns
    )
    rows = table.head(_MAX_ROWS).itertuples(index=False)
    body = "".join(f"<tr>{''.join(map(_cell, table.columns, row))}</tr>\n" for row in rows)
    rest = _note(f"{len(table) - _MAX_ROWS:,} more rows are left out.") if len(table) > _MAX_ROWS else ""
    return f'<div class="table"><table>\n<tr>{head}</tr>\n{body}</table></div>{rest}'


def _cell(column: str, value: Any) -> str:
    if pd.isna(value):
        text = ""
    elif value == math.inf:
        text = "never"
    elif column.endswith("_seconds"):
        scale, unit = (1, "s") if value >= 1 else (1e3, "ms") if value >= 1e-3 else (1e6, "µs")
        text = f"{value * scale:.4g}\N{NO-BREAK SPACE}{unit}"
    elif column in ("share", "reached"):
        text = f"{value:.1%}"
    else:
        text = f"{value:.4g}" if isinstance(value, float) else str(value)[:400]
    return f"<td>{escape(text)}</td>"


def _image(picture: Picture, description: str) -> str:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the tables have every name in full
        png = base64.b64encode(picture.png()).decode()
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{png}">'


def _folded(title: str, text: str) -> str:
    return f"<details><summary>{escape(title)}</summary><pre>{escape(text)}</pre></details>"


def _note(text: str) -> str:
    return f"<p>{escape(text)}</p>"
