"""A database from a real run of the first release. Every later release must read it; never remake it."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import ray_msched as ms
from ray_msched.database import Database, export_jsonl, import_jsonl, merge
from ray_msched.database.traces import schedule_of

SPEC = "matmul:m=24,n=40,k=16"


@pytest.fixture
def old(tmp_path):
    return shutil.copy(Path(__file__).with_name("fixtures") / "format-1.db", tmp_path)


def records_of(db):
    with Database(db, readonly=True) as database:
        (target,) = database.targets(ms.workload(SPEC))
        return [replace(record, id=None) for record in database.records(ms.workload(SPEC), target)]


def test_its_traces_still_give_right_kernels(old):
    a, b = np.arange(384, dtype="f").reshape(24, 16) % 7, np.arange(640, dtype="f").reshape(16, 40) % 5
    records = records_of(old)
    assert [(record.trial, record.status) for record in records] == [(n, "ok") for n in range(1, 7)]
    for record in records:
        np.testing.assert_array_equal(ms.build(schedule_of(record, ms.workload(SPEC)))(a, b), a @ b)


def test_it_merges_exports_and_loads(old, tmp_path):
    assert merge(old, tmp_path / "merged.db") == export_jsonl(old, tmp_path / "old.jsonl") == 6
    assert import_jsonl(tmp_path / "old.jsonl", tmp_path / "imported.db") == 6
    assert records_of(old) == records_of(tmp_path / "merged.db") == records_of(tmp_path / "imported.db")
    assert list(ms.analysis.load(old)["workload"]) == [SPEC] * 6
