import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from ray_msched.database import Database, DatabaseError, Record
from tests.database.samples import DAG, X, Y, best, matmul, write_run


@pytest.fixture
def database(tmp_path):
    with Database(tmp_path / "tuning.db") as database:
        yield database


def test_every_field_comes_back(database):
    text = "'); DROP TABLE records; -- é\n\"\0"
    record = Record(
        run=database.begin_run({}), workload=database.commit_workload(DAG), target=database.commit_target(X),
        cache="cold", node=text, trial=3, program="abc", trace={"steps": [[text, 1.5, None]]}, error=text,
        seconds=1e-3, confirmed_seconds=2e-3, predicted=-4.5, elapsed=9.0, cost_model="mlp", strategy="s",
        seed=2**63 - 1, origin="random", arm=text, build_seconds=0.5, run_seconds=0.25, started=1.7e9,
    )  # fmt: skip
    id = database.commit_record(record)
    database.close()
    with Database(database.path, readonly=True) as reopened:
        assert list(reopened.records(DAG, X, cache="cold", arm=text)) == [dataclasses.replace(record, id=id)]
        assert [dag.structural_hash for dag in reopened.workloads()] == [DAG.structural_hash]


def test_numpy_scalars_and_undecodable_text_are_stored(database):
    (id,) = write_run(
        database, [np.float32(0.5)], seed=np.int64(3), predicted=np.nan, error="bad \udcff byte"
    )
    record = database.record(id)
    assert (record.seconds, record.seed, record.predicted, record.error) == (0.5, 3, None, r"bad \udcff byte")


def test_failures_never_win(database):
    write_run(database, ["build_failed", "timeout"])
    write_run(database, ["wrong"], seconds=1e-9, confirmed_seconds=1e-9)
    write_run(database, [0.0, -1.0, math.nan, math.inf, None])
    assert best(database) == []
    write_run(database, ["build_failed", 3e-3, "timeout", 2e-3])
    assert best(database, 1) == [2e-3]
    assert best(database, 3) == [2e-3, 3e-3]
    assert best(database, 0) == []
    assert database.count() == len(list(database.records(DAG, X))) == 12


def test_records_are_keyed_by_structure_device_and_cache(database):
    write_run(database, [1e-3], target=X)
    write_run(database, [5e-3], target=Y)
    write_run(database, [9e-3], target=Y, cache="cold")
    assert best(database, target=Y) == best(database, dag=matmul(label="renamed"), target=Y) == [5e-3]
    assert best(database, target=Y, cache="cold") == [9e-3]
    assert best(database, target=dataclasses.replace(X, threads=1)) == []
    assert best(database, dag=matmul(9)) == best(database, dag=matmul(dtype="float64")) == []
    assert database.has_workload(DAG) and not database.has_workload(matmul(9))
    assert database.targets(DAG) == database.targets() == [X, Y]
    assert database.targets(matmul(9)) == []


def test_repeat_timings_outrank_lucky_first_timings(database):
    lucky, steady, _, _ = write_run(database, [1.0, 1.1, 1.2, 1.3])
    database.confirm({lucky: 2.0, steady: 1.5})
    assert best(database) == [1.5, 1.2, 1.3, 2.0]


@pytest.mark.parametrize(("later", "winner"), [(0.8, 0.8), (1.48, 1.5)])
def test_an_interrupted_run_wins_by_more_than_noise_only(database, later, winner):
    (champion,) = write_run(database, [0.5])
    database.confirm({champion: 1.5})
    write_run(database, [later])
    assert best(database, 1) == [winner]


def test_timing_again_replaces_the_earlier_repeat_timing(database):
    old, _ = write_run(database, [1.0, 1.1])
    database.confirm({old: 3.0})
    (new,) = write_run(database, [2.0])
    assert best(database) == [2.0, 3.0, 1.1]
    database.confirm({old: 1.0, new: 2.1})
    assert best(database) == [1.0, 1.1, 2.1]


def test_a_wrong_program_loses_in_every_run_and_frees_those_it_beat(database):
    write_run(database, [0.9], program="bad")
    run = database.begin_run({})
    (bad,) = write_run(database, [1.0], program="bad", run=run)
    write_run(database, [2.0], run=run)
    write_run(database, [3.0])
    database.confirm({bad: 4.0})
    assert best(database) == [0.9, 3.0, 2.0]  # each program once
    database.reject(bad, "wrong", "element 3 differs")
    assert best(database) == [2.0, 3.0]
    assert (database.record(bad).status, database.record(bad).seconds) == ("wrong", None)


def test_an_experiment_finds_its_arms_earlier_records(database):
    write_run(database, [3.0], experiment="study", arm="mlp")
    write_run(database, [1.0], experiment="study", arm="random")
    write_run(database, [0.5], experiment="other", arm="mlp")
    (last,) = write_run(database, [2.0], experiment="study", arm="mlp")
    assert [record.seconds for record in database.records(DAG, X, experiment="study", arm="mlp")] == [
        3.0,
        2.0,
    ]
    assert best(database, experiment="study") == [1.0, 2.0, 3.0]
    assert best(database, arm="mlp") == [0.5, 2.0, 3.0]
    assert best(database, run=database.record(last).run) == [2.0]
    assert len(database.runs(experiment="study")) == 3


def test_a_run_keeps_its_settings_versions_and_summary(database):
    id = database.begin_run({"trials": np.int64(8), "db": Path("a.db"), "seconds": None})
    assert database.runs()[0].ended is None
    database.end_run(id, {"trials": 8})
    (run,) = database.runs()
    assert (run.id, run.summary) == (id, {"trials": 8})
    assert run.settings == {"trials": 8, "db": "a.db", "seconds": None}
    assert run.versions["numpy"] == np.__version__
    assert run.ended >= run.started


def test_similar_traces_take_little_room(database):
    rng, run = np.random.default_rng(0), database.begin_run({})
    traces = [[["split", f"loop{step}", int(rng.integers(4)) if step % 8 == 0 else 0] for step in range(80)]
              for _ in range(50)]  # fmt: skip
    for trace in traces:
        write_run(database, [1.0], run=run, trace=trace)
    assert [record.trace for record in database.records(DAG, X)] == traces
    assert database.file.query("SELECT max(length(trace)) FROM records")[0][0] < 100


@pytest.mark.parametrize("filters", [{}, {"arm": "a"}, {"experiment": "e"}])
def test_finding_the_best_does_not_visit_the_rest(database, filters):
    with database.file.writing() as connection:
        ids = write_run(database, np.linspace(1, 2, 2000), arm="a", experiment="e")
    database.confirm({ids[0]: 5.0})
    steps = []
    connection.set_progress_handler(lambda: steps.append(1), 1)
    assert best(database, 1, **filters) == [5.0]
    assert len(steps) < 500


def test_threads_share_one_database(database):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: (write_run(database, [1.0] * 25), best(database)), range(4)))
    assert database.count() == 100


def test_misuse_is_refused_and_changes_nothing(database):
    (id,) = write_run(database, [1.0])
    record = database.record(id)
    for change, message in [
        ({"run": "x"}, "no run"),
        ({"workload": "x"}, "commit_workload"),
        ({"cache": "hot"}, "cache mode"),
        ({"seed": 2**64}, "too large"),
    ]:
        with pytest.raises(DatabaseError, match=message):
            database.commit_record(dataclasses.replace(record, **change))
    for timings in ({id: 2.0, 99: 1.0}, {id: math.nan}):
        with pytest.raises(DatabaseError):
            database.confirm(timings)
    assert list(database.records(DAG, X)) == [record]
