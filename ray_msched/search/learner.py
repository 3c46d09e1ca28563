"""Trains a cost model as results arrive, within a bounded share of the driver's time."""

from __future__ import annotations

import importlib
import math
import sys
import threading
import time
from collections.abc import Sequence

import numpy as np

from cost_models import CheckedModel, CostModel, MlpModel
from ray_msched.runtime import device_lock
from ray_msched.search.strategy import BATCH_SIZE
from ray_msched.search.task import Settings, Task
from ray_msched.space import FeatureExtractor, PerStoreFeature

TRAINING_SHARE = 0.2  # of the driver's time, at most, for each model

_WORTH_IMPORTING_TORCH = 12.0  # seconds of budget; a shorter run does better to spend them on trials


class _ClockedModel(CheckedModel):
    training_seconds = prediction_seconds = 0.0

    @property
    def seconds(self) -> float:
        return self.training_seconds + self.prediction_seconds

    def update(self, features: Sequence[np.ndarray], seconds: np.ndarray, groups: np.ndarray) -> None:
        began = time.monotonic()
        super().update(features, seconds, groups)
        self.training_seconds += time.monotonic() - began

    def predict(self, features: Sequence[np.ndarray]) -> np.ndarray:
        began = time.monotonic()
        scores = super().predict(features)
        self.prediction_seconds += time.monotonic() - began
        return scores


class Learner:
    def __init__(self, model: CostModel) -> None:
        self.model = _ClockedModel(model)
        self.extractor: FeatureExtractor = self.model.extractor or PerStoreFeature()
        self.update_seconds, self.lessons_learned = 0.0, 0
        self._lessons: list[tuple[np.ndarray, float, int]] = []
        self._next_update = self._unclaimed_seconds = 0.0

    def observe(self, features: np.ndarray, seconds: float | None, group: int, workload: str) -> None:
        if isinstance(seen := getattr(self.model.model, "trained_on", None), set):
            seen.add(workload)
        usable = seconds is not None and 0 < seconds < math.inf
        self._lessons.append((features, seconds if usable and seconds else math.inf, group))

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_update and self.is_ready

    @property
    def is_ready(self) -> bool:
        """Whether an update would start at once, without first importing torch."""
        return not needs_torch(self.model.model) and not TorchImport.running()

    @property
    def waiting_lessons(self) -> int:
        return len(self._lessons)

    def update_for_all(self) -> None:
        """An update that no task asked for. The next trial of any of them bears its cost."""
        began = self.model.seconds
        self.update()
        self._unclaimed_seconds += self.model.seconds - began

    def take_unclaimed_seconds(self) -> float:
        seconds, self._unclaimed_seconds = self._unclaimed_seconds, 0.0
        return seconds

    def update(self) -> None:
        if not self._lessons:
            return
        features, seconds, groups = zip(*self._lessons, strict=True)
        self._lessons = []
        self.lessons_learned += len(seconds)
        with device_lock().shared():
            began = time.monotonic()
            self.model.update(list(features), np.array(seconds), np.array(groups))
        self.update_seconds = time.monotonic() - began
        self._next_update = time.monotonic() + (1 / TRAINING_SHARE - 1) * self.update_seconds


def starts_cold(task: Task) -> bool:
    model = task.cost_model
    return task.learns and isinstance(model, MlpModel) and model.starts_cold(task.context.target.kind)


def needs_torch(model: CostModel) -> bool:
    return isinstance(model, MlpModel) and "torch" not in sys.modules


class TorchImport(threading.Thread):
    """Importing torch takes seconds, so it is done beside Ray's start and the first builds."""

    @classmethod
    def begin(cls, tasks: Sequence[Task], settings: Settings) -> None:
        is_needed = any(task.learns and needs_torch(task.cost_model) for task in tasks)
        has_time = (settings.seconds or math.inf) >= _WORTH_IMPORTING_TORCH
        if is_needed and has_time and (settings.trials or math.inf) > BATCH_SIZE and not cls.running():
            cls().start()

    @classmethod
    def running(cls) -> list[threading.Thread]:
        return [thread for thread in threading.enumerate() if isinstance(thread, cls)]

    def run(self) -> None:
        # The driver gives up the interpreter at every system call, and would wait 5 ms to get it back.
        interval = sys.getswitchinterval()
        sys.setswitchinterval(1e-4)
        try:
            with device_lock().shared():
                importlib.import_module("torch")
        finally:
            sys.setswitchinterval(interval)
