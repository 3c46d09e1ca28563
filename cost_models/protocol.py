"""What a search asks of a cost model."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np


class CostModelError(Exception):
    """A cost model could not be found, made or loaded, or broke its contract."""


class CostModel(Protocol):
    """Ranks candidates. A candidate's features are one 2-D float32 array with a row per store."""

    def update(self, features: Sequence[np.ndarray], seconds: np.ndarray, groups: np.ndarray) -> None:
        """Learn from new measurements. Failures are infinite; times compare only within a group."""

    def predict(self, features: Sequence[np.ndarray]) -> np.ndarray:
        """One finite score per candidate; higher is faster."""

    def save(self, path: Path) -> None:
        """Write what has been learned to one file."""

    def load(self, path: Path) -> None:
        """Continue from a file that `save` wrote."""
