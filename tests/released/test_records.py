"""Old records are still found, by the same keys, and still give kernels."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

import ray_msched as ms
from ray_msched.database import Database
from tests.released import machines, readings
from tests.released.folders import assert_kept, expected, needs_x86
from tests.released.internals import internal

DENSE = "dense:m=5,n=12,k=8,constant=true"


def test_named_workloads_keep_their_hashes(release):
    recorded = expected(release, "workloads")
    assert_kept(recorded, {spec: ms.workload(spec).structural_hash for spec in recorded})


def test_imported_subgraphs_keep_their_hashes(release, tmp_path):
    from tests.released.models import subgraph_hashes  # imports torch

    today = subgraph_hashes(tmp_path / "absent.db")
    assert [name for key, name in expected(release, "subgraphs").items() if key not in today] == []


def test_machines_keep_their_keys(release, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_MSCHED_ISA", raising=False)
    assert_kept(expected(release, "machines"), machines.targets(release / "machines.json", tmp_path))


def test_every_record_replays(release):
    with Database(release / "tuning.db", readonly=True) as database:
        for record in map(database.record, range(1, database.count() + 1)):
            schedule = readings.replayed(database.workload(record.workload), record.trace)
            assert schedule.trace == ms.schedule.Trace.from_json(record.trace)


def test_verdicts_on_a_model_are_found(release):
    (run,) = [run for run in expected(release, "database")["runs"] if "beside_pytorch" in run["settings"]]
    with Database(release / "tuning.db", readonly=True) as database:
        target = ms.target.resolve_target(run["settings"]["beside_pytorch"])
        verdicts = internal("read_verdicts")(database, target)
    assert verdicts.shapes == set(run["summary"]["shapes"])
    assert_kept(run["summary"]["reasons"], verdicts.reasons)


def assert_is_the_best_record(kernel, release, cache="warm"):
    dag = ms.workload(DENSE)
    task = expected(release, "database")["tasks"][f"{dag.structural_hash} {kernel.target.key} {cache}"]
    (best,) = [record for record in task["records"] if record["id"] == task["ranking"][0]]
    assert kernel.measured
    assert kernel.source == ms.codegen.generate(readings.replayed(dag, best["trace"]), kernel.target).source
    x, w, bias = readings.inputs_for(dag.inputs)
    np.testing.assert_array_equal(kernel(x - 4, w, bias), np.maximum((x - 4) @ w.T + bias, 0))


@needs_x86
@pytest.mark.parametrize(("threads", "cache"), [(1, "warm"), (2, "cold")])
def test_load_runs_the_best_record_on_any_machine_that_names_its_target(release, threads, cache):
    kernel = ms.load(DENSE, release / "tuning.db", target="cpu:x86-64", threads=threads, cache=cache)
    assert_is_the_best_record(kernel, release, cache)


@needs_x86
def test_load_finds_the_best_record_by_itself_on_the_machine_that_tuned(release, on_the_recorder):
    assert_is_the_best_record(ms.load(DENSE, release / "tuning.db"), release)


@needs_x86
def test_load_runs_a_record_whose_source_has_changed_since(release, on_the_recorder):
    with closing(sqlite3.connect(release / "tuning.db")) as connection, connection:
        connection.execute("UPDATE records SET program = 'old' || program")
    assert_is_the_best_record(ms.load(DENSE, release / "tuning.db"), release)


@needs_x86
def test_an_experiment_spends_only_what_is_left(release, on_the_recorder):
    def trials():
        frame = ms.analysis.load(release / "tuning.db").query("experiment == 'resumed' and trial > 0")
        return {arm: list(rows["trial"]) for arm, rows in frame.groupby("arm", observed=True)}

    file, arms = release / "resumed.toml", expected(release, "experiments")["resumed.toml"]["arms"]
    assert trials() == {arm: [1, 2] for arm in arms}
    file.write_text(file.read_text().replace("trials_per_task = 2", "trials_per_task = 3"))
    readings.command_output("run", file, "--address", "in-process")
    assert trials() == {arm: [1, 2, 3] for arm in arms}
