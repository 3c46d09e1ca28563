"""A schedule on its way to being measured, in a form that is cheap to send and to keep."""

from __future__ import annotations

import functools
import pickle
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ray_msched.schedule import Schedule, Trace


@dataclass(frozen=True, slots=True, eq=False)
class Candidate:
    """Most candidates are scored and dropped, so the trace stays packed until someone reads it."""

    packed: bytes = field(repr=False)
    fingerprint: int
    origin: str
    features: np.ndarray | None = field(default=None, repr=False)
    predicted: float | None = None

    @classmethod
    def of(
        cls,
        sch: Schedule,
        origin: str = "random",
        features: np.ndarray | None = None,
        predicted: float | None = None,
    ) -> Candidate:
        """`sch` must be postprocessed, as the schedules of `TuneContext.sample` and `mutate` are."""
        return cls(sch.trace.packed, sch.fingerprint(), origin, features, predicted)

    def __reduce__(self) -> tuple[Any, ...]:
        """The driver receives dozens for each trial, and a dataclass's own way is slow."""
        return Candidate, (self.packed, self.fingerprint, self.origin, self.features, self.predicted)

    @property
    def trace(self) -> Trace:
        return _unpacked(self.packed)


_unpacked = functools.lru_cache(256)(pickle.loads)  # the best few are read again for every generation
