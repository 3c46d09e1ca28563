"""Holds any cost model to its contract."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from cost_models.protocol import CostModel, CostModelError
from cost_models.registry import model_name


class CheckedModel:
    """Wraps `model`, so that whatever goes wrong in it is a `CostModelError` that names it."""

    def __init__(self, model: CostModel) -> None:
        self.model = model
        self.name = model_name(model)
        self.extractor = getattr(model, "extractor", None)

    def update(self, features: Sequence[np.ndarray], seconds: np.ndarray, groups: np.ndarray) -> None:
        with self._calling("update"):
            self.model.update(features, np.array(seconds, dtype=np.float64), np.array(groups, dtype=np.int64))

    def predict(self, features: Sequence[np.ndarray]) -> np.ndarray:
        if len(features) == 0:
            return np.empty(0)
        with self._calling("predict"):
            scores = np.asarray(self.model.predict(features), dtype=np.float64)
        if scores.shape != (len(features),):
            raise self._broken(f"returned shape {scores.shape} for {len(features)} candidates")
        if not np.isfinite(scores).all():
            count = np.count_nonzero(~np.isfinite(scores))
            raise self._broken(f"returned NaN or infinity for {count} of {len(features)} candidates")
        return scores

    def save(self, path: Path) -> None:
        with self._calling("save"):
            self.model.save(Path(path).expanduser())

    def load(self, path: Path) -> None:
        with self._calling("load"):
            self.model.load(Path(path).expanduser())

    def _broken(self, fault: str) -> CostModelError:
        return CostModelError(
            f"Cost model {self.name!r} {fault}.\nFix: make predict return one finite number per candidate."
        )

    @contextmanager
    def _calling(self, method: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise CostModelError(
                f"Cost model {self.name!r} failed in {method}: {type(error).__name__}: {error}"
            ) from error
