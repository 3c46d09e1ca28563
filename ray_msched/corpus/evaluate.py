"""Comparing cost models on workloads that they were not trained on."""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import numpy as np

from cost_models import CheckedModel, CostModel
from ray_msched.corpus.lessons import Lesson, lesson_of
from ray_msched.corpus.shards import Shard
from ray_msched.errors import Error
from ray_msched.operators import workload

CEILING = "second timing"
MARKS = ("top_1", "top_5", "pairwise")

_HELD_OUT_EVERY = 4


@dataclass(frozen=True)
class Score:
    """Means over the held-out workloads. Top-k is the best time ÷ the best time among the model's first k."""

    model: str
    top_1: float
    top_5: float
    pairwise: float
    training_seconds: float = 0.0
    prediction_seconds: float = 0.0
    """For one candidate."""
    workloads: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """The three marks on each workload. The means are over these."""
    seen: Sequence[str] | None = ()
    """Held-out workloads that these weights were trained on, and so are not judged on; None if unknown."""


def split(shards: Sequence[Shard], hold_out: Sequence[str] = ()) -> tuple[list[Shard], list[Shard]]:
    """For training, and held out: whole workloads, named by patterns, by hashes or as "none".

    By default those that are marked are held out or, if none is, as in a database, every fourth.
    """
    usable = [shard for shard in shards if sum(np.isfinite(each.seconds) for each in shard.samples) > 1]
    names = {shard.dag.structural_hash: shard.dag.name for shard in usable}
    marked = set() if hold_out else {shard.dag.structural_hash for shard in usable if shard.is_held_out}
    held = marked or set(() if hold_out else sorted(names)[::_HELD_OUT_EVERY])
    for pattern in set(hold_out) - {"none"}:
        if not (matches := {key for key, name in names.items() if _matches(pattern, name, key)}):
            listed = "".join(f"\n  {key[:10]}  {name}" for key, name in names.items())
            raise Error(
                f"No workload matches {pattern!r}. Give a name, a pattern with *, or a hash, from:{listed}"
            )
        held |= matches
    training = [shard for shard in usable if shard.dag.structural_hash not in held]
    return training, [s for s in usable if (s.is_held_out if marked else s.dag.structural_hash in held)]


def evaluate(
    training: Sequence[Shard],
    held_out: Sequence[Shard],
    learners: Mapping[str, CostModel],
    trained: Mapping[str, CostModel],
    report: Callable[[str], None] = lambda line: None,
) -> list[Score]:
    """`learners` get the training shards one by one, as in tuning; `trained` are judged as they are."""
    if not held_out:
        raise Error(
            "There is nothing to evaluate on: no held-out workload has two timings. Tune or collect some "
            "first."
        )
    shards = [*training, *held_out]

    @functools.cache
    def standard(place: int) -> Lesson:
        report(f"Extracting features: shard {place + 1} of {len(shards)}")
        return lesson_of(shards[place])

    def lessons(model: CheckedModel) -> Callable[[int], Lesson]:
        return (lambda place: lesson_of(shards[place], model.extractor)) if model.extractor else standard

    tests, scores = range(len(training), len(shards)), []
    for name, given in (*trained.items(), *learners.items()):
        model = CheckedModel(given)
        lesson_at, training_seconds = lessons(model), 0.0
        for place in range(len(training)) if name in learners else ():
            lesson = lesson_at(place)
            report(f"Training {name}: shard {place + 1} of {len(training)}")
            began = time.perf_counter()
            model.update(lesson.features, lesson.seconds, np.full(len(lesson.seconds), place))
            training_seconds += time.perf_counter() - began
        known = getattr(given, "trained_on", ())
        unseen = [place for place in tests if shards[place].dag.structural_hash not in (known or ())]
        seen = (
            None
            if known is None
            else sorted({shards[place].dag.name for place in tests if place not in unseen})
        )
        exams, began = list(map(lesson_at, unseen)), time.perf_counter()
        predictions = [model.predict(exam.features) for exam in exams]
        each = (time.perf_counter() - began) / max(sum(map(len, predictions)), 1)
        marks = _marks(predictions, exams, [shards[place] for place in unseen])
        scores.append(Score(name, *_means(marks), training_seconds, each, marks, seen))
    exams = list(map(standard, tests))
    if not any(np.isnan(exam.again).any() for exam in exams):
        marks = _marks([-exam.again for exam in exams], exams, held_out)
        scores.append(Score(CEILING, *_means(marks), workloads=marks))
    return scores


def _matches(pattern: str, name: str, structural_hash: str) -> bool:
    if (
        fnmatchcase(name, pattern)
        or name.partition(":")[0] == pattern
        or (len(pattern) >= 8 and structural_hash.startswith(pattern))
    ):
        return True
    with suppress(Error):  # another spelling of the same workload
        return workload(pattern).structural_hash == structural_hash
    return False


def _marks(
    predictions: Sequence[np.ndarray], exams: Sequence[Lesson], shards: Sequence[Shard]
) -> dict[str, dict[str, float]]:
    rows = defaultdict(list)
    for scores, exam, shard in zip(predictions, exams, shards, strict=True):
        ranked = exam.seconds[np.argsort(-scores, kind="stable")]
        faster = exam.seconds[:, None] < exam.seconds
        right = (scores[:, None] > scores) + 0.5 * (scores[:, None] == scores)
        tops = (ranked.min() / ranked[:k].min() for k in (1, 5))
        rows[shard.dag.name].append((*tops, right[faster].mean() if faster.any() else 1))
    return {name: dict(zip(MARKS, np.mean(own, axis=0).tolist(), strict=True)) for name, own in rows.items()}


def _means(marks: Mapping[str, Mapping[str, float]]) -> tuple[float, float, float]:
    top_1, top_5, pairwise = (
        statistics.fmean([each[mark] for each in marks.values()] or [math.nan]) for mark in MARKS
    )
    return top_1, top_5, pairwise
