"""Which record is best.

The least of many noisy first timings is a lucky one, so finalists are timed again. A record's standing,
which an index keeps sorted, is:

- for a finalist, its repeat timing;
- for one that its own run passed over, having a finalist with a first timing as good: no better than
  that run's best finalist, since its own luck was never tested;
- for any other, its first timing plus a margin, so that a clear gain counts even if its run was cut short;
- for a failure, none.
"""

from __future__ import annotations

import sqlite3

FIRST_TIMING_MARGIN = 1.05


def initial_standing(status: str, seconds: float | None) -> float | None:
    return seconds * FIRST_TIMING_MARGIN if status == "ok" and seconds is not None and seconds > 0 else None


def settle(connection: sqlite3.Connection, run: int, task: int) -> None:
    """Bring the standings of one run's records in a task up to date with its repeat timings."""
    scope = {"run": run, "task": task, "margin": FIRST_TIMING_MARGIN}
    first, repeat = connection.execute(
        """SELECT min(seconds), min(confirmed_seconds) FROM records INDEXED BY records_by_run
        WHERE run = :run AND task = :task AND status = 'ok' AND confirmed_seconds > 0""",
        scope,
    ).fetchone()
    standing = """CASE
        WHEN status != 'ok' THEN NULL
        WHEN confirmed_seconds > 0 THEN confirmed_seconds
        WHEN seconds >= :first AND seconds > 0 THEN max(seconds, :repeat) * :margin
        WHEN seconds > 0 THEN seconds * :margin
    END"""
    connection.execute(
        f"""UPDATE records INDEXED BY records_by_run SET standing = {standing}
        WHERE run = :run AND task = :task AND standing IS NOT {standing}""",
        scope | {"first": first, "repeat": repeat},
    )
