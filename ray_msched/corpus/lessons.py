"""A shard as a cost model takes it, with features worked out afresh from its traces."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from cost_models import MlpModel
from ray_msched.corpus.shards import Shard
from ray_msched.errors import Error
from ray_msched.schedule import Trace
from ray_msched.search.workers.builder import replayed
from ray_msched.space import FeatureExtractor, MeasureCandidate, PerStoreFeature, TuneContext


class Lesson(NamedTuple):
    features: list[np.ndarray]
    seconds: np.ndarray
    again: np.ndarray
    """NaN where there is no second timing."""
    places: Sequence[int] = ()
    """Which of the shard's samples these are."""


def lesson_of(shard: Shard, extractor: FeatureExtractor | None = None) -> Lesson:
    kept, places, candidates = [], [], []
    for place, sample in enumerate(shard.samples):
        with suppress(Error):  # this version refuses the trace, so it can teach nothing
            candidates.append(MeasureCandidate.of(replayed(shard.dag, Trace.from_json(sample.trace))))
            kept.append((sample.seconds, sample.again or math.nan))
            places.append(place)
    features = (extractor or PerStoreFeature()).extract_from(TuneContext(shard.dag, shard.target), candidates)
    seconds, again = np.reshape(kept, (-1, 2)).T
    return Lesson(features, seconds, again, places)


def pretrained_on(lessons: Sequence[Lesson], seed: int = 0) -> MlpModel:
    if not any(np.isfinite(lesson.seconds).sum() > 1 for lesson in lessons):
        raise Error("There is nothing to train on: no workload has two timings. Tune or collect some first.")
    model = MlpModel(seed, pretrained=False)
    model.pretrain(
        [rows for lesson in lessons for rows in lesson.features],
        np.concatenate([lesson.seconds for lesson in lessons]),
        np.repeat(np.arange(len(lessons)), [len(lesson.seconds) for lesson in lessons]),
    )
    return model
