import os
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from ray_msched.database import Database, DatabaseError, DatabaseWarning, file
from tests.database.samples import DAG, X, best, write_run

PRELUDE = """
import os, resource, signal, sys
from ray_msched.database import Database, DatabaseError
from tests.database.samples import write_run
path = sys.argv[1]
"""


def start(script, path):
    command = [sys.executable, "-c", PRELUDE + script, path]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def execute(path, statement):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(statement)


@pytest.fixture
def path(tmp_path):
    with Database(tmp_path / "my #1 100%?.db") as database:
        write_run(database, [2.0, 1.0])
    return database.path


def test_at_rest_it_is_one_file_that_reading_leaves_alone(path):
    before = contents(path.parent)
    with Database(path, readonly=True) as database:
        assert best(database) == [1.0, 2.0]
        assert contents(path.parent) == before
        with pytest.raises(DatabaseError, match="opened for reading"):
            database.begin_run({})
    assert list(before) == [path.name]


def test_missing_places_are_reported_and_not_created(tmp_path):
    with pytest.raises(DatabaseError, match="no database at"):
        Database(tmp_path / "tuning.db", readonly=True)
    with pytest.raises(DatabaseError, match="no folder"):
        Database(tmp_path / "missing" / "tuning.db")
    with pytest.raises(DatabaseError, match="is a folder"):
        Database(tmp_path)
    assert contents(tmp_path) == {}


def test_an_empty_file_is_an_empty_database(tmp_path):
    (tmp_path / "new.db").touch()
    with Database(tmp_path / "new.db", readonly=True) as database:
        assert best(database) == []
    assert contents(tmp_path) == {"new.db": b""}
    with Database(tmp_path / "new.db") as database:
        assert write_run(database, [1.0]) == [1]


def foreign(path):
    path.unlink()
    execute(path, "PRAGMA journal_mode = WAL; CREATE TABLE records (name)")


SPOILED = {
    "text": (lambda path: path.write_text("a,b\n" * 100), "not a ray-msched database"),
    "one byte": (lambda path: path.write_text("\n"), "not a ray-msched database"),
    "foreign": (foreign, "not a ray-msched database"),
    "newer": (lambda path: execute(path, "PRAGMA user_version = 3"), "(?s)format 3.*upgrade"),
    "cut short": (lambda path: os.truncate(path, 10000), "damaged"),
    "overwritten": (lambda path: path.write_bytes(path.read_bytes()[:-4096] + b"\xff" * 4096), "damaged"),
}


@pytest.mark.parametrize("readonly", [False, True])
@pytest.mark.parametrize("kind", SPOILED)
def test_unusable_files_are_refused_and_left_as_they_were(path, kind, readonly):
    spoil, message = SPOILED[kind]
    spoil(path)
    before = contents(path.parent)
    with pytest.raises(DatabaseError, match=message), Database(path, readonly=readonly) as database:
        best(database)
    assert contents(path.parent) == before


def test_damage_within_a_stored_value_is_reported(path):
    execute(path, "UPDATE records SET trace = x'ffff'; UPDATE tasks SET dictionary = x'00'")
    execute(
        path, "UPDATE workloads SET dag = '{'; UPDATE targets SET target = ''; UPDATE runs SET settings = ''"
    )
    with Database(path, readonly=True) as database:
        for read in (lambda: best(database), database.workloads, database.targets, database.runs):
            with pytest.raises(DatabaseError, match="damaged"):
                read()


@pytest.mark.parametrize(("folder_mode", "file_mode"), [(0o555, 0o666), (0o777, 0o444)])
def test_unwritable_database_is_refused_at_once_but_can_be_read(path, folder_mode, file_mode):
    script = """
if os.getuid() == 0:
    os.setuid(65534)
try:
    Database(path)
except DatabaseError as error:
    print(error)
print(Database(path, readonly=True).count())
"""
    with tempfile.TemporaryDirectory() as folder:  # unlike tmp_path, within reach of another user
        copy = Path(folder, "tuning.db")
        copy.write_bytes(path.read_bytes())
        copy.chmod(file_mode)
        copy.parent.chmod(folder_mode)
        output, _ = start(script, copy).communicate()
        assert "check its permissions" in output and output.endswith("\n2\n")
        assert contents(copy.parent) == {"tuning.db": path.read_bytes()}


def test_a_full_disk_is_reported_and_keeps_what_was_committed(path):
    script = """
resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))
with Database(path) as database:
    try:
        while True:
            print(*write_run(database, [3.0]))
    except DatabaseError as error:
        print(repr(error))
"""
    *ids, error = start(script, path).communicate()[0].splitlines()
    assert "disk is full" in error
    with Database(path) as database:
        assert [record.id for record in database.records(DAG, X)] == [1, 2, *map(int, ids)] != [1, 2]


def test_a_running_writer_can_be_read_and_killing_it_loses_nothing(path):
    script = """
database = Database(path)
while True:
    print(*write_run(database, [0.5]), flush=True)
"""
    with start(script, path) as writer:
        try:
            reported = [int(writer.stdout.readline()) for _ in range(20)]
            with Database(path, readonly=True) as reader:
                assert reader.count() >= 22 and best(reader, 1) == [0.5]
        finally:
            writer.kill()
        reported += map(int, writer.stdout)
    with Database(path, readonly=True) as reader:
        assert {record.id for record in reader.records(DAG, X)} >= set(reported)


def test_runs_create_and_share_a_file_at_once(tmp_path):
    script = """
print("ready", flush=True)
input()
for _ in range(10):
    with Database(path) as database:
        write_run(database, [1.0] * 20)
    with Database(path, readonly=True) as database:
        database.count()
"""
    writers = [start(script, tmp_path / "shared.db") for _ in range(3)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        print(file=writer.stdin, flush=True)
    assert [(writer.communicate()[0], writer.returncode) for writer in writers] == [("", 0)] * 3
    with Database(tmp_path / "shared.db") as database:
        assert (database.count(), len(database.runs())) == (600, 30)


def test_a_lock_that_is_never_released_is_reported(path, monkeypatch):
    monkeypatch.setattr(file, "BUSY_SECONDS", 0.05)
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(DatabaseError, match="locked by another program"):
            Database(path)


@pytest.mark.filterwarnings("error")
def test_a_network_file_system_gets_a_warning(tmp_path, monkeypatch):
    share = tmp_path.resolve() / "my share"
    (share / "local").mkdir(parents=True)
    mount = str(share).replace(" ", r"\040")
    (tmp_path / "mounts").write_text(f"a / ext4 rw\nhost:/x {mount} nfs4 rw\nb {mount}/local xfs rw\n")
    monkeypatch.setattr(file, "MOUNT_TABLE", tmp_path / "mounts")
    with pytest.warns(DatabaseWarning, match=r"(?s)network file system \(nfs4\).*local disk"):
        Database(share / "tuning.db").close()
    Database(share / "local" / "tuning.db").close()
