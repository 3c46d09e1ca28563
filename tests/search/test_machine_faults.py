"""What goes wrong with a machine is tried again, and never held against a candidate."""

import errno
import itertools
import sqlite3
from contextlib import closing

import numpy as np
import pytest

import ray_msched as ms
from cost_models import AnalyticModel
from ray_msched.corpus.shards import read_shards
from ray_msched.runtime import BuildError, Measurement
from tests.search.stand_ins import NoCompiler, Replaying, rows_of, simulate, splits

SPACE = splits(2, 3, 4)


class Taught(AnalyticModel):
    def __init__(self):
        self.seconds = []

    def update(self, features, seconds, groups):
        self.seconds += list(seconds)


class Broken:
    def __init__(self, fault):
        self.fault = fault

    def build(self, _):
        if isinstance(self.fault, Exception):
            raise self.fault
        return self.fault

    run = build


@pytest.mark.parametrize(
    ("part", "fault"),
    [
        ("builder", OSError(errno.ENOSPC, "No space left on device")),
        (
            "builder",
            BuildError("The compiler failed with status 1:\ncan't write kernel.so: No space left on device"),
        ),
        ("runner", ConnectionError("the board is unplugged")),
        ("runner", Measurement("crashed", error="cuMemAlloc failed with CUDA_ERROR_OUT_OF_MEMORY.")),
    ],
)
def test_after_the_repair_every_schedule_is_tried(db, part, fault):
    model = Taught()
    with pytest.raises(ms.NotTuned, match="node_failed"):
        simulate(db, space=SPACE, trials=8, cost_model=model, **{part: Broken(fault)})
    result = simulate(db, space=SPACE, trials=8, cost_model=model)
    assert (result.trials, result.failed) == (3, 0)
    assert len(result.cost_model.seconds) == 3 and np.isfinite(model.seconds).all()
    assert [len(shard.samples) for shard in read_shards([db])] == [3]


def test_such_failures_in_an_earlier_releases_records_are_tried_again_too(db):
    simulate(db, space=SPACE, trials=8)
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.execute(
            """UPDATE records SET status = 'build_failed', seconds = NULL, confirmed_seconds = NULL,
            standing = NULL, error = 'OSError: [Errno 28] No space left on device'"""
        )
    assert simulate(db, space=SPACE, trials=8).trials == 3


def test_a_passing_fault_costs_no_trial(db):
    turns = itertools.count()

    class Flaky(Replaying, NoCompiler):
        def run(self, job):
            if next(turns) < 2:
                raise TimeoutError
            return super().run(job)

    result = simulate(db, space=SPACE, trials=8, runner=Flaky)
    assert (result.trials, result.failed) == (3, 0)


def test_a_fault_during_the_final_rejects_nothing(db):
    class FailsLast(Replaying):
        def compare(self, jobs):
            raise MemoryError

    result = simulate(db, space=SPACE, trials=8, runner=FailsLast)
    assert {row.status for row in rows_of(db, result)} == {"ok"} and result.best_seconds < 1
