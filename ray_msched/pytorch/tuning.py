"""Tuning all the subgraphs of a model under one budget, and then racing each against PyTorch."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ray_msched.database import Database
from ray_msched.errors import Error
from ray_msched.ir import ComputeDAG
from ray_msched.ir.bands import bands_of, typical_flops
from ray_msched.ir.dag import checked_tolerance
from ray_msched.pytorch.budget import ByShare, cold_subgraphs, divided, negligible, warn_if_short
from ray_msched.pytorch.exported import exported, require_eval, traced
from ray_msched.pytorch.race import Values, in_kernel, in_pytorch, least_seconds
from ray_msched.pytorch.summary import ModelSummary, SubgraphSummary
from ray_msched.pytorch.survey import Survey, Use
from ray_msched.pytorch.verdicts import Verdicts, write_verdicts
from ray_msched.pytorch.weights import checked_weights
from ray_msched.runtime import device_lock
from ray_msched.runtime.measure.timing import batch_of
from ray_msched.target import Target, probe_cpu
from ray_msched.tuning.result import TuneResult
from ray_msched.tuning.session import tune_all

_RACE_SECONDS, _BAND_SECONDS = 0.2, 1.0  # kept back from the budget for each subgraph, and each further band
_CALL_SECONDS = 2e-6  # what a kernel pays for its call from Python, and does not pay within a stretch


def tune_model(
    started: float,
    model: Any,
    inputs: Any,
    target: str | Target,
    tolerance: float | None,
    dynamic_shapes: Any,
    weights: str | None,
    options: dict[str, Any],
) -> ModelSummary:
    is_exported = isinstance(model, ExportedProgram | str | os.PathLike)
    if not (is_exported or callable(model)):
        raise Error(
            f"tune_model takes a torch.nn.Module, a function or a .pt2 file, not a {type(model).__name__}."
        )
    if options["db"] is None:
        raise Error("tune_model needs a db, since that is where torch.compile finds the kernels.")
    require_eval(model)
    survey, tolerance, weights = Survey(), checked_tolerance(tolerance), checked_weights(weights)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        if is_exported or weights or dynamic_shapes is not None:
            survey.run_exported(traced(exported(model, inputs, dynamic_shapes)), weights)
        else:
            survey.run_compiled(model, inputs if isinstance(inputs, tuple | list | Mapping) else (inputs,))
        if not survey.uses:
            warnings.warn("No part of this model could be imported. The summary says why.", stacklevel=3)
        results = _tuned(started, survey, target, tolerance, options)
        with device_lock().exclusive():
            rows = [_raced(use, results.get(key), bool(weights)) for key, use in survey.uses.items()]
            others = [_unimported(*key, uses) for key, uses in survey.left.items()]
    if results and not weights:  # the backend keeps weights as they are
        judged = (
            pair for pair in zip(survey.uses, rows, strict=True) if pair[1].speedup or pair[0] not in results
        )
        reasons = {key: row.left_to_pytorch for key, row in judged}
        verdicts = Verdicts(reasons, survey.shapes, dict.fromkeys(survey.uses, tolerance), survey.ranges)
        with Database(options["db"]) as database:
            write_verdicts(database, next(iter(results.values())).target, verdicts)
    if options["seconds"]:
        warn_if_short(list(results.values()), f"seconds={options['seconds']:g}")
    total = sum(row.count * row.torch_seconds for row in rows + others)
    shared = (replace(row, share=row.count * row.torch_seconds / (total or 1)) for row in rows + others)
    return ModelSummary(sorted(shared, key=lambda row: -row.share), time.monotonic() - started)


def workloads_of(path: str, tolerance: float | None, weights: str | None) -> list[tuple[ComputeDAG, float]]:
    survey, tolerance = Survey(), checked_tolerance(tolerance)
    survey.note(traced(exported(path, None, None)).partition(checked_weights(weights)), {})
    if not survey.uses:
        raise Error(f"No part of {path} could be imported. ms.tune_model's summary says why.")
    skipped = negligible(survey.uses)
    uses = (use for key, use in survey.uses.items() if key not in skipped)
    return [(use.subgraph.dag.with_tolerance(tolerance), use.count) for use in uses]


def _tuned(
    started: float, survey: Survey, target: str | Target, tolerance: float | None, options: dict[str, Any]
) -> dict[str, TuneResult]:
    """In one run for the subgraphs that are timed warm, and one for those that are timed cold."""
    is_cpu = options.get("cache", "warm") == "warm" and not str(target).startswith("cuda")
    cold = cold_subgraphs(survey, probe_cpu()) if is_cpu else set()
    skipped = negligible(survey.uses) if options["seconds"] else set()
    chosen = [key for key in survey.uses if key not in skipped]
    by_cache = {"warm": [k for k in chosen if k not in cold], "cold": [k for k in chosen if k in cold]}
    keys = {mode: own for mode, own in by_cache.items() if own}
    groups = [[survey.uses[key] for key in own] for own in keys.values()]
    bands = sum(len(bands_of(survey.uses[key].subgraph.dag)) - 1 for key in chosen)
    reserve, shares = _RACE_SECONDS * len(chosen) + _BAND_SECONDS * bands, divided(groups)
    results: dict[str, TuneResult] = {}
    for number, (mode, uses) in enumerate(zip(keys, groups, strict=True)):
        own, later = options | ({"cache": mode} if cold else {}), sum(shares[number + 1 :])
        if len(groups) > 1 and isinstance(options.get("trials"), int):
            own["trials"] = max(1, round(options["trials"] * shares[number]))
        if later and isinstance(options["seconds"], int | float):
            later *= max(0, options["seconds"] - reserve - (time.monotonic() - started))
        dags, counts = [use.subgraph.dag.with_tolerance(tolerance) for use in uses], [u.count for u in uses]
        found = tune_all(started, dags, counts, [target], ByShare(), own, reserve + later, True)
        results |= zip(keys[mode], found, strict=True)
    return results


def _seconds(nodes: Sequence[Node], values: Values) -> float:
    batch = batch_of(in_pytorch(nodes, values), ())
    return min(batch(1) for _ in range(3))


def _is_here(target: Target) -> bool:
    """Whether a race on this machine says anything of that target."""
    return target.kind == "cpu" and (target.model, target.isa) == (probe_cpu().model, probe_cpu().isa)


def _raced(task: Use, result: TuneResult | None, is_rounded: bool) -> SubgraphSummary:
    subgraph, theirs = task.subgraph, in_pytorch(task.subgraph.nodes, task.values)
    flops = round(typical_flops(subgraph.dag))
    row = SubgraphSummary(subgraph.dag.name, task.count, 0, 0, None, None, flops, 0, None)
    if result is None:  # too small to tune, so it gets the default schedule
        return replace(row, torch_seconds=_seconds(subgraph.nodes, task.values))
    row = replace(row, trials=result.trials)
    if result.error or not _is_here(result.target):
        return replace(
            row,
            torch_seconds=least_seconds(theirs)[0],
            left_to_pytorch=result.error and f"untuned: {result.error}",
        )
    ours, is_right = in_kernel(subgraph, result.kernel(), task.values)
    torch_seconds, seconds = least_seconds(theirs, ours)
    reason = "measured slower" if seconds - _CALL_SECONDS > torch_seconds else None
    reason = reason if is_right or is_rounded else "its result differs from PyTorch's on the example inputs"
    return replace(
        row,
        torch_seconds=torch_seconds,
        kernel_seconds=seconds,
        speedup=torch_seconds / seconds,
        left_to_pytorch=reason,
    )


def _unimported(name: str, reason: str, uses: list[tuple[Node, Values]]) -> SubgraphSummary:
    seconds = sum(_seconds([node], values) for node, values in uses if not node.is_impure())
    return SubgraphSummary(
        name, len(uses), 0, seconds / len(uses), None, None, None, 0, f"unsupported: {reason}"
    )
