"""Pictures of the trial frame. Each function returns a matplotlib figure."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.patches import Patch

from ray_msched.analysis.figure import Picture, label, legend, log_scale, panels, series
from ray_msched.analysis.progress import convergence
from ray_msched.analysis.summaries import TASK, arm_columns, best

_CLOCKS = {"trials": "trials", "own_seconds": "the search's own time (s)", "wall_seconds": "wall time (s)"}
_MAX_POINTS = 2000  # per panel or node; more only hide each other


def plot_convergence(frame: pd.DataFrame, by: str = "trials") -> Picture:
    """Each arm's median best so far, with the middle half of its searches, as `convergence` gives them.

    Where the optimum is known, speeds are shown as shares of it.
    """
    curves = convergence(frame, by).dropna(subset="best_seconds")
    figure, tasks = panels(curves, TASK)
    for axes, task in tasks:
        handles, optimum = {}, (task["share_of_optimum"] * task["best_seconds"]).max()
        for name, colour, arm in series(task, arm_columns(frame), curves):
            middle, low, high = (
                optimum / arm[column] if optimum > 0 else arm[column] * 1e3
                for column in ("best_seconds", "low_seconds", "high_seconds")
            )
            (handles[name],) = axes.step(arm[by], middle, ".-", where="post", color=colour, markevery=[-1])
            axes.fill_between(arm[by], low, high, step="post", color=colour, alpha=0.15, linewidth=0)
        axes.set(
            xlabel=_CLOCKS[by], ylabel="share of the optimum's speed" if optimum > 0 else "best so far (ms)"
        )
        axes.set_xlim(left=0)
        if not optimum > 0:
            log_scale(axes, "y")
        legend(axes, handles, corner="lower right" if optimum > 0 else "upper right")
    return figure


def plot_predictions(frame: pd.DataFrame) -> Picture:
    """The score that each trial had before it was measured, against its time. A panel per task and model."""
    scored = frame.dropna(subset=["predicted", "seconds"])
    figure, tasks = panels(
        scored.assign(cost_model=scored["cost_model"].astype("string").fillna("")), [*TASK, "cost_model"]
    )
    for axes, task in tasks:
        shown = _thinned(task)
        axes.scatter(shown["predicted"], shown["seconds"] * 1e3, s=10, alpha=0.5, linewidths=0)
        agreement = ""
        if min(task["predicted"].nunique(), task["seconds"].nunique()) > 1:
            agreement = f"; rank correlation {-task['predicted'].rank().corr(task['seconds'].rank()):.2f}"
        axes.set(xlabel=f"score (higher is faster){agreement}", ylabel="measured (ms)")
        log_scale(axes, "y")
    return figure


def plot_roofline(
    frame: pd.DataFrame, *, peak_gflops: float | None = None, peak_gbytes: float | None = None
) -> Picture:
    """Speed against arithmetic per byte of input and output, with each workload's best as a star.

    Give the device's peak GFLOP/s and GB/s for a true roof; otherwise the highest seen are drawn.
    """
    trials = frame[(frame["gflops"] > 0) & (frame["bytes"] > 0)]
    trials = trials.assign(intensity=trials["flops"] / trials["bytes"])
    figure, devices = panels(trials, ["target", "cache"], columns=1, width=9)
    for axes, device in devices:
        winners = best(device)
        handles = {}
        for name, colour, workload in series(device, ["workload"], trials):
            shown, winner = (
                _thinned(workload, 200),
                winners[winners["workload"] == workload["workload"].iloc[0]],
            )
            axes.scatter(shown["intensity"], shown["gflops"], s=8, alpha=0.25, color=colour, linewidths=0)
            handles[name] = axes.scatter(
                winner["intensity"], winner["best_gflops"], s=110, marker="*", color=colour
            )
        compute = peak_gflops or winners["best_gflops"].max()
        memory = peak_gbytes or (winners["best_gflops"] / winners["intensity"]).max()
        span = [*winners["intensity"], compute / memory]
        intensity = np.array([min(span) / 4, compute / memory, max(span) * 4])
        (roof,) = axes.plot(intensity, np.minimum(compute, memory * intensity), "--", color="grey")
        limits = f"{compute:.3g} GFLOP/s{'' if peak_gflops else ' seen'}, "
        limits += f"{memory:.3g} GB/s{'' if peak_gbytes else ' seen'}"
        axes.set(xlabel="operations per byte", ylabel="GFLOP/s")
        log_scale(axes, "x")
        log_scale(axes, "y")
        legend(axes, {f"roof: {limits}": roof} | handles, outside=True)
    return figure


def plot_timeline(frame: pd.DataFrame) -> Picture:
    """When each node was checking and timing. A panel per run; gaps are time in which it measured nothing."""
    trials = frame.dropna(subset=["started", "run_seconds"])
    figure, runs = panels(trials, ["run"], columns=1, width=9)
    colours = {"ok": "C0", "failed": "C3"}
    for axes, run in runs:
        start = (run["started"] - run["started"].min()).dt.total_seconds()
        run = run.assign(start=start, node=run["node"].astype("string").fillna("unnamed"))
        names = []
        for row, (name, node) in enumerate(run.groupby("node")):
            names.append(label(name, 30))
            axes.broken_barh(
                node[["start", "run_seconds"]].to_numpy().tolist(),
                (row - 0.35, 0.7),
                facecolors=np.where(node["status"] == "ok", colours["ok"], colours["failed"]).tolist(),
                linewidth=0,
            )
        every = -(-len(names) // 16)
        axes.set_yticks(range(0, len(names), every), names[::every], fontsize=8)
        axes.set(xlabel="seconds since the first measurement", ylim=(len(names), -1))
        legend(axes, {name: Patch(color=colour) for name, colour in colours.items()}, outside=True)
    return figure


def _thinned(trials: pd.DataFrame, limit: int = _MAX_POINTS) -> pd.DataFrame:
    return trials.sample(limit, random_state=0) if len(trials) > limit else trials
