import dataclasses
import json
import shutil

import pytest

from ray_msched.database import Database, DatabaseError, DatabaseWarning, export_jsonl, import_jsonl, merge
from ray_msched.errors import Error
from tests.database.samples import DAG, X, Y, best, matmul, tiled, write_run

TRACE = tiled().trace.as_json()


def everything(path):
    with Database(path, readonly=True) as database:
        records = [
            dataclasses.replace(record, id=None)
            for dag in database.workloads()
            for target in database.targets(dag)
            for record in database.records(dag, target)
        ]
        return database.runs(), records, best(database)


@pytest.fixture
def source(tmp_path):
    with Database(tmp_path / "source.db") as database:
        write_run(database, ["crashed"], dag=matmul(4), target=Y, error="é\u2028\r\n")
        lucky, *_ = write_run(database, [1.0, 2.0, 3.0], trace=TRACE, experiment="study", arm="a")
        database.confirm({lucky: 2.5})
    return database.path


@pytest.fixture
def log(source):
    assert export_jsonl(source, source.with_name("records.jsonl")) == 4
    return source.with_name("records.jsonl")


def test_merging_copies_everything_once(source, tmp_path):
    assert merge([source, source], tmp_path / "all.db") == 4
    assert (
        merge(source, tmp_path / "all.db") == merge(tmp_path / "all.db", source) == merge(source, source) == 0
    )
    assert everything(tmp_path / "all.db") == everything(source)


def test_merging_keeps_both_sides_records(source, tmp_path):
    with Database(tmp_path / "other.db") as other:
        write_run(other, [0.5] * 1500, trace=tiled(2).trace.as_json(), program="one")
    assert merge(other.path, source) == 1500
    with Database(source) as merged:
        assert [(r.seconds, r.trace == TRACE) for r in merged.top_k(DAG, X, 2)] == [(0.5, False), (1.0, True)]


def test_later_verdicts_travel_and_a_stale_copy_does_not_undo_them(source, tmp_path):
    stale, merged = shutil.copy(source, tmp_path / "stale.db"), shutil.copy(source, tmp_path / "merged.db")
    with Database(source) as database:
        first, second, _ = database.records(DAG, X)
        database.reject(first.id, "wrong", "differs")
        database.confirm({second.id: 2.2})
        database.end_run(first.run, {"trials": 3})
    assert merge([source, stale], merged) == 0
    assert everything(merged) == everything(source)
    assert everything(merged)[2] == [2.2, 3.0]


def test_a_bad_source_stops_the_merge_before_it_writes(source, tmp_path):
    with pytest.raises(DatabaseError, match="no database at"):
        merge([source, tmp_path / "typo.db"], tmp_path / "all.db")
    assert not (tmp_path / "all.db").exists()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", "\n  \n"),
        lambda text: text.rstrip(),
        lambda text: 2 * ("\ufeff" + text),
        lambda text: text.replace('"seconds":1.0', '"seconds":1').replace('"trial":1', '"trial":1.0'),
        lambda text: text.replace(r"\u00e9\u2028", "é\u2028"),
    ],
)
def test_an_export_imports_to_the_same_however_it_was_saved(source, log, tmp_path, resave):
    log.write_bytes(resave(log.read_text()).encode())
    assert [import_jsonl(log, tmp_path / "new.db") for _ in range(2)] == [4, 0]
    assert everything(tmp_path / "new.db") == everything(source)


def test_half_a_last_line_is_skipped_with_a_warning(log, tmp_path):
    log.write_text(log.read_text()[:-200])
    with pytest.warns(DatabaseWarning, match="skipped damaged line 11"):
        assert import_jsonl(log, tmp_path / "new.db") == 3
    with Database(tmp_path / "new.db") as database:
        known = [record.trace for record in database.records(DAG, X, experiment="study", arm="a")]
        assert known == [TRACE] * 2  # what a resumed run reads, so as not to try them again
        write_run(database, [4.0])
    with Database(tmp_path / "new.db") as database:
        assert database.count() == 4


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("ray-msched-records", {"version": 3}, "another release"),
        ("ray-msched-records", {"type": "record"}, "an export begins with"),
        ("workload", {"dag": matmul(5).as_json()}, "claims to be"),
        ("workload", {"dag": "__import__('os')"}, ""),
        ("target", {"target": Y.as_json()}, "claims to be"),
        ("run", {"settings": []}, "'settings' must be"),
        ("record", {"type": "note"}, "is none of"),
        ("record", {"run": "other"}, "no earlier line defines its run"),
        ("record", {"seconds": "1"}, "'seconds' must be"),
        ("record", {"seconds": float("nan")}, "'seconds' must be"),
        ("record", {"seconds": -1.0}, "negative"),
        ("record", {"serial": 2**70}, "'serial' must be"),
        ("record", {"status": None}, "lacks 'status'"),
        ("record", {"secnds": 1.0}, "unknown field"),
        ("record", {"cache": "hot"}, "cache mode"),
        ("record", {"trace": None}, "not a trace"),
        ("record", {"trace": TRACE | {"instructions": [["exec", [], {}, []]]}}, ""),
        ("record", {"trace": TRACE | {"decisions": []}}, "leaves a decision open"),
        ("record", {"trace": tiled(4, matmul(12)).trace.as_json()}, ""),
    ],
)
def test_a_line_that_is_untrue_is_refused_and_nothing_is_imported(log, tmp_path, kind, change, message):
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    position = max(position for position, line in enumerate(lines) if line["type"] == kind)
    lines[position] |= change
    log.write_text("\n".join(map(json.dumps, lines)))
    with pytest.raises(DatabaseError, match=f"line {position + 1}: .*{message}"):
        import_jsonl(log, tmp_path / "new.db")
    assert not (tmp_path / "new.db").exists()


def test_two_records_cannot_share_a_serial(log, tmp_path):
    log.write_text(log.read_text().replace('"serial":2', '"serial":1'))
    with pytest.raises(DatabaseError, match="serial of its own"):
        import_jsonl(log, tmp_path / "new.db")
    assert everything(tmp_path / "new.db") == ([], [], [])


def test_files_that_are_no_export_are_refused(source, tmp_path):
    (tmp_path / "table.csv").write_text("a,b\n1,2\n")
    for name, message in (
        ("table.csv", "holds no records"),
        ("source.db", "db merge"),
        ("typo", "Cannot read"),
    ):
        with pytest.raises(DatabaseError, match=message):
            import_jsonl(tmp_path / name, tmp_path / "new.db")


def test_an_export_never_replaces_a_database(source, tmp_path):
    before = source.read_bytes()
    for path, message in (
        (source, "is a database"),
        (tmp_path, "not a regular"),
        (tmp_path / "a/b", "Cannot"),
    ):
        with pytest.raises(Error, match=message):
            export_jsonl(source, path)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]
