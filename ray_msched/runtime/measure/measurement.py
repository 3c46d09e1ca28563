"""What became of one candidate."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Status = Literal["ok", "wrong", "crashed", "timeout", "build_failed", "schedule_failed", "node_failed"]


@dataclass(frozen=True)
class Measurement:
    """`seconds` is the median time of one call from Python, and is None unless `status` is "ok".

    `calls` counts the calls behind it. `stopped_early` marks a rough time, far behind the best.
    With sizes, `seconds` is the geometric mean of `by_size`, whose keys are like `m=5 n=7`.
    """

    status: Status
    seconds: float | None = None
    error: str | None = None
    calls: int = 0
    stopped_early: bool = False
    by_size: dict[str, float] | None = field(default=None, hash=False)
