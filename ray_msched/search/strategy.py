"""What a search strategy is given, and the order in which it is called."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from cost_models import CostModel
from ray_msched.errors import Error
from ray_msched.runtime import Measurement
from ray_msched.schedule import Schedule
from ray_msched.search.candidate import Candidate
from ray_msched.search.workers.pool import LocalWorkers, Workers
from ray_msched.space import FeatureExtractor, MeasureCandidate, PerStoreFeature, TuneContext

BATCH_SIZE = 8

Proposal = Candidate | MeasureCandidate


def _wait_here(future: Future[Any], handler: Callable[[Future[Any]], None]) -> None:
    future.exception()
    handler(future)


@dataclass(frozen=True, kw_only=True)
class SearchSetup:
    """One task, as its strategy sees it. The driver keeps the budget and trains the model."""

    context: TuneContext
    cost_model: CostModel
    extractor: FeatureExtractor = field(default_factory=PerStoreFeature)
    expected_trials: int = 64
    progress: Callable[[], float] = lambda: 0.0
    """The share of the budget that is spent, from 0 to 1."""
    first: Sequence[Schedule] = ()
    """Schedules worth measuring before any search."""
    transferred: Sequence[Schedule] = ()
    """The best of similar workloads in the database, repaired to fit this one."""
    history: Sequence[tuple[Candidate, float]] = ()
    """Earlier runs' candidates and their seconds, infinite for a failure."""
    deterministic: bool = False
    workers: Workers = field(default_factory=LocalWorkers)
    when_done: Callable[[Future[Any], Callable[[Future[Any]], None]], None] = _wait_here
    """Has the driver's thread call a function with a future, once that is done."""


class SearchStrategy:
    """Chooses what to measure. A subclass needs only `generate_measure_candidates`.

    The calls are `pre_tuning`; any number of `generate_measure_candidates` and
    `notify_runner_results`, in any order; `post_tuning`.
    """

    uses_cost_model = True
    """If false, no features are extracted and the model is not trained."""

    proposes_first = False
    """If true, it proposes `setup.first` itself. Otherwise the driver measures those before asking it."""

    _setup: SearchSetup | None = None

    @property
    def setup(self) -> SearchSetup:
        if self._setup is None:
            raise Error(f"{type(self).__name__} is not tuning. Call pre_tuning first.")
        return self._setup

    def pre_tuning(self, setup: SearchSetup) -> None:
        if self._setup is not None:
            raise Error(f"{type(self).__name__} is already tuning. Call post_tuning first.")
        self._setup = setup

    def generate_measure_candidates(self) -> Sequence[Proposal] | None:
        """The next batch; `[]` to be asked again later; None when there is nothing left to try."""
        raise NotImplementedError

    def notify_runner_results(self, candidates: Sequence[Proposal], results: Sequence[Measurement]) -> None:
        """Any candidates of any earlier batches. One that was not measured again has status "duplicate"."""
        name = type(self).__name__
        if self._setup is None:
            raise Error(f"{name} is not tuning. Call pre_tuning first.")
        if len(candidates) != len(results):
            raise Error(f"{name} got {len(results)} results for {len(candidates)} candidates. Give one each.")

    def post_tuning(self) -> None:
        if self._setup is None:
            raise Error(f"{type(self).__name__} is not tuning. Call pre_tuning first.")
        self._setup = None


class Ledger:
    """Which schedules a strategy has handed out, and which of those still await a result."""

    def __init__(self, setup: SearchSetup) -> None:
        self.order = [candidate.fingerprint for candidate, _ in setup.history]
        self.taken = set(self.order)
        self.awaited: set[int] = set()

    def take(self, candidate: Candidate) -> bool:
        """Whether it is new."""
        if candidate.fingerprint in self.taken:
            return False
        self.order.append(candidate.fingerprint)
        self.taken.add(candidate.fingerprint)
        self.awaited.add(candidate.fingerprint)
        return True

    def settle(self, candidate: Proposal) -> Candidate:
        if not isinstance(candidate, Candidate) or candidate.fingerprint not in self.awaited:
            raise Error("No result is awaited for this candidate. Notify once for each that was generated.")
        self.awaited.remove(candidate.fingerprint)
        return candidate
