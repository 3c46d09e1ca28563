"""Tables computed from the trial frame, or from any selection of its rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ray_msched.errors import Error

TASK = ["workload", "target", "cache"]  # times compare only within one
SEARCH = [*TASK, "study", "arm", "cost_model", "strategy", "seed"]  # one sequence of trials
COSTS = ["search_seconds", "model_seconds", "build_seconds", "run_seconds"]


def grouped(frame: pd.DataFrame, keys: Sequence[str]) -> Any:
    """Groups that occur, a missing value being a group like any other."""
    return frame.groupby(list(keys), observed=True, dropna=False)


def best(frame: pd.DataFrame, by: str | Sequence[str] = ()) -> pd.DataFrame:
    """The trial that `ms.load` would pick, per workload and target, with its repeat timing if it has one.

    With `by`, it is the winner of each group, for comparing: `best_seconds` then comes from the audit,
    whose timings chose nothing. `timing` says where a record had only a "final" or a "first" one.
    """
    keys, frame = task_keys(frame, by), _completed(frame).dropna(subset="standing")
    audited = frame["audit_seconds"].where(bool(len(by)) & frame["standing"].notna())
    order = ["standing", "seconds"]
    if len(by):
        frame = frame.assign(lucky=~frame["chosen"] * 2 + frame["confirmed_seconds"].isna())
        order.insert(0, "lucky")
    seconds = audited.fillna(frame["confirmed_seconds"]).fillna(frame["seconds"])
    timing = np.select([audited.notna(), frame["confirmed_seconds"].notna()], ["audit", "final"], "first")
    winners = frame.assign(best_seconds=seconds, best_gflops=frame["flops"] / seconds / 1e9, timing=timing)
    winners = winners.sort_values(order).drop_duplicates(keys)
    columns = list(
        dict.fromkeys(
            [*keys, "best_seconds", "best_gflops", "timing", *frame.columns.drop("lucky", errors="ignore")]
        )
    )
    return winners.sort_values(keys)[columns].reset_index(drop=True)


def best_so_far(frame: pd.DataFrame) -> pd.DataFrame:
    """Per search, the time of its best kernel after so many `trials`, `wall_seconds` and `own_seconds`.

    First timings say which kernel that is, and the audit says how fast it is, so a curve can rise.
    A search that was never `audited` has only `first_seconds` to show.
    A `study` is an experiment, or a run that is part of none. An experiment that was resumed goes on
    where it stopped, without the time in between.
    """
    trials = with_study(frame)
    # Run ids begin with their start time.
    lengths = grouped(trials.astype({"run": str}), ["study", "run"])["elapsed"].max().fillna(0)
    offsets = (lengths.groupby("study", observed=True).cumsum() - lengths).droplevel("study")
    trials["wall_seconds"] = trials["elapsed"] + trials["run"].map(offsets).astype(float)
    trials = trials.sort_values("wall_seconds", kind="stable")
    search = grouped(trials, SEARCH).ngroup()
    first = trials["seconds"].fillna(np.inf).groupby(search).cummin()
    is_incumbent = first < first.groupby(search).shift(fill_value=np.inf)
    first, audit = first.replace(np.inf, np.nan), trials["audit_seconds"].where(is_incumbent)
    audited = audit.notna().groupby(search).transform("any").astype(bool)
    seconds = audit.groupby(search).ffill().where(audited, first)
    return (
        trials[[*SEARCH, "wall_seconds"]]
        .assign(
            trials=search.groupby(search).cumcount() + 1,
            best_seconds=seconds,
            best_gflops=trials["flops"] / seconds / 1e9,
            own_seconds=trials[COSTS].sum(axis=1).groupby(search).cumsum(),
            share_of_optimum=trials["optimum_seconds"] / seconds,
            first_seconds=first,
            audited=audited,
        )
        .sort_values([*SEARCH, "trials"])
        .reset_index(drop=True)
    )


def compare_arms(
    frame: pd.DataFrame, by: str | Sequence[str] | None = None, *, confidence: float = 0.95
) -> pd.DataFrame:
    """Per task and arm, the geometric mean of its searches' best times, with Student's interval.

    Arms are told apart by the columns in `by`: by default `arm`, or where there is none, `cost_model`
    and `strategy`. `slowdown` is relative to the task's best arm. With one search there is no interval.
    """
    from scipy import stats  # only now, since it takes half a second

    check_fraction("confidence", confidence)
    keys = task_keys(frame, arm_columns(frame) if by is None else by)
    trials = with_study(frame)
    winners = best(trials, [*keys, *SEARCH])
    logs = grouped(winners.assign(log=np.log(winners["best_seconds"])), keys)["log"]
    searches = grouped(trials, list(dict.fromkeys([*keys, *SEARCH]))).size().reset_index(name="trials")
    table = grouped(searches, keys)["trials"].agg(searches="size", mean_trials="mean").reset_index()
    table = table.merge(logs.agg(succeeded="size", log="mean", spread="sem").reset_index(), "left", keys)
    table["succeeded"] = table["succeeded"].fillna(0).astype(int)
    log = table.pop("log")
    margin = table.pop("spread") * stats.t.ppf((1 + confidence) / 2, table["succeeded"] - 1)
    table = table.assign(
        best_seconds=np.exp(log), low_seconds=np.exp(log - margin), high_seconds=np.exp(log + margin)
    )
    table["slowdown"] = table["best_seconds"] / grouped(table, TASK)["best_seconds"].transform("min")
    return table.sort_values([*TASK, "slowdown"]).reset_index(drop=True)


def failures(frame: pd.DataFrame) -> pd.DataFrame:
    """Failed trials by status and cause, which is the error's first line with `#` for every number."""
    failed = frame[frame["status"] != "ok"]
    first_lines = failed["error"].fillna("").str.strip().str.replace(r"\n[\s\S]*", "", regex=True)
    failed = failed.assign(cause=first_lines.str.replace(r"\b[0-9a-f]{12,}\b|\b\d[\d.e+-]*", "#", regex=True))
    table = grouped(failed, ["status", "cause"]).agg(trials=("status", "size"), example=("error", "first"))
    table.insert(1, "share", table["trials"] / len(frame))
    return table.sort_values("trials", ascending=False, kind="stable").reset_index()


