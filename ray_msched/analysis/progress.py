"""How quickly each arm gets there, and at what cost."""

from __future__ import annotations

import numpy as np
import pandas as pd

from ray_msched.analysis.summaries import (
    COSTS,
    SEARCH,
    TASK,
    arm_columns,
    best_so_far,
    check_fraction,
    grouped,
    with_study,
)
from ray_msched.errors import Error

CLOCKS = ("trials", "own_seconds", "wall_seconds")

_POINTS = 256  # of a curve


def convergence(frame: pd.DataFrame, by: str = "trials", *, band: float = 0.5) -> pd.DataFrame:
    """Per task and arm, the median of its searches' best times, and the `band` of them that lies around it.

    `by` is "trials", "own_seconds" or "wall_seconds". A search that has ended keeps its last value.
    """
    if by not in CLOCKS:
        raise Error(f"Cannot follow convergence by {by!r}.\nFix: use one of {', '.join(map(repr, CLOCKS))}.")
    check_fraction("band", band)
    keys, parts = [*TASK, *arm_columns(frame)], []
    for values, arm in grouped(best_so_far(frame).dropna(subset=by), keys):
        points = np.unique(arm[by])
        points = points[np.unique(np.geomspace(1, len(points), _POINTS).round().astype(int) - 1)]
        curves = np.array([_at(points, search, by) for _, search in grouped(arm, SEARCH)])
        # A search with no kernel yet counts as slowest, and interpolating would make NaN of that.
        low, high = np.quantile(curves, [0.5 - band / 2, 0.5 + band / 2], axis=0, method="inverted_cdf")
        times = {"best_seconds": np.median(curves, axis=0), "low_seconds": low, "high_seconds": high}
        optimum = (arm["share_of_optimum"] * arm["best_seconds"]).max()
        part = pd.DataFrame({**dict(zip(keys, values, strict=True)), by: points, **times}).replace(
            np.inf, np.nan
        )
        parts.append(part.assign(share_of_optimum=optimum / part["best_seconds"], searches=len(curves)))
    columns = [*keys, by, "best_seconds", "low_seconds", "high_seconds", "share_of_optimum", "searches"]
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=columns)


def trials_to_reach(frame: pd.DataFrame, within: float = 0.05) -> pd.DataFrame:
    """Per task and arm, the median `trials` and `own_seconds` until its best is so near the optimum.

    Where the optimum is not known, the task's best audited time stands for it. A search that never got
    there counts as infinity; `reached` is the share of those that did.
    """
    check_fraction("margin", within)
    curves, keys = best_so_far(frame), [*TASK, *arm_columns(frame)]
    optimum = (curves["share_of_optimum"] * curves["best_seconds"]).fillna(
        grouped(curves, TASK)["best_seconds"].transform("min")
    )
    is_near = curves["best_seconds"] <= (1 + within) * optimum
    needed = curves.assign(
        **{name: curves[name].where(is_near, np.inf) for name in ("trials", "own_seconds")}
    )
    searches = grouped(needed, SEARCH)[["trials", "own_seconds"]].min().reset_index()
    table = grouped(searches.assign(reached=np.isfinite(searches["trials"])), keys).agg(
        searches=("reached", "size"),
        reached=("reached", "mean"),
        trials=("trials", "median"),
        own_seconds=("own_seconds", "median"),
    )
    return table.reset_index().sort_values([*TASK, "trials"], kind="stable", ignore_index=True)


def arm_costs(frame: pd.DataFrame) -> pd.DataFrame:
    """Per arm, the mean seconds that a trial took in the strategy, the model, the compiler and the runner."""
    arms = grouped(with_study(frame), arm_columns(frame))
    table = arms[COSTS].mean()
    return table.assign(own_seconds=table.sum(axis=1), trials=arms.size()).reset_index()


def _at(points: np.ndarray, search: pd.DataFrame, by: str) -> np.ndarray:
    seconds = np.concatenate([[np.inf], search["best_seconds"].fillna(np.inf)])
    return seconds[np.searchsorted(search[by], points, side="right")]
