"""What tuning returns."""

from __future__ import annotations

import copy
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from cost_models import CostModel, CostModelError
from ray_msched.codegen.generate import generate_bands
from ray_msched.database import Record
from ray_msched.database.traces import schedule_of
from ray_msched.errors import Error, NotTuned
from ray_msched.ir.bands import typical_flops
from ray_msched.runtime import Kernel, compile_program, device_lock
from ray_msched.schedule import Schedule
from ray_msched.search import Outcome
from ray_msched.search.learner import starts_cold


@dataclass(frozen=True)
class Race:
    """The best kernel against `reference`, in alternating rounds. Both allocate their outputs."""

    kernel_seconds: float
    reference_seconds: float

    @property
    def speedup(self) -> float:
        return self.reference_seconds / self.kernel_seconds


class TuneResult:
    """One workload on one target. `trials` and `failed` count this call's; the best may be older.

    With sizes, `bands` has a result for each band, the widest first, and this one sums them up: its time is
    their geometric mean, and its schedule is the widest band's.
    """

    def __init__(self, outcome: Outcome, wall_seconds: float) -> None:
        self._outcome = outcome
        self.bands: Sequence[TuneResult] = ()
        status = outcome.status
        self.dag, self.target, self.run = status.dag, status.target, outcome.run
        self.arm, self.weight = status.arm, status.weight
        self.trials, self.failed = status.trials, status.failed
        self.best_seconds = status.best_seconds
        self.wall_seconds = wall_seconds
        self.ended = status.ended
        """Why the search ended before its budget did, if it did."""
        self.is_stranded = status.is_stranded
        """Whether it ended because its target lost its last node."""
        self.started_cold = starts_cold(outcome.task)
        """Whether its MLP had no weights for this kind of target, and began as the analytic model."""
        self.race: Race | None = None

    @staticmethod
    def _of_bands(bands: Sequence[TuneResult]) -> TuneResult:
        if not bands[0].dag.sizes:
            return bands[0]
        whole = copy.copy(bands[0])
        whole.bands = tuple(bands)
        whole.trials, whole.failed = sum(each.trials for each in bands), sum(each.failed for each in bands)
        whole.weight = sum(each.weight for each in bands)
        if not whole.error:
            whole.best_seconds = statistics.geometric_mean([each.best_seconds for each in whole._tuned])
        return whole

    @property
    def _tuned(self) -> list[TuneResult]:
        return [each for each in self.bands if not each.error] or [self]

    def __repr__(self) -> str:
        best = self.error or f"best_seconds={self.best_seconds:.3g}"
        return f"TuneResult({self.dag.name}, {self.target}, trials={self.trials}, {best})"

    @property
    def error(self) -> str | None:
        """Why there is no kernel, if there is none."""
        if self._outcome.record is not None:
            return None
        first = self._outcome.first_error
        causes = [
            self.ended,
            first and f"{self.failed} of {self.trials} trials failed, the first with {first}",
        ]
        why = "; ".join(filter(None, causes)) or "the budget ended before its first trial"
        return f"Tuning found no working kernel for {self.dag.name} on {self.target}: {why}"

    @property
    def gflops(self) -> float:
        flops = [typical_flops(each.dag) for each in self._tuned]
        mean = flops[0] if len(flops) == 1 else statistics.geometric_mean([each or 1 for each in flops])
        return mean / self.best_seconds / 1e9 if self.best_seconds < math.inf else 0.0

    @property
    def record(self) -> Record:
        if self._outcome.record is None:
            raise NotTuned(self.error)
        return self._outcome.record

    @property
    def schedule(self) -> Schedule:
        """The best schedule: print it for the loop nest, or read its `trace`."""
        return schedule_of(self.record, self.dag)

    @property
    def cost_model(self) -> CostModel:
        """The model, trained on every measurement of the run."""
        try:
            self._outcome.learner.update()
        except CostModelError as error:
            raise Error(str(error)) from error
        return self._outcome.learner.model.model

    def kernel(self) -> Kernel:
        if self._outcome.artifact is None:
            raise NotTuned(self.error)
        artifact = self._outcome.artifact
        if len(self._tuned) > 1:
            with device_lock().shared():
                artifact = compile_program(
                    generate_bands([each.schedule for each in self._tuned], self.target)
                )
        return Kernel(artifact, self.dag, measured=True)
