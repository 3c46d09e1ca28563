"""What tune_model found beside PyTorch, kept in the database as the summary of a run of its own."""

from __future__ import annotations

from dataclasses import dataclass, field

from ray_msched.database import Database
from ray_msched.target import Target

FORMAT = 1
_KEY = "beside_pytorch"


@dataclass
class Verdicts:
    reasons: dict[str, str | None] = field(default_factory=dict)
    """By a subgraph's structural hash: why PyTorch keeps it, or None."""
    shapes: set[str] = field(default_factory=set)
    """Those of the inputs that were tuned for."""
    tolerances: dict[str, float | None] = field(default_factory=dict)
    """By the same hash, which is that of no tolerance."""
    ranges: set[tuple[int, int]] = field(default_factory=set)
    """Those of the inputs' extents, fixed ones too, in models that were tuned with dynamic shapes."""


def write_verdicts(database: Database, target: Target, verdicts: Verdicts) -> None:
    summary = {
        "format": FORMAT,
        "reasons": verdicts.reasons,
        "shapes": sorted(verdicts.shapes),
        "tolerances": verdicts.tolerances,
        "ranges": sorted(verdicts.ranges),
    }
    database.end_run(database.begin_run({_KEY: target.key}), summary)


def read_verdicts(database: Database, target: Target) -> Verdicts:
    """For each subgraph, the latest."""
    verdicts = Verdicts()
    for run in database.runs():
        if run.settings.get(_KEY) == target.key and run.summary and run.summary["format"] == FORMAT:
            verdicts.reasons |= run.summary["reasons"]
            verdicts.tolerances |= run.summary.get("tolerances", dict.fromkeys(run.summary["reasons"]))
            verdicts.shapes.update(run.summary["shapes"])
            verdicts.ranges.update(map(tuple, run.summary.get("ranges", ())))
    return verdicts