def wall_time(frame: pd.DataFrame) -> pd.DataFrame:
    """Per run, where the time up to its last result went.

    `measuring_seconds` is the part in which some node was checking or timing, and `other_seconds` the
    rest: start-up, search, training, and builds that nothing overlapped. `build_seconds` and
    `run_seconds` are sums over trials, so on several nodes they can exceed the wall time.
    """
    trials = frame.sort_values("started")
    start = (
        (trials["started"] - trials["started"].min()).dt.total_seconds() if len(frame) else trials["elapsed"]
    )
    end = start + trials["run_seconds"]
    latest = end.fillna(-np.inf).groupby(trials["run"], observed=True).cummax()
    covered = latest.groupby(trials["run"], observed=True).shift().fillna(-np.inf)
    measuring = (end - np.maximum(start, covered)).clip(lower=0).fillna(trials["run_seconds"])
    table = grouped(trials.assign(measuring=measuring), ["run"]).agg(
        trials=("status", "size"),
        nodes=("node", "nunique"),
        wall_seconds=("elapsed", "max"),
        measuring_seconds=("measuring", "sum"),
        build_seconds=("build_seconds", "sum"),
        run_seconds=("run_seconds", "sum"),
    )
    table.insert(4, "other_seconds", (table["wall_seconds"] - table["measuring_seconds"]).clip(lower=0))
    return table.reset_index()


def check_fraction(name: str, value: float) -> None:
    if not 0 < value < 1:
        raise Error(f"A {name} of {value} is impossible.\nFix: give a fraction, such as 0.95.")


def arm_columns(frame: pd.DataFrame) -> list[str]:
    return ["arm"] if frame["arm"].notna().any() else ["cost_model", "strategy"]


def task_keys(frame: pd.DataFrame, by: str | Sequence[str]) -> list[str]:
    keys = list(dict.fromkeys([*TASK, *([by] if isinstance(by, str) else by)]))
    if unknown := [key for key in keys if key not in frame]:
        raise Error(f"The frame has no column {unknown[0]!r}.\nFix: use one of {', '.join(frame.columns)}.")
    return keys


def _completed(frame: pd.DataFrame) -> pd.DataFrame:
    """A frame that an earlier release exported lacks some columns."""
    missing = {name: np.nan for name in ("audit_seconds", "optimum_seconds", *COSTS) if name not in frame}
    return frame.assign(**missing, **{} if "chosen" in frame else {"chosen": False})


def with_study(frame: pd.DataFrame) -> pd.DataFrame:
    frame = _completed(frame)
    study = frame["experiment"].astype("string").fillna(frame["run"].astype("string"))
    # An experiment's arms that differ only in their seed are repeats of one way to search.
    arm = frame["arm"].astype("string").str.replace(r"/seed=\d+", "", regex=True)
    return frame.assign(study=study.astype("category"), arm=arm.astype("category")).reset_index(drop=True)
