import pytest

from ray_msched.database import DatabaseWarning, export_jsonl, import_jsonl
from tests.search.stand_ins import rows_of, simulate, splits


def test_records_from_a_damaged_log_are_not_tried_again(db, tmp_path):
    space, log, copy = splits(2, 3, 4, 6), tmp_path / "log.jsonl", tmp_path / "copy.db"
    first = simulate(db, space=space, trials=4)
    export_jsonl(db, log)
    log.write_bytes(log.read_bytes()[:-100])
    with pytest.warns(DatabaseWarning):
        assert import_jsonl(log, copy) == 3
    (new,) = rows_of(copy, simulate(copy, space=space, trials=4))
    assert new.program == rows_of(db, first)[-1].program
