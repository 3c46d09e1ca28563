"""Random search: the baseline for any cleverer strategy."""

from __future__ import annotations

from collections.abc import Sequence

from ray_msched.runtime import Measurement
from ray_msched.schedule import Schedule
from ray_msched.search.candidate import Candidate
from ray_msched.search.strategy import BATCH_SIZE, Ledger, Proposal, SearchSetup, SearchStrategy

_ATTEMPTS = 256  # in a row with nothing new, before the space counts as exhausted


class ReplayTrace(SearchStrategy):
    """Replays a random design space with fresh decisions."""

    name = "replay-trace"
    uses_cost_model = False

    def pre_tuning(self, setup: SearchSetup) -> None:
        super().pre_tuning(setup)
        self._ledger = Ledger(setup)

    def generate_measure_candidates(self) -> list[Candidate] | None:
        batch: list[Candidate] = []
        while len(batch) < BATCH_SIZE and (candidate := self._new_candidate()):
            batch.append(candidate)
        return batch or None

    def notify_runner_results(self, candidates: Sequence[Proposal], results: Sequence[Measurement]) -> None:
        super().notify_runner_results(candidates, results)
        for candidate in candidates:
            self._ledger.settle(candidate)

    def _new_candidate(self) -> Candidate | None:
        for _ in range(_ATTEMPTS):
            if (sch := self._sample()) is not None and self._ledger.take(candidate := Candidate.of(sch)):
                return candidate
        return None

    def _sample(self) -> Schedule | None:
        return self.setup.context.sample()


class ReplayFunc(ReplayTrace):
    """Runs the space generator again for every candidate, so its Python may branch on what it samples."""

    name = "replay-func"

    def _sample(self) -> Schedule | None:
        context = self.setup.context
        return context.sample(context.generate())
