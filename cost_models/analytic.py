"""The roofline and cache estimate alone."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cost_models import saved
from cost_models.stores import Stores


class AnalyticModel:
    """Scores a candidate as minus the logarithm of its stores' estimated cycles. Needs no training."""

    name = "analytic"

    def __init__(self, seed: int = 0) -> None:
        """Nothing here is random; `seed` is what every model is called with."""

    def update(self, features: Sequence[np.ndarray], seconds: np.ndarray, groups: np.ndarray) -> None:
        """Learns nothing."""

    def predict(self, features: Sequence[np.ndarray]) -> np.ndarray:
        return -Stores.of(features).log_cycles

    def save(self, path: Path) -> None:
        saved.write_json(path, AnalyticModel.name)

    def load(self, path: Path) -> None:
        saved.read_json(path, AnalyticModel.name)
