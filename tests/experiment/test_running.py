"""Running experiment files, with stand-ins for the compiler and the clock."""

import os
import signal
import sqlite3

import pytest

import ray_msched as ms
from cost_models import AnalyticModel
from ray_msched.cli.app import main
from ray_msched.database import Database
from ray_msched.search.strategy import BATCH_SIZE
from tests.search.stand_ins import MATMUL, Replaying, splits

THREE = splits(2, 3, 4)
HERE = "tests.experiment.test_running"
STAND_INS = {
    "format": 1,
    "workloads": MATMUL,
    "space": "tests.search.stand_ins:TILES",
    "postprocs": [],
    "builder": "tests.search.stand_ins:NoCompiler",
    "runner": f"{HERE}:Noting",
    "cost_models": "analytic",
}
events = []


class Noting(Replaying):
    def run(self, job):
        events.append("timed")
        return super().run(job)

    def compare(self, jobs):
        events.append({job.artifact.program.digest for job in jobs})
        return [Replaying.run(self, job) for job in jobs]


class Pupil(AnalyticModel):
    def __init__(self, seed):
        super().__init__(seed)
        self.lessons = 0
        events.append(self)

    def update(self, features, seconds, groups):
        self.lessons += len(features)


class Interrupt:
    def apply(self, task, record):
        if task.trials == 3:
            os.kill(os.getpid(), signal.SIGINT)


class RunsAgain:
    def apply(self, task, record):
        with pytest.raises(SystemExit):
            main()


@pytest.fixture
def run(cli, tmp_path):
    def run(expect=0, **keys):
        events.clear()
        (tmp_path / "e.toml").write_text("\n".join(f"{k} = {v!r}" for k, v in (STAND_INS | keys).items()))
        status, out, err = cli("run", "e.toml", "--address", "in-process")
        assert status == expect, err
        return ms.analysis.load("e.db"), out + err

    return run


def test_arms_interleave_and_their_winners_meet_in_one_final(run):
    frame, printed = run(strategies=["evolutionary", "replay-trace"], seeds=[0, 1], trials=28)
    assert list(frame.groupby("arm", observed=True).size()) == [28] * 4
    assert set(frame["experiment"]) == {"e"} and all(arm in printed for arm in frame["arm"].unique())
    counts = frame["arm"].str.get_dummies().cumsum()
    room = 4 * os.cpu_count()
    assert (counts.max(axis=1) - counts.min(axis=1)).max() <= max(BATCH_SIZE, room) + room
    (final,) = [event for event in events if isinstance(event, set)]
    assert set(frame.loc[frame.groupby("arm", observed=True)["seconds"].idxmin(), "program"]) <= final
    compared = ms.analysis.compare_arms(frame).set_index("arm")["searches"]
    assert dict(compared) == {"evolutionary/analytic": 2, "replay-trace": 2}
    with Database("e.db") as database:
        (stored,) = database.runs(experiment="e")
    assert stored.settings["arms"]["evolutionary/analytic/seed=1"]["trials"] == 28
    assert stored.settings["resolved_targets"] == list(frame["target"].unique())
    assert {"python", "numpy", "ray"} <= stored.versions.keys()


def test_duplicates_are_judged_per_arm(run):
    frame, _ = run(space=f"{HERE}:THREE", strategies="replay-trace", seeds=[0, 1], trials=10)
    assert (len(frame), frame["program"].nunique()) == (6, 3)


def test_running_again_reaches_the_same_total_and_measures_nothing_twice(run):
    keys = {"workloads": [MATMUL, "matmul:m=48,n=64,k=64"], "cost_models": f"{HERE}:Pupil", "seeds": [0, 1]}
    cut, printed = run(130, trials=14, callbacks=f"{HERE}:Interrupt", **keys)
    assert 3 <= len(cut) < 28 and "resumes" in printed
    frame, _ = run(trials=14, **keys)
    assert list(frame.groupby("arm", observed=True).size()) == [14, 14]
    assert events.count("timed") == 28 - len(cut) + 3 * frame["audit_seconds"].count()
    assert not frame.duplicated(["arm", "program"]).any()
    assert not frame.duplicated(["arm", "workload", "trial"]).any()
    # Each model has learnt its own arm's trials, old and new, and no others.
    assert [event.lessons for event in events if isinstance(event, Pupil)] == [14, 14]

    again, printed = run(trials=14, **keys)
    assert again.equals(frame) and all(isinstance(event, Pupil) for event in events)
    assert "28 trials in all" in printed and "no working kernel" not in printed

    grown, _ = run(trials=16, **keys | {"seeds": [0, 1, 2]})
    assert list(grown.groupby("arm", observed=True).size()) == [16] * 3
    with Database("e.db") as database:
        assert sum(stored.summary["trials"] for stored in database.runs()) == 48


def test_a_run_cut_off_before_its_final_gets_one(run):
    run(130, trials=3, callbacks=f"{HERE}:Interrupt")
    frame, _ = run(trials=3)
    assert len(frame) == 3 and frame["confirmed_seconds"].notna().any()


def test_time_and_patience_carry_over(run):
    first, _ = run(trials=9, seconds=600)
    with sqlite3.connect("e.db") as connection:  # as if it had been killed as its time ran out
        connection.execute("UPDATE runs SET summary = NULL")
        connection.execute("UPDATE records SET elapsed = elapsed + 600")
    frame, printed = run(trials=99, seconds=600)
    assert len(frame) == len(first) and "no working kernel" not in printed
    frame, printed = run(name="patient", db="e.db", trials=500, patience=5)
    assert "no gain" in printed and len(frame) < 100


def test_another_space_under_the_same_name_is_refused(run):
    run(trials=1)
    frame, printed = run(2, trials=2, space=f"{HERE}:THREE")
    assert len(frame) == 1 and "change the name" in printed


def test_an_experiment_cannot_run_twice_at_once(run):
    frame, printed = run(trials=1, callbacks=f"{HERE}:RunsAgain")
    assert len(frame) == 1 and "already running" in printed


def test_an_unusable_database_is_refused_and_left_alone(cli, tmp_path):
    (tmp_path / "e.toml").write_text('format = 1\nworkloads = "GMM"')
    (tmp_path / "e.db").write_text("my notes")
    status, _, err = cli("run", "e.toml")
    assert status == 2 and "not a ray-msched database" in err
    assert (tmp_path / "e.db").read_text() == "my notes"
