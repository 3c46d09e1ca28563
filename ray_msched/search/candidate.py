"""A schedule on its way to being measured, in a form that is cheap to send and to keep."""

from __future__ import annotations

import pickle
from dataclasses import dataclass, field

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
    def of(cls, sch: Schedule, origin: str = "random", features: np.ndarray | None = None) -> Candidate:
        """`sch` must be postprocessed, as the schedules of `TuneContext.sample` and `mutate` are."""
        return cls(pickle.dumps(sch.trace), sch.fingerprint(), origin, features)

    @property
    def trace(self) -> Trace:
        return pickle.loads(self.packed)
