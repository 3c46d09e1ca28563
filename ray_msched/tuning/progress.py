"""Progress: in place on a terminal or in a notebook, and plain lines on standard error anywhere else."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from ray_msched.database import Record
from ray_msched.ir.bands import typical_flops
from ray_msched.search import MeasureCallback, TaskStatus

_LINE_EVERY = 16  # trials, when none of them is a new best


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.4g} {unit}"


@contextmanager
def show_progress(trials: int | None) -> Iterator[MeasureCallback]:
    console = Console(stderr=True)
    if console.is_jupyter:
        cell = _Cell()
        try:
            yield cell
        finally:
            cell.draw()
        return
    if not console.is_interactive:
        yield _Lines()
        return
    columns = [TextColumn("{task.description}", markup=False), BarColumn(20), TimeElapsedColumn()]
    columns.append(TextColumn("{task.fields[state]}", markup=False))
    # No refresh thread: it would disturb timings.
    with Progress(*columns, console=console, auto_refresh=False, redirect_stdout=False) as progress:
        bars = _Bars(progress, trials)
        yield bars
        bars.finish()


class _Lines:
    def apply(self, task: TaskStatus, record: Record) -> None:
        if record.seconds == task.best_seconds or task.trials % _LINE_EVERY == 0:
            print(f"{record.elapsed:6.1f} s  {_label(task)}  {_state(task)}", file=sys.stderr, flush=True)


class _Cell:
    """One output of a notebook's cell, replaced as trials arrive. It needs no widgets."""

    def __init__(self) -> None:
        from IPython.display import display

        self._output = display({"text/plain": "starting"}, raw=True, display_id=True)
        self._lines: dict[TaskStatus, str] = {}
        self._drawn = 0.0

    def apply(self, task: TaskStatus, record: Record) -> None:
        self._lines[task] = f"{record.elapsed:6.1f} s  {_label(task)}  {_state(task)}"
        if time.monotonic() - self._drawn > 0.1:
            self.draw()

    def draw(self) -> None:
        self._drawn = time.monotonic()
        self._output.update({"text/plain": "\n".join(self._lines.values())}, raw=True)


class _Bars:
    def __init__(self, progress: Progress, trials: int | None) -> None:
        self._progress = progress
        self._total = progress.add_task("starting", total=trials, state="")
        self._rows: dict[TaskStatus, TaskID] = {}
        self._drawn = 0.0

    def apply(self, task: TaskStatus, record: Record) -> None:
        progress = self._progress
        if task not in self._rows:
            self._rows[task] = progress.add_task("", total=None, state="") if self._rows else self._total
        name = f"{task.dag.name[:28]} {task.arm or ''}".strip()
        progress.update(self._rows[task], description=name, state=_state(task))
        progress.advance(self._total)
        if time.monotonic() - self._drawn > 0.1:
            self._drawn = time.monotonic()
            progress.refresh()

    def finish(self) -> None:
        for task, row in self._rows.items():
            self._progress.update(row, total=task.trials, completed=task.trials, state=_state(task))


def _label(task: TaskStatus) -> str:
    return f"{task.dag.name}  {task.target.isa}  {task.arm}" if task.arm else task.dag.name


def _state(task: TaskStatus) -> str:
    text = f"{task.trials} trial{'s' * (task.trials != 1)}" + (
        f", {task.failed} failed" if task.failed else ""
    )
    if task.best_seconds == math.inf:
        return text
    gflops = typical_flops(task.dag) / task.best_seconds / 1e9
    return f"{text}, best {duration(task.best_seconds)}, {gflops:.1f} GFLOP/s"
