"""Which arm is better, by how much, and how sure that is. Every time here is a winner's audited one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ray_msched.analysis.summaries import (
    SEARCH,
    TASK,
    arm_columns,
    best,
    check_fraction,
    grouped,
    task_keys,
    with_study,
)
from ray_msched.errors import Error

_PAIR_COLUMNS = ["arm", "rival", "speedup", "low", "high", "pairs", "over", "p", "corrected_p", "differs"]


def paired_tests(
    frame: pd.DataFrame,
    by: str | Sequence[str] | None = None,
    *,
    over: str | None = None,
    confidence: float = 0.95,
) -> pd.DataFrame:
    """Student's paired test on log times, for each two arms. `speedup` is the rival's time over the arm's.

    `over="seeds"` asks about these workloads, and averages over them first; `over="workloads"` asks about
    others like them. The default is seeds, if there are several. `corrected_p` is Holm's, and the intervals
    from `low` to `high` all hold at once, by Bonferroni's bound.
    """
    from scipy import stats  # only now, since it takes half a second

    check_fraction("confidence", confidence)
    if over not in (None, "seeds", "workloads"):
        raise Error(f"Cannot pair arms over {over!r}.\nFix: use 'seeds' or 'workloads'.")
    logs = _log_times(frame, by)
    over = over or ("seeds" if logs.index.get_level_values("seed").nunique() > 1 else "workloads")
    pairs, rows = list(itertools.combinations(_ranked(logs).index, 2)), []
    for arm, rival in pairs:
        gaps = (
            (logs[rival] - logs[arm])
            .dropna()
            .groupby(level=["seed"] if over == "seeds" else TASK, observed=True)
            .mean()
        )
        mean, p, margin = gaps.mean(), math.nan, math.nan
        if len(gaps) > 1:
            error = gaps.sem()
            p = float(stats.ttest_1samp(gaps, 0).pvalue) if error > 1e-12 else float(abs(mean) < 1e-12)
            margin = error * stats.t.isf((1 - confidence) / 2 / len(pairs), len(gaps) - 1)
        rows.append((arm, rival, *np.exp([mean, mean - margin, mean + margin]), len(gaps), over, p))
    table = pd.DataFrame(rows, columns=_PAIR_COLUMNS[:-2]).astype({"p": float})
    ordered = table["p"].dropna().sort_values(kind="stable")
    table["corrected_p"] = (ordered * np.arange(len(ordered), 0, -1)).cummax().clip(upper=1)
    return table.assign(differs=table["corrected_p"] < 1 - confidence)


def rank_arms(
    frame: pd.DataFrame, by: str | Sequence[str] | None = None, *, confidence: float = 0.95
) -> pd.DataFrame:
    """Per arm, best first: its `slowdown` against the first, and its `mean_rank` over the tasks.

    Mean ranks differ if they are further apart than Nemenyi's `critical_difference`. `friedman_p` tests
    whether any do.
    """
    from scipy import stats

    check_fraction("confidence", confidence)
    logs = _log_times(frame, by)
    slowdown, tasks = _ranked(logs), logs.groupby(level=TASK, observed=True).mean()
    ranks = tasks.round(12).rank(axis=1, na_option="bottom")
    count, arms = tasks.shape
    critical = p = math.nan
    if arms > 1 and count:
        critical = stats.studentized_range.ppf(confidence, arms, np.inf) * math.sqrt(
            arms * (arms + 1) / 12 / count
        )
    if arms > 2 and count > 1 and (ranks.nunique(axis=1) > 1).any():
        p = stats.friedmanchisquare(*ranks.to_numpy().T).pvalue
    table = pd.DataFrame(
        {"slowdown": np.exp(slowdown - slowdown.min()), "mean_rank": ranks.mean(), "tasks": tasks.count()}
    )
    return (
        table.loc[slowdown.index]
        .assign(critical_difference=critical, friedman_p=p)
        .rename_axis("arm")
        .reset_index()
    )


def verdict(frame: pd.DataFrame, by: str | Sequence[str] | None = None, *, confidence: float = 0.95) -> str:
    """The result of `paired_tests` for the leading arm, in words."""
    tests = paired_tests(frame, by, confidence=confidence).dropna(subset="speedup")
    if tests.empty:
        return "There are no two arms to compare: that takes the same workloads and seeds for both."
    leader = tests["arm"].iloc[0]
    own = tests[tests["arm"] == leader]
    beaten, others = own[own["differs"] & (own["speedup"] > 1)], own[~own["differs"] | (own["speedup"] <= 1)]
    closest: Any = next((beaten if others.empty else others).itertuples())
    lead = f"its kernels are {closest.speedup - 1:.1%} faster than those of {closest.rival}"
    if math.isnan(closest.p):
        text = f"{leader} leads: {lead}. One search of each cannot say how sure that is, so add seeds."
    else:
        sureness = (
            f"{confidence:.0%} interval {closest.low - 1:.1%} to {closest.high - 1:.1%}, "
            f"corrected p = {closest.corrected_p:.2g}, {closest.pairs} {closest.over}"
        )
        if others.empty:
            text = f"{leader} is best: {lead}, the next best ({sureness})."
        else:
            text = f"No arm is shown to be best. {leader} leads: {lead}, which could be chance ({sureness})."
            gains = [
                f"{rival} by {speedup - 1:.1%}"
                for rival, speedup in zip(beaten["rival"], beaten["speedup"], strict=True)
            ]
            text += f" It does beat {', '.join(gains)}." if gains else ""
    if (_winners(frame, by)["timing"] != "audit").any():
        text += " Some winners were never audited, so their times may be lucky ones."
    return text


def _winners(frame: pd.DataFrame, by: str | Sequence[str] | None) -> pd.DataFrame:
    """Of each search, with its arm's name as `method`."""
    columns = task_keys(frame, arm_columns(frame) if by is None else by)[len(TASK) :]
    winners = best(with_study(frame), [*columns, *SEARCH])
    names = [
        "/".join(str(value) for value in row if not pd.isna(value)) for row in winners[columns].to_numpy()
    ]
    return winners.assign(method=[name or "unnamed" for name in names])


def _log_times(frame: pd.DataFrame, by: str | Sequence[str] | None) -> pd.DataFrame:
    """A row for each task and seed, and a column for each arm."""
    winners = _winners(frame, by)
    winners = winners.assign(log=np.log(winners["best_seconds"]), seed=winners["seed"].fillna(-1))
    return grouped(winners, [*TASK, "seed", "method"])["log"].mean().unstack("method")


def _ranked(logs: pd.DataFrame) -> pd.Series:
    """Each arm's mean log time, relative to that of the arms beside it; best first."""
    relative = logs.sub(logs.mean(axis=1), axis=0)
    return relative.groupby(level=TASK, observed=True).mean().mean().sort_values(kind="stable")
