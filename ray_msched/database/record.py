"""What the database holds, as plain values."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

from ray_msched.errors import tells_of_the_machine

CACHE_MODES = ("warm", "cold")
REPLAYED = "replayed"  # in the place of a cache mode, so that no query for real times finds such a record
NODE_FAILED: Final = "node_failed"


@dataclass(frozen=True, kw_only=True, slots=True)
class Record:
    """One trial. Failures are records too."""

    run: str  # from `Database.begin_run`
    workload: str  # the structural hash, from `Database.commit_workload`
    target: str  # the key, from `Database.commit_target`
    cache: str = "warm"
    node: str | None = None
    trial: int = 0
    program: str | None = None  # hash of the generated source
    trace: Any = field(default=None, repr=False, hash=False)  # `Trace.as_json()`; to store, its text will do
    status: str = "ok"  # or the kind of failure
    error: str | None = None
    seconds: float | None = None  # of one call, as first timed
    confirmed_seconds: float | None = None  # of one call, when timed again among the finalists
    predicted: float | None = None  # the cost model's score; higher is faster
    elapsed: float | None = None  # wall seconds from the start of the run to this result
    cost_model: str | None = None
    strategy: str | None = None
    seed: int | None = None
    origin: str | None = None  # random, database or the mutator's name
    arm: str | None = None
    build_seconds: float | None = None
    run_seconds: float | None = None  # wall time spent checking and timing
    started: float | None = None  # when checking and timing began, in seconds since the epoch
    search_seconds: float | None = None  # spent by the strategy and its populations since the last trial
    model_seconds: float | None = None  # spent on training and predicting since the last trial
    audit_seconds: float | None = None  # of one call, by timings that took no part in any choice
    chosen: int | None = None  # 1 for the record that its search named best
    optimum_seconds: float | None = None  # in a replay, the time of the space's best program
    variant: str | None = None  # the rewrites that its trace begins with
    by_size: str | None = None  # with sizes, the first timing at each, as JSON: {"m=5 n=7": seconds}
    id: int | None = None  # given by the database, and valid in that file only

    @property
    def blames_machine(self) -> bool:
        """Whether the failure says nothing of the program, which may then be tried again."""
        return _blames_machine(self.status, self.error)

    @property
    def best_estimate(self) -> float | None:
        """The seconds to report: the repeat timing where there is one."""
        return self.seconds if self.confirmed_seconds is None else self.confirmed_seconds


@dataclass(frozen=True, kw_only=True, slots=True)
class Run:
    """One call of the tuner. `ended` and `summary` are None while it runs, and if it was killed."""

    id: str  # unique across databases
    experiment: str | None
    started: float
    ended: float | None
    settings: dict[str, Any]
    versions: dict[str, str]
    summary: dict[str, Any] | None


class Brief(NamedTuple):
    """What counting and auditing need of a record: far quicker to read than the whole."""

    id: int
    run: str
    arm: str | None
    trial: int
    program: str | None
    status: str
    error: str | None
    seconds: float | None
    confirmed_seconds: float | None
    standing: float | None
    chosen: int | None

    @property
    def blames_machine(self) -> bool:
        return _blames_machine(self.status, self.error)


def _blames_machine(status: str, error: str | None) -> bool:
    return status == NODE_FAILED or (status != "ok" and tells_of_the_machine(error or ""))
