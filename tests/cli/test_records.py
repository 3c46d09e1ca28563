import sys

import pandas as pd
import pytest

from ray_msched import analysis
from ray_msched.cli.app import main
from ray_msched.database import Database
from tests.database.samples import tiled, write_run


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder with a tuning.db of three records; gives the exit status and output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with Database("tuning.db") as database:
        write_run(database, [1.0, 2.0, "wrong"], trace=tiled().trace.as_json())

    def run(line):
        monkeypatch.setattr(sys, "argv", ["ray-msched", *line.split()])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, "".join(capsys.readouterr())

    return run


def test_records_move_and_are_reported(run, tmp_path):
    assert run("db export --out all.jsonl") == (0, "Wrote 3 records to all.jsonl\n")
    assert run("db import all.jsonl --db copy.db") == (0, "Added 3 records to copy.db\n")
    assert run("db merge tuning.db copy.db --db both.db") == (0, "Added 3 records to both.db\n")
    assert run("db export --db both.db --out trials.csv")[0] == 0
    assert pd.read_csv("trials.csv")["status"].tolist() == analysis.load().status.tolist()
    assert run("report copy.db --db both.db") == (0, "Wrote report.html\n")
    assert "copy.db, both.db: 3 trials" in (tmp_path / "report.html").read_text()


def test_a_damaged_export_gets_a_plain_warning(run, tmp_path):
    run("db export --out all.jsonl")
    (tmp_path / "cut.jsonl").write_bytes((tmp_path / "all.jsonl").read_bytes()[:-50])
    expected = "Added 2 records to new.db\nwarning: cut.jsonl: skipped damaged line 7.\n"
    assert run("db import cut.jsonl --db new.db") == (0, expected)


@pytest.mark.parametrize(
    "line",
    [
        "report typo.db",
        "report --out missing/report.html",
        "report --out tuning.db",
        "db merge typo.db",
        "db import tuning.db --db new.db",
        "db export --out trials.xlsx",
        "db export --out missing/trials.parquet",
    ],
)
def test_bad_input_exits_with_2_and_the_fix(run, tmp_path, line):
    status, output = run(line)
    assert status == 2 and output.startswith("error: ") and "Fix: " in output
    assert [path.name for path in tmp_path.iterdir()] == ["tuning.db"]
