"""Optuna's tree-structured Parzen estimator, over a space's typed parameters."""

from __future__ import annotations

import importlib.util
import math
import warnings
from collections.abc import Sequence
from typing import Any

from ray_msched.errors import Error
from ray_msched.runtime import Measurement
from ray_msched.schedule import Schedule
from ray_msched.search.candidate import Candidate
from ray_msched.search.strategy import Ledger, Proposal, SearchSetup, SearchStrategy
from ray_msched.space import Parameter

_ASKS = 3  # that give nothing new, before a random schedule takes the turn
_SAMPLES = 256  # the same, before the space counts as exhausted


class OptunaSearch(SearchStrategy):
    """`startup_trials` are random. It needs the `optuna` extra."""

    name = "optuna"
    uses_cost_model = False

    def __init__(self, *, startup_trials: int = 10, multivariate: bool = True) -> None:
        if importlib.util.find_spec("optuna") is None:
            raise Error("The strategy optuna needs Optuna.\nFix: pip install 'ray-msched[optuna]'")
        self.startup_trials, self.multivariate = startup_trials, multivariate

    def pre_tuning(self, setup: SearchSetup) -> None:
        import optuna

        super().pre_tuning(setup)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with warnings.catch_warnings(category=optuna.exceptions.ExperimentalWarning, action="ignore"):
            sampler = optuna.samplers.TPESampler(
                n_startup_trials=self.startup_trials,
                multivariate=self.multivariate,
                group=self.multivariate,  # each design space has parameters of its own
                constant_liar=True,
                seed=setup.context.rng.getrandbits(31),
            )
        self._study, self._ledger = optuna.create_study(sampler=sampler), Ledger(setup)
        self._parameters = setup.context.parameters()
        self._awaiting: dict[int, list[Any]] = {}  # Optuna's trials, by the fingerprint that they gave
        self._values = {candidate.fingerprint: math.log(seconds) for candidate, seconds in setup.history}

    def generate_measure_candidates(self) -> list[Candidate] | None:
        for _ in range(_ASKS):
            trial = self._study.ask()
            if (sch := self._suggested(trial)) is None:
                self._study.tell(trial, math.inf)
            elif (candidate := Candidate.of(sch, self.name)).fingerprint in self._values:
                self._study.tell(trial, self._values[candidate.fingerprint])
            else:
                self._awaiting.setdefault(candidate.fingerprint, []).append(trial)
                if self._ledger.take(candidate):
                    return [candidate]
        samples = filter(None, (self.setup.context.sample() for _ in range(_SAMPLES)))
        return next(([each] for each in map(Candidate.of, samples) if self._ledger.take(each)), None)

    def notify_runner_results(self, candidates: Sequence[Proposal], results: Sequence[Measurement]) -> None:
        super().notify_runner_results(candidates, results)
        for candidate, result in zip(map(self._ledger.settle, candidates), results, strict=True):
            value = self._values[candidate.fingerprint] = math.log(result.seconds or math.inf)
            for trial in self._awaiting.pop(candidate.fingerprint, ()):
                self._study.tell(trial, value)

    def _suggested(self, trial: Any) -> Schedule | None:
        space = _suggest(trial, self._parameters.design_space)
        values = {each.name: _suggest(trial, each) for each in self._parameters.of(space)}
        return self._parameters.realize({self._parameters.design_space.name: space, **values})


def _suggest(trial: Any, parameter: Parameter) -> Any:
    places = range(len(parameter.values))
    if len(places) == 1:
        return parameter.values[0]
    if parameter.kind == "ordinal":
        return parameter.values[trial.suggest_int(parameter.name, 0, places[-1])]
    return parameter.values[trial.suggest_categorical(parameter.name, places)]
