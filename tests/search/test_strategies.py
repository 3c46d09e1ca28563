import random
import statistics
import time

import numpy as np
import pytest

import ray_msched as ms
from cost_models import AnalyticModel
from ray_msched.search import (
    Candidate,
    Evolutionary,
    Measurement,
    ReplayFunc,
    ReplayTrace,
    SearchSetup,
    SearchStrategy,
)
from ray_msched.search.selection import choose_batch
from ray_msched.space import MeasureCandidate, TuneContext
from ray_msched.target import resolve_target
from tests.search.stand_ins import MATMUL, TILES, OddMachine, rows_of, simulate, splits

STRATEGIES = [Evolutionary, ReplayTrace, ReplayFunc]
OK = Measurement("ok", 1e-3)


def setup():
    context = TuneContext(ms.workload(MATMUL), resolve_target(), space=TILES, postprocs=[])
    return SearchSetup(context=context, cost_model=AnalyticModel())


@pytest.mark.parametrize("make", STRATEGIES)
def test_calls_out_of_order_raise(make):
    strategy = make()
    for call in (strategy.generate_measure_candidates, strategy.post_tuning):
        with pytest.raises(ms.Error, match="pre_tuning"):
            call()
    with pytest.raises(ms.Error, match="pre_tuning"):
        strategy.notify_runner_results([], [])
    strategy.pre_tuning(setup())
    with pytest.raises(ms.Error, match="post_tuning"):
        strategy.pre_tuning(setup())
    batch = strategy.generate_measure_candidates()
    strategy.notify_runner_results(batch[:1], [OK])
    with pytest.raises(ms.Error, match="once"):
        strategy.notify_runner_results(batch[:1], [OK])
    strategy.post_tuning()
    with pytest.raises(ms.Error, match="pre_tuning"):
        strategy.generate_measure_candidates()


@pytest.mark.parametrize("make", STRATEGIES)
def test_batches_may_be_outstanding_and_answered_in_any_order(make):
    strategy = make()
    strategy.pre_tuning(setup())
    first, second = strategy.generate_measure_candidates(), strategy.generate_measure_candidates()
    strategy.notify_runner_results(second[::-1] + first[:3], [OK] * 11)
    third = strategy.generate_measure_candidates()
    assert len({candidate.fingerprint for candidate in first + second + third}) == 24


@pytest.mark.parametrize("strategy", ["evolutionary", "replay-trace", "replay-func"])
def test_an_exhausted_space_ends_the_search_with_its_best(db, strategy):
    result = simulate(db, space=splits(2, 3, 4), strategy=strategy, trials=100)
    rows = rows_of(db, result)
    assert result.trials == len(rows) == 3
    assert result.best_seconds == min(row.seconds for row in rows)
    assert "no new schedule" in result.ended
    assert {row.strategy for row in rows} == {strategy}


def test_the_mlp_finds_faster_candidates_than_random(tmp_path):
    def typical(model, seed):
        db = tmp_path / f"{model}{seed}.db"
        result = simulate(db, runner=OddMachine, cost_model=model, seed=seed, trials=48, deterministic=True)
        return statistics.mean(row.seconds for row in rows_of(db, result)[16:])

    for seed in range(2):
        learned = typical("mlp", seed)
        assert learned < 0.85 * typical("random", seed)
        assert learned < 0.85 * typical("analytic", seed)


class Rescaled(AnalyticModel):
    def predict(self, features):
        return super().predict(features) * 1024 - 2**20


def test_a_seeded_search_repeats_and_uses_only_the_order_of_scores(tmp_path):
    def programs(name, **options):
        result = simulate(tmp_path / name, trials=28, deterministic=True, **options)
        return [(row.program, row.origin) for row in rows_of(tmp_path / name, result)]

    first = programs("a", seed=3)
    assert first == programs("b", seed=3, cost_model=Rescaled)
    assert first != programs("c", seed=4)


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_search_mutates_and_ends_with_descent(db, deterministic):
    rows = rows_of(db, simulate(db, runner=OddMachine, trials=48, deterministic=deterministic))
    origins = [row.origin for row in rows]
    assert set(origins[8:32]) - {"random", "descent"}
    assert "descent" not in origins[:32] and "descent" in origins[40:]
    assert all(row.predicted is not None for row in rows)


def test_a_batch_is_not_near_copies():
    crowd = [np.full((1, 4), 1 + i * 1e-4, np.float32) for i in range(20)]
    others = list(np.random.default_rng(0).normal(size=(40, 1, 4)).astype(np.float32))
    ranked = [Candidate(b"", i, "mutated", features) for i, features in enumerate(crowd + others)]
    chosen = choose_batch(ranked, 8, 0.5, random.Random(0))
    assert chosen[0] == 0 and len(set(chosen)) == 8
    assert sum(place < 20 for place in chosen) <= 4


@pytest.mark.parametrize(("share", "sampled"), [(0, 0), (1, 7)])
def test_random_share_is_how_often_a_sample_is_taken_for_its_own_sake(share, sampled):
    rows = np.random.default_rng(0).normal(size=(40, 1, 4))
    ranked = [Candidate(b"", i, "mutated" if i < 30 else "random", each) for i, each in enumerate(rows)]
    assert sum(place >= 30 for place in choose_batch(ranked, 8, 0.0, random.Random(0), share)) == sampled
    with pytest.raises(ms.Error, match="from 0 to 1"):
        Evolutionary(random_share=share + 1.5)


class Hesitant(SearchStrategy):
    """Says "wait" every other time, and proposes everything twice."""

    def __init__(self):
        self.calls, self.statuses = 0, []

    def generate_measure_candidates(self):
        self.calls += 1
        return [MeasureCandidate.of(self.setup.context.sample())] * 2 if self.calls % 2 else []

    def notify_runner_results(self, candidates, results):
        assert all(isinstance(candidate, MeasureCandidate) for candidate in candidates)
        self.statuses += [result.status for result in results]


def test_a_users_strategy_hears_of_each_candidate_and_duplicates_are_not_trials(db):
    strategy = Hesitant()
    result = simulate(db, strategy=strategy, trials=5)
    assert result.trials == len(rows_of(db, result)) == strategy.statuses.count("ok") == 5
    assert strategy.statuses.count("duplicate") >= 4


class Slow(AnalyticModel):
    updates = 0

    def update(self, features, seconds, groups):
        self.updates += 1
        time.sleep(0.3)


def test_a_slow_model_is_trained_less_often(db):
    result = simulate(db, cost_model=Slow, trials=48)
    assert 1 <= result.cost_model.updates <= 2 + result.wall_seconds / 1.5
