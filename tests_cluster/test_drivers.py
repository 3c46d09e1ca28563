"""An experiment whose arms are searched by several drivers, in Ray actors."""

import os

import pytest

import ray_msched as ms
from ray_msched.cluster import local_cluster
from ray_msched.experiment.plan import read_plan
from ray_msched.experiment.replaying import replay_plan
from ray_msched.experiment.running import run_plan
from ray_msched.space import MeasureCandidate

HERE = "tests_cluster.test_drivers"
SPEC = "matmul:m=32,n=32,k=32"


class SaysWhere(ms.search.SearchStrategy):
    uses_cost_model = False

    def generate_measure_candidates(self):
        return [MeasureCandidate.of(self.setup.context.sample(), origin=str(os.getpid()))]


@pytest.fixture(scope="module", autouse=True)
def two_nodes():
    with local_cluster() as cluster:
        cluster.add_node(1), cluster.add_node(1)
        yield


def plan_of(path, text):
    path.write_text(f"format = 1\n{text}")
    return read_plan(path)


def test_each_driver_keeps_to_its_nodes_and_the_experiment_resumes(tmp_path):
    text = f"workloads = {SPEC!r}\nstrategies = '{HERE}:SaysWhere'\nseeds = '0..3'\ndefault_start = false\n"
    for trials, drivers in ((2, 2), (3, 2), (3, 1)):
        plan = plan_of(tmp_path / "e.toml", f"{text}trials = {trials}\ndrivers = {drivers}")
        results = run_plan(plan, plan.db)
        assert [result.trials for result in results] == [trials] * 4 and results[0].kernel()
        frame = ms.analysis.load(plan.db)
        assert len(frame) == 4 * trials and not frame.duplicated(["arm", "program"]).any()
        assert set(ms.analysis.best(frame, by="arm")["timing"]) == {"audit"}
    for _, run in frame.groupby("run", observed=True):
        assert (
            len(run[["origin", "node"]].drop_duplicates())
            == run["node"].nunique()
            == run["origin"].nunique()
            == 2
        )
    assert str(os.getpid()) not in set(frame["origin"])
    assert {result.record.id for result in results} == set(frame.loc[frame["chosen"], "id"])


def test_a_replay_on_the_cluster_is_the_same_as_one_here(tmp_path):
    plan = plan_of(
        tmp_path / "e.toml", "replay = 'shipped'\ncost_models = 'analytic'\nseeds = '0..2'\ntrials = 30"
    )
    replay_plan(plan, tmp_path / "there.db", None)
    replay_plan(read_plan(plan.path), tmp_path / "here.db", "in-process")
    there, here = (
        ms.analysis.load(tmp_path / f"{name}.db")[["arm", "program", "seconds"]] for name in ("there", "here")
    )
    assert len(here) == 90 and there.equals(here)
