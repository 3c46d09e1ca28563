import math

import numpy as np
import pytest

from ray_msched import analysis
from ray_msched.database import Database
from ray_msched.errors import Error
from tests.database.samples import DAG, X, Y, write_run

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def database(tmp_path):
    with Database(tmp_path / "tuning.db") as database:
        yield database


@pytest.mark.parametrize("name", ["best", "best_so_far", "compare_arms", "failures", "wall_time"])
def test_summaries_have_the_same_columns_for_no_trials_and_for_failures_alone(database, name):
    summarise = getattr(analysis, name)
    empty = summarise(analysis.load(database.path))
    write_run(database, ["crashed"])
    assert empty.empty
    assert list(summarise(analysis.load(database.path)).columns) == list(empty.columns)


def test_best_agrees_with_the_database(database):
    lucky, steady, *_ = write_run(database, [1.0, 1.1, 1.2, "timeout"])
    database.confirm({lucky: 2.0, steady: 1.5})
    write_run(database, [5.0], target=Y)
    write_run(database, [7.0], target=Y, cache="cold")
    table = analysis.best(analysis.load(database.path))
    assert table[["target", "cache", "best_seconds"]].values.tolist() == [
        [X.name, "warm", 1.5],
        [Y.name, "cold", 7.0],
        [Y.name, "warm", 5.0],
    ]
    assert table["id"][0] == database.top_k(DAG, X, 1)[0].id
    assert table["best_gflops"][0] == pytest.approx(DAG.flop_count / 1.5e9)


def test_best_so_far_counts_failures_and_keeps_searches_apart(database):
    write_run(database, ["crashed", 3.0, 4.0, "timeout", 2.0], seed=0)
    write_run(database, [9.0], seed=1)
    curves = analysis.best_so_far(analysis.load(database.path))
    first = curves[curves["seed"] == 0]
    assert first["trials"].tolist() == first["wall_seconds"].tolist() == [1, 2, 3, 4, 5]
    np.testing.assert_array_equal(first["best_seconds"], [np.nan, 3, 3, 3, 2])
    assert curves[curves["seed"] == 1][["trials", "best_seconds"]].values.tolist() == [[1, 9]]


def test_a_resumed_experiment_continues_its_curve(database):
    for outcomes in ([3.0, 2.0], [4.0, 1.0], [5.0]):
        write_run(database, outcomes, experiment="study", arm="a")
    curve = analysis.best_so_far(analysis.load(database.path))
    assert curve["trials"].tolist() == curve["wall_seconds"].tolist() == [1, 2, 3, 4, 5]
    assert curve["best_seconds"].tolist() == [3, 2, 2, 1, 1]


@pytest.mark.parametrize("column", ["arm", "cost_model"])
def test_arms_are_compared_across_seeds(database, column):
    for seed, seconds in enumerate([1.0, 2.0, 4.0]):
        write_run(database, [9.0, seconds], seed=seed, experiment="study", **{column: "mlp"})
    write_run(database, [6.0], seed=0, **{column: "random"})
    write_run(database, ["crashed"], seed=0, **{column: "broken"})
    mlp, random, broken = analysis.compare_arms(analysis.load(database.path)).itertuples()
    factor = math.exp(4.302653 * math.log(2) / math.sqrt(3))  # Student's t for 95% and 2 degrees of freedom
    assert (mlp.low_seconds, mlp.best_seconds, mlp.high_seconds) == pytest.approx(
        (2 / factor, 2, 2 * factor), 1e-4
    )
    assert (getattr(mlp, column), mlp.searches, mlp.mean_trials, mlp.slowdown) == ("mlp", 3, 2, 1)
    assert random.slowdown == pytest.approx(3) and math.isnan(random.low_seconds)
    assert (broken.searches, broken.succeeded) == (1, 0) and math.isnan(broken.best_seconds)


def test_bad_comparisons_are_refused(database):
    frame = analysis.load(database.path)
    with pytest.raises(Error, match="no column 'model'"):
        analysis.compare_arms(frame, "model")
    with pytest.raises(Error, match="fraction"):
        analysis.compare_arms(frame, confidence=95)


def test_failures_that_differ_in_numbers_only_share_a_cause(database):
    write_run(database, [1.0])
    write_run(database, ["crashed"], error=None)
    write_run(database, ["wrong"], error="element 3 is 1.5e-3\ndetails")
    write_run(database, ["wrong"], error="element 17 is 2")
    table = analysis.failures(analysis.load(database.path))
    assert table[["status", "cause", "trials", "share"]].values.tolist() == [
        ["wrong", "element # is #", 2, 0.5],
        ["crashed", "", 1, 0.25],
    ]


def test_wall_time_counts_overlapping_measurements_once(database):
    run = database.begin_run({})
    for node, start, length in (
        ("a", 100, 4),
        ("b", 101, 1),
        ("b", 103, 2),
        ("a", 108, 1),
        ("a", None, None),
    ):
        write_run(
            database,
            [1.0],
            run=run,
            node=node,
            started=start,
            run_seconds=length,
            build_seconds=3,
            elapsed=10,
        )
    (row,) = analysis.wall_time(analysis.load(database.path)).itertuples()
    assert (row.trials, row.nodes, row.build_seconds, row.run_seconds) == (5, 2, 15, 8)
    assert (row.wall_seconds, row.measuring_seconds, row.other_seconds) == (10, 6, 4)
