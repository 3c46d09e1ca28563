"""Recorded spaces and the corpus as frames."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Sequence
from typing import Any

import pandas as pd

from cost_models import CheckedModel, CostModel, CostModelError, make_cost_model
from ray_msched.analysis.frame import Paths, as_paths, decision_columns
from ray_msched.corpus import recorded, shards
from ray_msched.corpus.lessons import lesson_of
from ray_msched.errors import Error
from ray_msched.schedule import Trace


def load_spaces(source: str | os.PathLike[str] = "shipped") -> pd.DataFrame:
    """One row for each schedule of the recorded spaces in a folder, with a column for each decision."""
    rows = []
    for space in recorded.read_spaces(source):
        optimum = space.optimum_seconds
        for each in space.recordings:
            own = {name: value for name, value in each._asdict().items() if name != "points"}
            decisions = decision_columns(Trace.from_json(json.loads(each.trace)))
            rows.append({**_task(space), **own, "optimum_seconds": optimum, **decisions})
    return _frame(rows)


def load_corpus(
    sources: Paths | None = None, cost_models: Sequence[str | CostModel] = (), *, features: bool = False
) -> pd.DataFrame:
    """One row for each candidate of some shards, recorded spaces or databases; the shipped corpus by default.

    Each of `cost_models`, as it is, scores the same candidates, in a column `predicted.NAME`.
    With `features`, a column holds the arrays that models take.
    """
    rows = []
    try:
        models = [CheckedModel(make_cost_model(each)) for each in cost_models]
        for number, shard in enumerate(
            shards.read_shards([shards.SHIPPED] if sources is None else as_paths(sources))
        ):
            common = {"shard": number, **_task(shard), "held_out": shard.is_held_out}
            own = [common | each._asdict() | {"trace": json.dumps(each.trace)} for each in shard.samples]
            standard = lesson_of(shard) if features or models else None
            for place, rows_of in (
                zip(standard.places, standard.features, strict=True) if standard and features else ()
            ):
                own[place]["features"] = rows_of
            for model, name in zip(models, _names(models), strict=True):
                lesson = standard if standard and not model.extractor else lesson_of(shard, model.extractor)
                for place, score in zip(lesson.places, model.predict(lesson.features), strict=True):
                    own[place][f"predicted.{name}"] = score
            rows += own
    except CostModelError as error:
        raise Error(str(error)) from error
    return _frame(rows)


def _names(models: Sequence[CheckedModel]) -> list[str]:
    names = [model.name for model in models]
    return [
        f"{name}.{names[:place].count(name)}" if names.count(name) > 1 else name
        for place, name in enumerate(names)
    ]


def _task(source: recorded.RecordedSpace | shards.Shard) -> dict[str, Any]:
    dag = source.dag
    return {
        "workload": dag.name,
        "workload_hash": dag.structural_hash,
        "target": source.target.key,
        "flops": dag.flop_count,
    }


def _frame(rows: list[dict[str, Any]]) -> pd.DataFrame:
    """A failure's seconds are NaN, as in the frame of trials."""
    frame = pd.DataFrame(rows)
    return frame.assign(**frame.select_dtypes(float).replace(math.inf, math.nan))
