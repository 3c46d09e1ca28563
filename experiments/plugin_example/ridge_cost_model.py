"""A cost model of your own: ridge regression of log time on the busiest store's features.

pip install ./experiments/plugin_example
ray-msched tune matmul:m=512,n=512,k=512 --cost-model ridge
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cost_models import FEATURE_NAMES, FEATURE_VERSION


class RidgeModel:
    name = "ridge"  # what the `cost_model` column says

    def __init__(self, seed: int = 0, penalty: float = 10.0) -> None:
        self.penalty = penalty
        self.weights = np.zeros(len(FEATURE_NAMES))
        self.samples: dict[int, list[np.ndarray]] = defaultdict(list)

    def update(self, features: Sequence[np.ndarray], seconds: np.ndarray, groups: np.ndarray) -> None:
        for stores, time, group in zip(features, seconds, groups, strict=True):
            if 0 < time < np.inf:  # failures arrive as infinity
                self.samples[int(group)].append(np.append(summary(stores), np.log(time)))
        if self.samples:
            # Times compare only within a group, so each is centred by itself.
            table = np.vstack([rows - np.mean(rows, axis=0) for rows in self.samples.values()])
            x, y = table[:, :-1], table[:, -1]
            self.weights = np.linalg.solve(x.T @ x + self.penalty * np.eye(x.shape[1]), x.T @ y)

    def predict(self, features: Sequence[np.ndarray]) -> np.ndarray:
        return np.array([-summary(stores) @ self.weights for stores in features])  # higher is faster

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({"feature_version": FEATURE_VERSION, "weights": self.weights.tolist()}))

    def load(self, path: Path) -> None:
        saved = json.loads(path.read_text())
        if saved["feature_version"] != FEATURE_VERSION:
            raise ValueError(f"{path} was trained on other features; train it again.")
        self.weights = np.array(saved["weights"])


def summary(stores: np.ndarray) -> np.ndarray:
    """The features of the store with the most arithmetic."""
    if len(stores) == 0:
        return np.zeros(len(FEATURE_NAMES))
    return stores[stores[:, FEATURE_NAMES.index("compute_cycles")].argmax()]
