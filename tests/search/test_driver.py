import dataclasses
import gc
import math
import sqlite3

import numpy as np
import psutil
import pytest

import ray_msched as ms
from cost_models import AnalyticModel, MlpModel
from ray_msched.database import Database
from ray_msched.search import (
    Candidate,
    Evolutionary,
    GradientBased,
    LocalBuilder,
    LocalRunner,
    LocalWorkers,
    Measurement,
    ReplayTrace,
    Settings,
    Task,
    TaskStatus,
    run_tasks,
)
from ray_msched.search.workers import builder
from ray_msched.space import TuneContext
from ray_msched.target import resolve_target
from tests.search.stand_ins import MATMUL, QUICK, TILES, NoCompiler, Replaying, rows_of, simulate, splits

OTHER = "matmul:m=96,n=64,k=64"


@pytest.mark.parametrize("trials", [1, 13])
def test_the_budget_is_met_exactly_and_no_program_is_measured_twice(db, trials):
    first, second = simulate(db, trials=trials), simulate(db, trials=trials)
    rows = rows_of(db, first) + rows_of(db, second)
    assert first.trials == second.trials == trials
    assert [row.trial for row in rows] == [*range(1, trials + 1)] * 2
    assert len({row.program for row in rows}) == 2 * trials
    assert second.best_seconds == min(row.seconds for row in rows)


def test_schedules_with_one_source_are_one_trial(db, monkeypatch):
    generate, programs = builder.generate, []

    def two_programs(sch, target):
        programs.append(generate(sch, target) if len(programs) < 2 else programs[len(programs) % 2])
        return programs[-1]

    monkeypatch.setattr(builder, "generate", two_programs)
    result = simulate(db, trials=10, strategy="replay-trace")
    assert result.trials == len({program.digest for program in programs}) < 10
    assert "no new schedule" in result.ended


def test_seconds_ends_the_run_and_the_shortest_budget_still_gives_a_result(db):
    assert simulate(db, seconds=1e-3).trials == 1
    assert 0 < simulate(db, seconds=1, trials=400, runner=Replaying(pause=0.05)).trials <= 20


class Listening(AnalyticModel):
    def __init__(self, seed=0):
        self.seconds, self.groups = [], set()

    def update(self, features, seconds, groups):
        self.seconds += list(seconds)
        self.groups |= set(groups)


def test_history_warms_the_model_unless_it_is_turned_off(db):
    first = simulate(db, trials=10, cost_model=Listening)
    resumed = simulate(db, trials=4, cost_model=Listening)
    fresh = simulate(db, trials=4, cost_model=Listening, history=False)
    assert [len(result.cost_model.seconds) for result in (first, resumed, fresh)] == [10, 14, 4]
    assert first.cost_model.groups == resumed.cost_model.groups
    assert fresh.record.run == fresh.run


def test_a_record_whose_source_has_changed_is_timed_again_once(db):
    first = simulate(db, trials=3)
    with sqlite3.connect(db) as connection:
        connection.execute("UPDATE records SET program = 'old' || id, confirmed_seconds = 1e-9")
    second = simulate(db, trials=1)
    again = [row for row in rows_of(db, second) if row.origin == "database"]
    assert first.record.program in [row.program for row in again]
    assert second.trials == 1 and second.best_seconds >= 1e-3
    third = simulate(db, trials=1)
    assert not {row.program for row in rows_of(db, third)} & {row.program for row in again}


class Lucky(Replaying):
    """The first candidate's first timing is too good, and the second is wrong on a closer look."""

    def __init__(self):
        self.programs = []

    def run(self, job):
        self.programs.append(job.artifact.program.digest)
        return Measurement("ok", 1e-3 + 1e-5 * len(self.programs))

    def compare(self, jobs):
        places = [self.programs.index(job.artifact.program.digest) for job in jobs]
        verdicts = {0: Measurement("ok", 5e-3), 1: Measurement("wrong", error="one element differs")}
        return [verdicts.get(place, Measurement("ok", 1e-3 + 1e-5 * place)) for place in places]


def test_the_final_overrules_first_timings(db):
    runner = Lucky()
    result = simulate(db, trials=6, runner=runner)
    assert result.record.program == runner.programs[2]
    assert result.failed == 1 and [row.status for row in rows_of(db, result)].count("wrong") == 1
    with Database(db) as database:
        assert database.top_k(result.dag, result.target, 1)[0].program == runner.programs[2]


class Unusable:
    def __init__(self):
        self.times = [1e-3, 2e-3, 0.0, math.nan, math.inf]

    def run(self, job):
        return Measurement("ok", self.times.pop(0) if self.times else 3e-3)


def test_unusable_times_are_failures_and_the_search_goes_on(db):
    result = simulate(db, trials=20, runner=Unusable, cost_model=MlpModel(), deterministic=True)
    rows = rows_of(db, result)
    assert (result.trials, result.failed) == (20, 3)
    assert np.isfinite([row.predicted for row in rows]).all()


