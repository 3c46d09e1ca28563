import os
import sqlite3
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import ray_msched as ms
from ray_msched.database import Database
from ray_msched.runtime.measure.verify import WrongResult
from ray_msched.target import host_architecture
from ray_msched.tuning import kernels, session
from tests.search.stand_ins import MATMUL, simulate

SPEC = "matmul:m=33,n=40,k=17"
A = np.arange(33 * 17, dtype=np.float32).reshape(33, 17) % 5
B = np.arange(17 * 40, dtype=np.float32).reshape(17, 40) % 3


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    db = tmp_path_factory.mktemp("api") / "tuning.db"
    return db, ms.tune(SPEC, trials=6, db=db, address="in-process", inputs=[A, B], reference=np.matmul)


def test_the_result_has_a_right_kernel_and_its_story(tuned):
    db, result = tuned
    np.testing.assert_array_equal(result.kernel()(A, B), A @ B)
    assert (result.trials, result.failed, result.error) == (6, 0, None)
    assert result.best_seconds == result.record.confirmed_seconds and result.gflops > 0
    assert result.race.speedup == result.race.reference_seconds / result.race.kernel_seconds
    assert ms.build(result.schedule).source == result.kernel().source == ms.load(SPEC, db).source
    frame = ms.analysis.load(db)
    assert len(frame) == 6 and "default" in set(frame["origin"]) and set(frame["cost_model"]) == {"mlp"}


def test_load_finds_nothing_for_another_shape_device_or_file(tuned, tmp_path):
    db, result = tuned
    for spec, options in [("matmul:m=33,n=40,k=18", {}), (SPEC, {"threads": 99}), (SPEC, {"cache": "cold"})]:
        with pytest.raises(ms.NotTuned, match="Tune it"):
            ms.load(spec, db, **options)
    with pytest.raises(ms.NotTuned, match="no database"):
        ms.load(SPEC, tmp_path / "missing.db")
    assert not list(tmp_path.iterdir())
    assert ms.load(SPEC, db, target=result.target.name).target == result.target


def test_load_checks_a_record_whose_source_has_changed(tuned, tmp_path, monkeypatch):
    db = copy_of(tuned[0], tmp_path, "UPDATE records SET program = 'old' || id")
    np.testing.assert_array_equal(ms.load(SPEC, db)(A, B), A @ B)
    i, j = (ms.placeholder(shape) for shape in [(33, 17), (17, 40)])
    other = ms.ComputeDAG([i, j], [ms.compute((33, 40), lambda m, n: i[m, 0] + j[0, n])])
    wrong = ms.build(other).artifact.program
    monkeypatch.setattr(kernels, "generate", lambda *_: wrong)
    with pytest.raises(ms.NotTuned, match="fail their check"):
        ms.load(SPEC, db)


def copy_of(db, tmp_path, statement):
    with sqlite3.connect(db) as source, sqlite3.connect(tmp_path / "copy.db") as copy:
        source.backup(copy)
        copy.execute(statement)
    return tmp_path / "copy.db"


def test_load_checks_the_whole_output_unless_a_final_has(tuned, tmp_path, monkeypatch):
    def wrong(kernel, problem):
        raise WrongResult("the last row differs")

    cut_short = copy_of(tuned[0], tmp_path, "UPDATE records SET confirmed_seconds = NULL")
    np.testing.assert_array_equal(ms.load(SPEC, cut_short)(A, B), A @ B)
    monkeypatch.setattr(kernels, "check_kernel", wrong)
    with pytest.raises(ms.NotTuned, match="the last row differs"):
        ms.load(SPEC, cut_short)
    finalists = copy_of(tuned[0], tmp_path, "DELETE FROM records WHERE confirmed_seconds IS NULL")
    np.testing.assert_array_equal(ms.load(SPEC, finalists)(A, B), A @ B)


