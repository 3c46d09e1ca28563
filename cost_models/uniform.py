"""The baseline that every other model has to beat."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cost_models import saved


class RandomModel:
    """Uniform random scores, whatever the features."""

    name = "random"

    def __init__(self, seed: int = 0) -> None:
        self._rng = np.random.default_rng(seed)

    def update(self, features: Sequence[np.ndarray], seconds: np.ndarray, groups: np.ndarray) -> None:
        """Learns nothing."""

    def predict(self, features: Sequence[np.ndarray]) -> np.ndarray:
        return self._rng.random(len(features))

    def save(self, path: Path) -> None:
        saved.write_json(path, RandomModel.name, generator=self._rng.bit_generator.state)

    def load(self, path: Path) -> None:
        with saved.loading(path, RandomModel.name):
            self._rng.bit_generator.state = saved.read_json(path, RandomModel.name)["generator"]
