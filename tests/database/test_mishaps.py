"""Files that are deleted, or shared, while they are being written."""

import shutil

import pytest

from ray_msched.database import Database, DatabaseWarning, file


def runs_in(path):
    with Database(path, readonly=True) as database:
        return len(database.runs())


@pytest.mark.parametrize("writes_after", [0, 2])
@pytest.mark.parametrize("delete", [lambda path: path.unlink(), lambda path: shutil.rmtree(path.parent)])
def test_a_deleted_database_is_written_again(tmp_path, delete, writes_after):
    (path := tmp_path / "folder" / "t.db").parent.mkdir()
    with pytest.warns(DatabaseWarning, match="deleted while in use"), Database(path) as database:
        database.begin_run({})
        delete(path)
        for _ in range(writes_after):
            database.begin_run({})
    assert list(path.parent.iterdir()) == [path] and runs_in(path) == 1 + writes_after


def test_a_file_that_took_its_place_is_left_alone(tmp_path):
    path = tmp_path / "t.db"
    with pytest.warns(DatabaseWarning, match="replaced while in use"), Database(path) as database:
        database.begin_run({})
        path.unlink()
        path.write_text("notes")
    assert path.read_text() == "notes" and runs_in(database.path) == 1


def test_every_checkpoint_holds_the_write_lock_and_the_log_stays_short(tmp_path, monkeypatch):
    connect, held = file._connect, []

    def watched(*arguments):
        connection = connect(*arguments)
        connection.set_trace_callback(
            lambda text: "wal_checkpoint" in text and held.append(database.file._connection.in_transaction)
        )
        return connection

    monkeypatch.setattr(file, "_connect", watched)
    monkeypatch.setattr(file, "_COMMITS_PER_CHECKPOINT", 10)
    with Database(tmp_path / "t.db") as database:
        assert database.file.query("PRAGMA wal_autocheckpoint") == [(0,)]
        for _ in range(200):
            database.begin_run({})
        assert (tmp_path / "t.db-wal").stat().st_size < 60 * 4096
    assert held == [True] * 21