def test_load_refuses_a_trace_with_a_missing_decision(tmp_path):
    record = simulate(tmp_path / "db", trials=1).record
    with Database(tmp_path / "db") as database:
        database.reject(record.id, "crashed", None)
        database.commit_record(
            replace(record, trace=record.trace | {"decisions": record.trace["decisions"][1:]})
        )
    with pytest.raises(ms.NotTuned, match="leaves a decision open"):
        ms.load(MATMUL, tmp_path / "db")


def test_the_summary_has_the_time_spent_in_the_model(tmp_path):
    simulate(tmp_path / "db", trials=12)
    with Database(tmp_path / "db") as database:
        summary = database.runs()[0].summary
    assert min(summary["training_seconds"], summary["prediction_seconds"]) > 0
    assert summary["training_seconds"] + summary["prediction_seconds"] < summary["wall_seconds"]


@pytest.mark.skipif(host_architecture() != "x86_64" or os.cpu_count() < 2, reason="needs two targets")
def test_an_ambiguous_target_lists_the_choices(tmp_path):
    for isa in ("x86-64", "x86-64-v2"):
        simulate(tmp_path / "db", trials=1, target=f"cpu:{isa}")
    with pytest.raises(ms.Error, match=r"(?s)ambiguous.*cpu:x86-64,.*cpu:x86-64-v2,"):
        ms.load(MATMUL, tmp_path / "db", target="cpu:*")


def test_workloads_without_inputs_or_axes_tune():
    x = ms.placeholder((10,))
    k = ms.reduce_axis(10)
    options = {"trials": 2, "db": None, "address": "in-process"}
    total = ms.tune(ms.ComputeDAG([x], [ms.compute((), lambda: ms.sum(x[k], axis=k))]), **options)
    assert total.kernel()(np.arange(1, 11, dtype=np.float32)) == 55
    evens = ms.tune(ms.ComputeDAG([], [ms.compute((4,), lambda i: 2 * i)]), **options)
    assert evens.kernel()().tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dag": "matmull"}, "Did you mean matmul"),
        ({"dag": 3}, "ComputeDAG"),
        ({"trials": 0}, "trials must be"),
        ({"trials": 2.5}, "trials must be"),
        ({"seconds": float("nan")}, "seconds must be"),
        ({"seed": -1}, "seed must be"),
        ({"cache": "hot"}, "warm"),
        ({"db": "/no/such/folder/tuning.db"}, "/no/such/folder"),
        ({"target": "tpu"}, "Unknown target"),
        ({"target": "cpu:x86-64,model=other"}, "No node offers"),
        ({"threads": 0}, "threads must be"),
        ({"cost_model": "mpl"}, "Unknown cost model"),
        ({"strategy": "annealing"}, "evolutionary, replay-trace"),
        ({"rules": ["nowhere:Rule"]}, "could not be imported"),
        ({"postprocs": [object()]}, "method apply"),
        ({"callbacks": print}, "must be a list"),
        ({"runner": object}, "method run"),
        ({"inputs": [A]}, "2 array"),
        ({"reference": lambda a, b: a @ b + 1}, "disagree"),
    ],
)
def test_bad_input_is_found_before_ray_starts(options, message, tmp_path, monkeypatch):
    monkeypatch.setattr(session, "connect", lambda *_: pytest.fail("Ray was started"))
    with pytest.raises(ms.Error, match=message):
        ms.tune(**({"dag": SPEC, "db": tmp_path / "db"} | options))
    assert not list(tmp_path.iterdir())


def test_a_missing_compiler_is_found_before_ray_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(session, "connect", lambda *_: pytest.fail("Ray was started"))
    monkeypatch.setenv("CC", "/no/such/compiler")
    with pytest.raises(ms.Error, match="/no/such/compiler"):
        ms.tune(SPEC, db=tmp_path / "db")


def test_load_and_build_import_nothing_heavy(tuned):
    code = f"""
import sys, ray_msched as ms
assert "ray_msched.search" not in sys.modules
ms.build({SPEC!r}), ms.load({SPEC!r}, sys.argv[1])
ms.search.Evolutionary, ms.space.defaults, ms.Schedule, ms.tune
assert not {{"ray", "torch", "pandas", "ml_dtypes"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code, tuned[0]], check=True)