class Sabotage(LocalBuilder):
    """Spoils three programs, each in its own way."""

    def __init__(self):
        super().__init__()
        self.faults = ["not C;", "*(volatile int *)0 = 0;", 'for (;;) __asm__ volatile("");']

    def build(self, program):
        if self.faults:
            head, entry, rest = program.source.rpartition("int ms_run")
            source = head + entry + rest.replace("{", "{" + self.faults.pop(), 1)
            program = dataclasses.replace(program, source=source)
        return super().build(program)


def test_bad_candidates_become_rows_with_their_causes(db, monkeypatch):
    generate, faults = builder.generate, [ValueError("no such loop")]

    def fragile(sch, target):
        if faults:
            raise faults.pop()
        return generate(sch, target)

    monkeypatch.setattr(builder, "generate", fragile)
    before = psutil.Process().children(recursive=True)
    space = splits(2, 3, 4, 6, 8, 12, 16, 24)
    result = simulate(db, space=space, trials=8, builder=Sabotage, runner=LocalRunner(timeout=0.5))
    causes = {row.status: row.error for row in rows_of(db, result)}
    assert (result.trials, result.failed) == (8, 4)
    assert "no such loop" in causes["schedule_failed"] and "compiler" in causes["build_failed"]
    assert "SIG" in causes["crashed"] and "0.5 s" in causes["timeout"]
    assert psutil.Process().children(recursive=True) == before
    a, b = np.ones((96, 128), np.float32), np.ones((128, 64), np.float32)
    assert (result.kernel()(a, b) == 128).all()


class RejectsOther:
    def apply(self, sch):
        return sch.dag.name != OTHER


def many(db, **options):
    return ms.tune_many([MATMUL, OTHER], db=db, address="in-process", **(QUICK | options))


@pytest.mark.parametrize("strategy", ["evolutionary", "replay-func"])
def test_a_task_where_nothing_passes_says_why_and_the_others_are_tuned(db, strategy):
    good, barren = many(db, trials=12, postprocs=[RejectsOther], strategy=strategy)
    assert (good.trials, barren.trials, good.error) == (12, 0, None)
    with pytest.raises(ms.NotTuned, match="RejectsOther rejected"):
        barren.kernel()


def test_weights_steer_the_gradient_scheduler_but_not_round_robin(db):
    options = {"trials": 32, "weights": [1, 100], "deterministic": True, "history": False}
    assert [result.trials for result in many(db, task_scheduler="round-robin", **options)] == [16, 16]
    assert [result.trials for result in many(db, task_scheduler="gradient", **options)] == [8, 24]


def test_the_gradient_scheduler_prefers_a_falling_curve_and_ranks_failures_last():
    def task(curve):
        return TaskStatus(None, None, trials=len(curve), best_seconds=curve[-1], curve=curve)

    flat, falling, failing = task([1.0] * 32), task([9.0] * 16 + [1.0] * 16), task([math.inf] * 8)
    assert GradientBased().next_task([flat, failing, falling]) is falling
    assert GradientBased().next_task([failing, flat]) is flat


class Constant:
    def run(self, job):
        return Measurement("ok", 1e-3)


def test_patience_and_callbacks_stop_a_task_early(db):
    result = simulate(db, trials=100, patience=5, runner=Constant, deterministic=True)
    assert result.trials == 8 and "no gain in 5" in result.ended

    class Enough:
        def apply(self, task, record):
            with Database(db, readonly=True) as database:
                assert database.record(record.id).program == record.program
            task.stop("good enough")

    assert simulate(db, trials=100, callbacks=[Enough]).ended == "good enough"


def test_arms_keep_their_own_strategies_histories_and_duplicates(db):
    def run():
        context = TuneContext(ms.workload(MATMUL), resolve_target(), space=splits(2, 3, 4), postprocs=[])
        tasks = [
            Task(context=context, strategy=make(), cost_model=Listening(), arm=make.name, trials=2)
            for make in (Evolutionary, ReplayTrace)
        ]
        with Database(db) as database:
            return run_tasks(
                tasks, database, LocalWorkers(), Settings(), builder=NoCompiler(), runner=Replaying()
            )

    assert [outcome.status.trials for outcome in run()] == [2, 2]
    outcomes = run()
    assert [outcome.status.trials for outcome in outcomes] == [1, 1]
    assert [outcome.record.arm for outcome in outcomes] == ["evolutionary", "replay-trace"]
    assert outcomes[0].record.program == outcomes[1].record.program
    assert len(outcomes[0].task.cost_model.seconds) == 3


def test_the_driver_keeps_a_bounded_number_of_candidates(db):
    counts = {}

    class Census:
        def apply(self, task, record):
            if task.trials in (40, 200):
                gc.collect()
                counts[task.trials] = sum(type(thing) is Candidate for thing in gc.get_objects())

    simulate(db, trials=200, space=TILES, strategy=Evolutionary(population=16), callbacks=[Census])
    assert counts[200] < counts[40] + 80


def test_a_broken_cost_model_is_an_error_that_names_it(db):
    class Broken(AnalyticModel):
        def predict(self, features):
            return np.full(len(features), np.nan)

    with pytest.raises(ms.Error, match="'Broken' returned NaN"):
        simulate(db, trials=8, cost_model=Broken)
