import csv
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from ray_msched import analysis
from ray_msched.database import Database
from ray_msched.errors import Error
from tests.database.samples import DAG, X, matmul, tiled, write_run

CONTRACT = """run workload target node trial program status error seconds gflops predicted elapsed
    cost_model strategy seed origin"""


@pytest.fixture
def database(tmp_path):
    with Database(tmp_path / "tuning.db") as database:
        yield database


@pytest.mark.filterwarnings("error")
def test_a_run_in_progress_loads_with_the_dtypes_of_an_empty_database(database):
    empty = analysis.load(database.path)
    write_run(database, [2e-6], seed=2**60 + 1, node="n", started=86400.5)
    write_run(database, ["wrong"], seconds=1e-9)
    frame = analysis.load(database.path)
    assert empty.empty and set(CONTRACT.split()) <= set(empty.columns)
    assert list(frame.dtypes.astype(str).items()) == list(empty.dtypes.astype(str).items())
    good, bad = frame.itertuples()
    assert (good.workload, good.target, good.seed, good.node) == (DAG.name, X.name, 2**60 + 1, "n")
    assert good.gflops == pytest.approx(DAG.flop_count / 2e-6 / 1e9)
    assert (good.bytes, good.started) == (3 * 64 * 4, pd.Timestamp("1970-01-02 00:00:00.5Z"))
    assert (bad.status, bad.error) == ("wrong", "why")
    assert pd.isna([bad.seconds, bad.gflops, bad.seed, bad.started, good.error]).all()


@pytest.mark.filterwarnings("error")
def test_a_trial_in_several_databases_appears_once_as_last_revised(database, tmp_path):
    first, second = write_run(database, [1.0, 2.0])
    database.close()
    stale = shutil.copy(database.path, tmp_path / "stale.db")
    with Database(database.path) as newer:
        newer.reject(first, "wrong", "differs")
        newer.confirm({second: 2.5})
        write_run(newer, [3.0], dag=matmul(4))
    Database(tmp_path / "empty.db").close()
    frame = analysis.load([stale, tmp_path / "empty.db", database.path])
    pd.testing.assert_frame_equal(frame, analysis.load(database.path), check_categorical=False)
    assert list(frame.status.cat.categories) == ["ok", "wrong"]


def test_different_workloads_with_one_name_get_different_labels(database):
    for size in (4, 8):
        write_run(database, [1.0], dag=matmul(size))
    with database.file.writing() as connection:
        connection.execute("UPDATE workloads SET name = 'mine'")
    labels = [f"mine [{matmul(size).structural_hash[:8]}]" for size in (4, 8)]
    assert analysis.load(database.path).workload.tolist() == labels


def test_loading_creates_no_file(tmp_path):
    with pytest.raises(Error, match="no database at"):
        analysis.load(tmp_path / "typo.db")
    with pytest.raises(Error, match="No database was named"):
        analysis.load(tmp_path.glob("*.db"))
    assert not list(tmp_path.iterdir())


def test_decisions_become_columns_of_the_selected_rows(database):
    for tile in (1, 2, 4):
        write_run(database, [1.0], trace=tiled(tile).trace.as_json())
    write_run(database, ["schedule_failed"])
    frame = analysis.with_decisions(analysis.load(database.path).iloc[:0:-1])
    assert frame["decision.perfect_tile_0.1"].to_dict() == {3: None, 2: 4, 1: 2}
    assert frame["decision.unroll_0"].tolist() == [pd.NA, 16, 16]


def test_runs_have_their_settings_as_columns(database):
    assert list(analysis.load_runs(database.path).columns) == ["run", "experiment", "started", "ended"]
    database.end_run(database.begin_run({"trials": 8}), {"failed": 1})
    database.begin_run({"trials": 4})
    runs = analysis.load_runs([database.path, database.path])
    assert runs["settings.trials"].tolist() == [8, 4]
    assert runs["ended"].isna().tolist() == runs["summary.failed"].isna().tolist() == [False, True]


def test_exports_keep_numbers_and_keep_text_from_running(database, tmp_path):
    write_run(database, [0.1 + 0.2], node="@SUM(1)", error='=1+1,"é"\r-2', predicted=-3.5, started=1.7e9)
    write_run(database, [1.0], node="+cmd", error="\t=A1")
    frame = analysis.load(database.path)
    analysis.export(frame, tmp_path / "trials.parquet")
    back = pd.read_parquet(tmp_path / "trials.parquet")
    pd.testing.assert_frame_equal(back.dropna(axis=1), frame.dropna(axis=1))
    analysis.export(frame, tmp_path / "trials.CSV")
    with open(tmp_path / "trials.CSV", encoding="utf-8-sig", newline="") as file:
        first, second = csv.DictReader(file)
    assert (first["node"], first["error"]) == ("'@SUM(1)", '\'=1+1,"é"\r-2')
    assert (second["node"], second["error"]) == ("'+cmd", "'\t=A1")
    assert (float(first["seconds"]), first["predicted"], second["predicted"]) == (0.1 + 0.2, "-3.5", "")
    assert frame["node"].tolist() == ["@SUM(1)", "+cmd"]
    with pytest.raises(Error, match=r"\.csv or \.parquet"):
        analysis.export(frame, tmp_path / "trials.xlsx")


def test_export_keeps_the_keys_of_a_groupby(tmp_path):
    table = pd.DataFrame({"arm": ["a", "a"], "seconds": np.array([1.0, 2.0])}).groupby("arm").min()
    analysis.export(table, tmp_path / "table.csv")
    assert pd.read_csv(tmp_path / "table.csv").to_dict("records") == [{"arm": "a", "seconds": 1.0}]


def test_the_database_needs_no_pandas():
    script = "import sys, ray_msched.database; assert not {'pandas', 'torch', 'ray'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)
