"""Many candidates' rows as one matrix, each row with its roofline estimate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cost_models.features import FEATURE_NAMES
from cost_models.protocol import CostModelError

_CYCLE_COLUMNS = [FEATURE_NAMES.index(f"{part}_cycles") for part in ("compute", "memory", "overhead")]
_LARGEST_FEATURE = 100.0  # as log2(1 + x), beyond any real count; keeps every power finite


@dataclass(frozen=True)
class Stores:
    rows: np.ndarray  # (stores, features)
    owner: np.ndarray  # the candidate of each row, ascending
    share: np.ndarray  # each row's part of its candidate's estimated cycles
    log_cycles: np.ndarray  # per candidate, the natural logarithm of the estimate

    @classmethod
    def of(cls, features: Sequence[np.ndarray]) -> Stores:
        check_features(features)
        rows = np.concatenate([np.empty((0, len(FEATURE_NAMES))), *features], dtype=np.float32)
        rows[np.isnan(rows)] = 0
        rows.clip(-_LARGEST_FEATURE, _LARGEST_FEATURE, out=rows)
        owner = np.repeat(np.arange(len(features)), [len(matrix) for matrix in features])
        cycles = _row_cycles(rows)
        total = np.maximum(np.bincount(owner, cycles, len(features)), 1.0)
        return cls(rows, owner, cycles / total[owner], np.log(total))


def check_features(features: Sequence[np.ndarray]) -> None:
    for matrix in features:
        if matrix.shape[1:] != (len(FEATURE_NAMES),):
            raise CostModelError(
                f"A candidate's features have shape {matrix.shape}, not (stores, {len(FEATURE_NAMES)}).\n"
                "Fix: give the built-in models the features of PerStoreFeature."
            )


def _row_cycles(rows: np.ndarray) -> np.ndarray:
    compute, memory, overhead = np.exp2(rows[:, _CYCLE_COLUMNS].clip(0).T, dtype=np.float64) - 1
    # Arithmetic and memory traffic overlap, but not perfectly: a maximum with a rounded corner.
    return np.maximum(np.cbrt(compute**3 + memory**3) + overhead, 1.0)
