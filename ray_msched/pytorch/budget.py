"""How a model's budget is shared among its subgraphs, and which of them are timed out of cache."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from typing import Any

from ray_msched.ir import ComputeDAG
from ray_msched.ir.bands import bands_of, typical
from ray_msched.ir.dtypes import itemsize
from ray_msched.pytorch.survey import Survey, Use
from ray_msched.search.strategy import BATCH_SIZE
from ray_msched.search.task import TaskStatus
from ray_msched.target import Target
from ray_msched.tuning.result import TuneResult

_LEAST_COLD_BYTES = 1 << 16
_OPERATIONS_PER_ELEMENT = 8
_NEGLIGIBLE = 0.03


class ByShare:
    """After a trial for each, trials go by share of the model's time. Every band of sizes counts alike."""

    def next_task(self, tasks: Sequence[TaskStatus]) -> TaskStatus:
        if untried := [each for each in tasks if not each.trials + each.in_flight]:
            return max(untried, key=lambda each: each.weight)
        totals = Counter[int]()
        for each in tasks:
            totals[_band(each)] += _seconds(each)  # type: ignore[assignment]
        return max(tasks, key=lambda t: _seconds(t) / (totals[_band(t)] or 1) / (t.trials + t.in_flight))


def _seconds(task: TaskStatus) -> float:
    return task.weight * task.best_seconds if task.best_seconds < math.inf else 0.0


def _band(task: TaskStatus) -> int:
    return task.dag.sizes[0].high if task.dag.sizes else 1


def cold_subgraphs(survey: Survey, target: Target) -> set[str]:
    """Those that read more weights than anything else, in a model whose weights do not stay in cache."""
    weights = {key: _bytes(use, survey.constants, True) for key, use in survey.uses.items()}
    if target.kind != "cpu" or sum(survey.uses[k].count * n for k, n in weights.items()) <= target.l3_bytes:
        return set()
    others = {key: _bytes(use, survey.constants, False) for key, use in survey.uses.items()}
    return {key for key in weights if weights[key] > max(others[key], _LEAST_COLD_BYTES)}


def _bytes(use: Use, constants: Collection[Any], of_weights: bool) -> int:
    """At the least sizes. A gather reads little of its table, so only a product's weights count."""
    dag = use.subgraph.dag
    dag = dag.at({each.name: each.low for each in dag.sizes}) if dag.sizes else dag
    is_weight = [all(node in constants for node in each.nodes) for each in use.subgraph.operands]
    roles = zip((*dag.inputs, *dag.outputs), (*is_weight, False), strict=True)
    sizes = ((math.prod(each.shape), each.dtype) for each, role in roles if role == of_weights)
    return sum(count * itemsize(dtype) for count, dtype in sizes if count <= dag.flop_count or not of_weights)


def _estimate(use: Use) -> float:
    """Of the time of all its uses, in operations. PyTorch's own time is mostly overhead for a small one."""

    def work(dag: ComputeDAG) -> float:
        elements = [math.prod(each.shape) for each in (*dag.inputs, *dag.outputs)]
        touched = sum(min(each, max(dag.flop_count, elements[-1])) for each in elements)
        return dag.flop_count + _OPERATIONS_PER_ELEMENT * touched

    return use.count * typical(use.subgraph.dag, work)


def negligible(uses: Mapping[str, Use]) -> set[str]:
    """The smallest, as long as together they take too little of the time for tuning them to be noticed."""
    estimates = {key: _estimate(use) for key, use in uses.items()}
    keys, limit = sorted(estimates, key=estimates.__getitem__), _NEGLIGIBLE * sum(estimates.values())
    return {
        k
        for k, total in zip(keys, accumulate(map(estimates.__getitem__, keys)), strict=True)
        if total < limit
    }


def divided(groups: Sequence[Sequence[Use]]) -> list[float]:
    """Each one's share of a budget: a third goes by their tasks, and the rest by their time."""
    tasks = [sum(len(bands_of(use.subgraph.dag)) for use in group) for group in groups]
    times = [sum(map(_estimate, group)) for group in groups]
    return [(n / sum(tasks) + 2 * own / sum(times)) / 3 for n, own in zip(tasks, times, strict=True)]


def warn_if_short(results: Sequence[TuneResult], asked: str) -> None:
    """When most of the model's time is in tasks that got less than one batch of trials."""
    tasks = [band for each in results for band in each.bands or [each] if not band.error]
    times = [each.weight * each.best_seconds for each in tasks]
    is_short = [each.trials < BATCH_SIZE and not each.ended for each in tasks]
    if (share := sum(t for t, short in zip(times, is_short, strict=True) if short) / (sum(times) or 1)) > 0.5:
        warnings.warn(
            f"{asked} is too small a budget for this model: subgraphs with {share:.0%} of its time got fewer "
            f"than {BATCH_SIZE} trials, so they are much as if untuned. It has {len(tasks)} tasks. Tune it "
            "again with more, which goes on from here.",
            stacklevel=4,
        )
